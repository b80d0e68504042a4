"""LoRA, and trained models as Hugging Face folders."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
import transformers

from lamer_jax import LamerError, evaluate, export, load_config, train
from lamer_jax.algorithm.build import assemble
from lamer_jax.cli.main import main
from lamer_jax.model.weights import named_leaves
from tests.helpers.algorithms import (
    first_params,
    key_of,
    only_env,
)
from tests.helpers.commands import stored, untimed
from tests.helpers.exports import LORA, SHORT, our_logits, restored
from tests.helpers.small_model import english_config


@pytest.fixture(scope="module")
def lora(small_folder, tmp_path_factory):
    """A workdir, with its base model beside it."""
    root = tmp_path_factory.mktemp("lora")
    base = shutil.copytree(small_folder, root / "base")
    train(english_config(base, SHORT | LORA), root / "run", progress=False)
    return root / "run"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "full", "scratch"])
def test_transformers_gives_our_logits(request, small_folder, tmp_path, monkeypatch, kind):
    torch = pytest.importorskip("torch", reason="needs torch: install the extra `reference`")
    workdir = request.getfixturevalue("lora") if kind == "lora" else tmp_path / "run"
    if kind == "full":
        train(english_config(small_folder, SHORT | {"method": "ppo"}), workdir, progress=False)
    if kind == "scratch":
        train(load_config("minesweeper_tiny", SHORT), workdir, progress=False)
    else:
        monkeypatch.setattr("lamer_jax.tools.export._FILE_BYTES", 5000)
    assert main(["export", f"--workdir={workdir}", f"--out={tmp_path / 'out'}"]) == 0
    assert (tmp_path / "out" / "model.safetensors").exists() == (kind == "scratch")

    algorithm, model = restored(workdir)
    trials, _ = only_env(algorithm).play_evaluation(model, key_of(algorithm), 2, 0)
    prompt = np.array(trials.tokens[0, :, 0, : trials.prompt_length[0, 0, 0]])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.encode(only_env(algorithm).dialogue.vocabulary.decode(prompt[0])) == list(
        prompt[0]
    )
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        expected = theirs(torch.tensor(prompt)).logits.numpy()
    np.testing.assert_allclose(our_logits(model, prompt), expected, atol=1e-4)
    assert np.abs(our_logits(first_params(algorithm), prompt) - expected).max() > 0.1


@pytest.mark.slow
def test_lora_trains_and_stores_only_its_factors(lora):
    names = set(stored(lora, 2))
    assert len(names) == 2 * 7 * 2 and all(name[:-1].endswith(".lora_") for name in names)
    assert set(stored(lora, 2, "adam")) == {"count"} | {
        f"{moment}.{name}" for moment in ("mu", "nu") for name in names
    }
    rows = untimed(lora)
    assert rows[2]["train/logprob_gap"] < 1e-5 and rows[2]["train/grad_norm"] > 0
    assert evaluate(workdir=lora, progress=False).items() <= rows[2].items()


@pytest.mark.slow
def test_an_export_is_the_base_plus_the_scaled_product(lora, tmp_path):
    assert export(lora, tmp_path / "out", step=1, dtype="bfloat16") == 1
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1
    factors = stored(lora, 1)
    base, merged = (
        safetensors.numpy.load_file(folder / "model.safetensors")
        for folder in (lora.parent / "base", tmp_path / "out")
    )
    assert merged.keys() == base.keys()
    for name, weight in base.items():
        module = name.removeprefix("model.").removesuffix(".weight")
        if "proj" in name:
            change = 3 * factors[f"{module}.lora_b"] @ factors[f"{module}.lora_a"]
            assert np.abs(change).max() > 0.01
            weight = weight + change
        np.testing.assert_allclose(merged[name].astype(np.float32), weight, rtol=2**-8, atol=1e-6)


def test_frozen_matrices_are_kept_in_the_compute_dtype(small_folder):
    config = english_config(small_folder, LORA | {"model.dtype": "bfloat16"})
    for name, weight in named_leaves(first_params(assemble(config))).items():
        frozen = weight.ndim == 2 and "lora" not in name
        assert weight.dtype == ("bfloat16" if frozen else "float32")


@pytest.mark.slow
def test_a_bad_export_is_refused_and_leaves_nothing(lora, tmp_path):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "notes.txt").write_text("mine")
    for out, options, message in [
        ("full", {}, "exists already"),
        ("full/notes.txt", {}, "exists already"),
        ("new", {"step": 7}, r"Choose from \[1, 2\]"),
        ("new", {"dtype": "int8"}, "float32 or bfloat16"),
    ]:
        with pytest.raises(LamerError, match=message):
            export(lora, tmp_path / out, **options)
    damaged = shutil.copytree(lora, tmp_path / "full" / "run")
    shutil.rmtree(damaged / "checkpoints" / "2" / "model" / "d")
    with pytest.raises(LamerError, match="Cannot read"):
        export(damaged, tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["full"]


@pytest.mark.slow
def test_lora_checkpoints_are_not_put_on_another_base(lora, tmp_path):
    file = lora.parent / "base" / "model.safetensors"
    original, weights = file.read_bytes(), safetensors.numpy.load_file(file)
    safetensors.numpy.save_file({name: 1.01 * w for name, w in weights.items()}, file)
    try:
        for use in (
            lambda: train(load_config(lora / "config.yaml", {"train.steps": 3}), lora),
            lambda: evaluate(workdir=lora),
            lambda: export(lora, tmp_path),
        ):
            with pytest.raises(LamerError, match="holds other weights"):
                use()
    finally:
        file.write_bytes(original)
