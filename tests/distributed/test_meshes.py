"""Any mesh, on one process or two, computes what one device does."""

import fcntl
import json
import os
import shutil

import jax
import pytest

from lamer_jax import LamerError, load_config
from lamer_jax.algorithm.build import assemble
from lamer_jax.config.files import to_yaml
from lamer_jax.distributed.mesh import Imagined
from lamer_jax.runtime.out_of_memory import device_bytes
from tests.helpers.commands import addresses, assert_same_run, finish, start, untimed
from tests.helpers.paths import ON_PATH
from tests.helpers.qwen3_5 import write_published
from tests.helpers.small_model import english_config

RATE = 1e-3
# Three tasks and six held-out trials, so that replicas share a task and evaluation is padded.
SHORT = {"train.steps": 2, "train.tasks": 3, "train.trials_per_task": 4, "eval.tasks": 6}
SHORT |= {"train.minibatch_trials": 6, "train.remat": True, "env.reward": "shaped"}
SHORT |= {"optim.learning_rate": RATE, "log.trials": 12, "log.trials_every": 1}
SHORT |= {"checkpoint.every": 1, "checkpoint.keep": 2, "train.microbatch_tokens": 1}
SHORT |= {"trial.attempts": 2, "trial.turns": 2}
EXTRAS = {"credit.estimator": "ppo", "loss.kl_weight": 0.5, "eval.memory": "swapped"}
HOOKS = {"loss.function": "gspo", "loss.clip_low": 0.2, "loss.clip_high": 0.2, "train.epochs": 2}
HOOKS |= {"optim.function": "optax:novograd", "train.filter": "top_variance"}
HOOKS |= {"train.filter_share": 0.6, "train.mix": "[{name: a}, {name: b, env.size: 4}]"}
HOOKS |= {"eval.split": "validation", "checkpoint.best": "eval/pass@2"}


def mesh(*sizes):
    return dict(zip(("mesh.data", "mesh.fsdp", "mesh.tensor"), sizes, strict=True))


@pytest.fixture(scope="module")
def single(small_folder, tmp_path_factory):
    """Gives the workdir of a model's run on one device. Pytest's workers share these."""
    root = tmp_path_factory.getbasetemp()
    root = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "single"
    root.mkdir(exist_ok=True)
    english = SHORT | {"train.microbatch_tokens": 1024}
    with open(root / "hybrid.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "published").exists():
            (root / "published").mkdir()
            write_published(root / "published", layers=4)
    configs = {
        "qwen3_5": english_config(root / "published", english),
        "qwen3_5_lora": english_config(root / "published", english | {"model.lora.rank": 3}),
        "scratch": load_config("minesweeper_tiny", SHORT | {"train.tasks": 6}),
        "deep": load_config("minesweeper_tiny", SHORT | {"model.scratch.layers": 3}),
        "hooks": load_config("minesweeper_tiny", SHORT | {"train.tasks": 6} | HOOKS),
        "qwen3": english_config(small_folder, english),
        "lora": english_config(small_folder, english | {"model.lora.rank": 3} | EXTRAS),
    }

    def workdir(model):
        with open(root / f"{model}.yaml", "a") as config:
            fcntl.flock(config, fcntl.LOCK_EX)
            if not (root / model).exists():
                print(to_yaml(configs[model]), file=config, flush=True)
                finish(start("train", f"--config={config.name}", f"--workdir={root / model}"))
        return root / model

    return workdir


# Has a CPU interpret the TPU's kernel for the update.
WITH_PALLAS = """
from lamer_jax.algorithm import placement
from lamer_jax.model.attention import Kernels
placement.choose_kernels = lambda *_: Kernels(update="pallas")
"""


def train_like(reference, workdir, *args, **options):
    config = f"--config={reference / 'config.yaml'}"
    return start("train", config, f"--workdir={workdir}", *args, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ("scratch", (4, 1, 1)),
        ("scratch", (1, 4, 1)),
        ("scratch", (1, 1, 4)),
        ("deep", (1, 2, 2)),  # Its layers run in a loop, which `plain` would turn off.
        ("hooks", (1, 2, 2)),
        ("qwen3_5", (1, 2, 2)),
        ("qwen3_5_lora", (1, 2, 2)),
        pytest.param("lora", (1, 2, 2), marks=pytest.mark.ci),
    ],
)
def test_four_devices_agree_with_one(single, tmp_path, model, shape):
    attention = "plain" if shape[1] > 1 and model not in ("deep", "qwen3_5_lora") else "auto"
    settings = mesh(*shape) | {"model.attention": attention}
    first = WITH_PALLAS if shape[2] == 4 else ""
    output = finish(train_like(single(model), tmp_path, settings=settings, devices=4, first=first))
    assert ("Pallas in the update" in output) == (shape[2] == 4)
    assert "4 cpu devices (data {}, fsdp {}, tensor {})".format(*shape) in output
    assert_same_run(tmp_path, single(model), 2, RATE)


@pytest.mark.slow
@pytest.mark.ci
def test_two_processes_agree_with_one_device(single, tmp_path):
    options = {"settings": mesh(2, 1, 2), "devices": 2}
    pair = [train_like(single("qwen3"), tmp_path, *flags, **options) for flags in addresses()]
    first, second = map(finish, pair)
    assert "held-out" in first and "held-out" not in second
    assert_same_run(tmp_path, single("qwen3"), 2, RATE)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["player", "trials"])
def test_two_processes_have_the_warm_start_of_one_device(single, tmp_path, source):
    reference = single("scratch")
    value = {"player": "MineAvoider", "trials": reference}[source]
    settings = {"train.steps": 0, "train.warm_start.steps": 2, f"train.warm_start.{source}": value}
    finish(train_like(reference, tmp_path / "1", settings=settings))
    options = {"settings": settings | mesh(1, 2, 2), "devices": 2}
    pair = [train_like(reference, tmp_path / "2", *flags, **options) for flags in addresses()]
    assert ["warm start" in output for output in map(finish, pair)] == [True, False]
    one, two = (untimed(tmp_path / name)[0]["warm_start/loss"] for name in "12")
    assert two == pytest.approx(one, rel=1e-4)


@pytest.mark.slow
def test_two_processes_start_from_an_earlier_run_and_obey_its_callback(single, tmp_path):
    """The earlier run has fewer symbols."""
    settings = {
        "train.init_from": single("scratch"),
        "train.callback": "tests.helpers.commands:stop",
    }
    finish(train_like(single("hooks"), tmp_path / "1", settings=settings, env=ON_PATH))
    options = {"settings": settings | mesh(1, 2, 2), "devices": 2, "env": ON_PATH}
    pair = [train_like(single("hooks"), tmp_path / "2", *f, **options) for f in addresses()]
    assert ["called back" in output for output in map(finish, pair)] == [True, False]
    assert_same_run(tmp_path / "2", tmp_path / "1", 1, RATE)
    assert len(untimed(tmp_path / "2")) == 2


@pytest.mark.slow
def test_a_checkpoint_from_four_devices_resumes_on_one_and_on_two(single, tmp_path):
    reference, four = single("qwen3"), tmp_path / "4"
    finish(train_like(reference, four, settings=mesh(1, 2, 2), devices=4))
    assert_same_run(four, reference, 2, RATE)
    evaluated = json.loads(finish(start("eval", f"--workdir={four}")).splitlines()[-1])
    assert evaluated["eval/reward"] == untimed(four)[2]["eval/reward"]
    for devices in (1, 2):
        workdir = shutil.copytree(four, tmp_path / str(devices))
        shutil.rmtree(workdir / "checkpoints" / "2")
        resumed = train_like(reference, workdir, settings=mesh(1, devices, 1), devices=devices)
        assert "Resuming at step 1" in finish(resumed)
        assert_same_run(workdir, reference, 2, RATE)


def imagine(preset, devices, settings=None):
    return assemble(load_config(preset, settings), Imagined(devices, "gpu"), shape_only=True)


@pytest.mark.parametrize(
    ("preset", "devices", "settings", "shape"),
    [
        ("minesweeper_qwen3_4b", 16, {}, (2, 1, 8)),
        ("minesweeper_llama3_8b", 64, {"mesh.data": 2}, (2, 4, 8)),
        ("minesweeper_tiny", 8, {}, (8, 1, 1)),
        ("minesweeper_tiny", 7, {}, (4, 1, 1)),
        ("minesweeper_tiny", 8, mesh(1, 2, 1), (1, 2, 1)),
    ],
)
def test_the_mesh_that_is_chosen(preset, devices, settings, shape):
    algorithm = imagine(preset, devices, settings)
    assert tuple(algorithm.model.hardware.mesh.shape.values()) == shape
    state = algorithm.model.shapes
    whole = sum(4 * x.size for x in jax.tree.leaves(state))
    assert device_bytes(state) == pytest.approx(whole / (shape[1] * shape[2]), rel=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mesh.tensor": 8}, r"tensor \(8\) does not divide the model's 4 key-value heads"),
        ({"mesh.data": 3}, "must be 8, the number of devices"),
        (mesh(4, 4, 1), "must be 8, the number of devices"),
        ({"mesh.data": 8, "train.tasks": 4, "train.trials_per_task": 5}, "batch of 20 trials"),
    ],
)
def test_a_mesh_that_does_not_divide_is_refused_with_values_that_work(settings, message):
    settings = settings | {"train.minibatch_trials": 4}
    with pytest.raises(LamerError, match=message) as error:
        imagine("minesweeper_tiny", 8, settings)
    flags = str(error.value).rstrip(".").split("; or ")[-1].split()
    offered = dict(flag.removeprefix("--config.").split("=") for flag in flags)
    assert imagine("minesweeper_tiny", 8, settings | offered).model.hardware.mesh.size == 8


def test_several_hosts_leave_no_device_idle():
    with pytest.raises(LamerError, match=r"batch of 128 trials.* a multiple of 24"):
        imagine("minesweeper_tiny", 24)
