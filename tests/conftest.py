import os
import tempfile
from pathlib import Path

import huggingface_hub.constants
import jax
import pytest

from envs_jax.host.webshop import index
from lamer_jax import api
from lamer_jax.algorithm import sharing
from lamer_jax.distributed import backends
from tests.helpers import fakes
from tests.helpers.qwen import write_qwen_tokenizer
from tests.helpers.small_model import write_small_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the tests marked slow")


def pytest_configure(config):
    """Most of the tests' time is compilation, so workers and subprocesses share what they compile.

    The cache starts empty and is deleted afterwards.
    """
    if not hasattr(config, "workerinput"):
        # XLA's older code generator takes half the time, but its code is slower. It is chosen for
        # a whole process, and other versions may abort at the flag.
        if not _only_heavy(config) and jax.__version__.startswith("0.10."):
            flags = os.environ.get("XLA_FLAGS", "")
            flags += " --xla_cpu_parallel_codegen_split_count=1"  # The other core is busy too.
            os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"
        backends.raise_limits()  # as in the subprocesses: the flags are in the cache's keys
        cache = tempfile.TemporaryDirectory(prefix="lamer-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name
        os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)
        os.environ["XDG_CACHE_HOME"] = cache.name  # for the notes on the user's own code
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        jax.config.update("jax_compilation_cache_dir", cache.name)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _only_heavy(config):
    return "heavy" in config.option.markexpr.split(" and ")


def pytest_runtest_setup(item):
    # Unoptimised machine code is quicker to make, and good enough for a test that computes little.
    quick = not item.get_closest_marker("heavy")
    jax.config.update("jax_disable_most_optimizations", quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(quick))
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("downloads a model, needs an extra or takes long: pass --slow")


@pytest.fixture(autouse=True)
def own_runs_folder(tmp_path_factory, monkeypatch):
    """Keeps the runs that have no workdir out of the current folder."""
    monkeypatch.setattr(api, "_RUNS", tmp_path_factory.getbasetemp() / "runs")


@pytest.fixture
def faked(monkeypatch):
    """Replaces the rollout and the update by a few lines of NumPy."""
    fakes.install(monkeypatch)


@pytest.fixture
def faked_in_tmp_path(faked, monkeypatch, tmp_path):
    """Like `faked`, for a test that uses relative paths."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def own_programs():
    """A test may have patched what a program was traced with."""
    sharing.forget()


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    """Keeps WebShop's catalogues and indices out of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(index, "default_cache", lambda: folder)


@pytest.fixture
def offline_datasets(monkeypatch, tmp_path_factory):
    """Hugging Face's package, kept from the network and from the user's cache."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
    return datasets


@pytest.fixture
def retraced():
    """For a test that patches what a compiled function reads."""
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    return write_small_model(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def smol_name():
    return SMOL


@pytest.fixture(scope="session")
def qwen_folder(tmp_path_factory):
    return write_qwen_tokenizer(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(
    scope="session",
    params=["small", *(pytest.param(name, marks=pytest.mark.slow) for name in ("smol", "qwen"))],
)
def model_name(request, small_folder):
    """A model with a byte-level tokenizer and a chat template: a made-up one, and real ones."""
    if request.param == "qwen":
        return str(request.getfixturevalue("qwen_folder"))
    return str(small_folder) if request.param == "small" else SMOL


@pytest.fixture(scope="session")
def recordings():
    """The folder of recordings made with the authors' code."""
    if not os.environ.get("LAMER_TEST_DATA"):
        pytest.skip("needs recordings of the authors' code: set LAMER_TEST_DATA")
    return Path(os.environ["LAMER_TEST_DATA"]) / "conformance"
