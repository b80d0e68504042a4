"""PEFT folders, written and read. `peft` on `transformers` is the reference."""

import importlib.util
import shutil

import numpy as np
import pytest
import transformers

from lamer_jax import LamerError, evaluate, export, train
from lamer_jax.algorithm.build import assemble
from lamer_jax.cli.main import main
from lamer_jax.model.files import ModelFiles
from lamer_jax.model.weights import WeightFiles
from tests.helpers.algorithms import (
    first_params,
    only_env,
)
from tests.helpers.exports import LORA, SHORT, our_logits, restored
from tests.helpers.small_model import english_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs the extra `reference`"),
]
TOKENS = np.random.default_rng(0).integers(4, 200, (1, 24))


def their_logits(model):
    import torch

    with torch.no_grad():
        return model(torch.tensor(TOKENS)).logits.numpy()


def adapted(base, folder, **options):
    import peft
    import torch

    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 7, "init_lora_weights": False} | options)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(folder)
    return model


def test_an_exported_adapter_gives_our_logits_in_peft_and_as_a_model(small_folder, tmp_path):
    import peft

    train(english_config(small_folder, SHORT | LORA), tmp_path / "run", progress=False)
    out = tmp_path / "adapter"
    assert main(["export", f"--workdir={tmp_path / 'run'}", f"--out={out}", "--adapter"]) == 0
    algorithm, model = restored(tmp_path / "run")
    ours = our_logits(model, TOKENS)
    assert np.abs(our_logits(first_params(algorithm), TOKENS) - ours).max() > 0.1
    for loader in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM):
        np.testing.assert_allclose(their_logits(loader.from_pretrained(out)), ours, atol=1e-4)
    again = assemble(english_config(out))
    np.testing.assert_allclose(our_logits(first_params(again), TOKENS), ours, atol=1e-4)
    assert (
        only_env(again).dialogue.vocabulary.after == only_env(algorithm).dialogue.vocabulary.after
    )


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "down_proj"]},
        {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"up_proj": 9}},
        {"target_modules": ["v_proj"], "layers_to_transform": [1]},
    ],
)
def test_an_adapter_of_peft_serves_as_a_model(small_folder, tmp_path, options):
    expected = their_logits(adapted(small_folder, tmp_path, **options))
    algorithm = assemble(english_config(tmp_path))
    np.testing.assert_allclose(our_logits(first_params(algorithm), TOKENS), expected, atol=1e-4)
    plain = first_params(assemble(english_config(small_folder)))
    assert np.abs(our_logits(plain, TOKENS) - expected).max() > 0.01
    with WeightFiles(algorithm.model.arch, ModelFiles.find(str(tmp_path)).weights()) as files:
        for name in (name for name, shape in files.shapes.items() if len(shape) == 2):
            shard = slice(3, 7), slice(2, 9)
            np.testing.assert_allclose(files.read(name, shard), files.read(name)[shard], atol=1e-6)


def test_a_run_on_an_adapter_is_evaluated_and_exported_merged(small_folder, tmp_path, capsys):
    adapted(small_folder, tmp_path / "adapter", target_modules="all-linear")
    rows = train(english_config(tmp_path / "adapter", SHORT | LORA), tmp_path / "run", False)
    assert evaluate(workdir=tmp_path / "run", progress=False).items() <= rows[-1].items()
    assert "has changed" not in capsys.readouterr().err
    with pytest.raises(LamerError, match="on top of another adapter"):
        export(tmp_path / "run", tmp_path / "out", adapter=True)
    export(tmp_path / "run", tmp_path / "out")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    ours = our_logits(restored(tmp_path / "run")[1], TOKENS)
    np.testing.assert_allclose(their_logits(merged), ours, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "its use_dora is True"),
        ({"alpha_pattern": {"q_proj": 2}}, "its alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "its init_lora_weights is pissa"),
        ({"modules_to_save": ["norm"]}, "no LoRA factor"),
        ({"target_modules": ["embed_tokens"]}, "no LoRA factor"),
    ],
)
def test_what_would_give_other_logits_is_refused(small_folder, tmp_path, options, message):
    adapted(small_folder, tmp_path, **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(LamerError, match=message):
        first_params(assemble(english_config(tmp_path)))


def test_a_missing_base_is_named(small_folder, tmp_path):
    base = shutil.copytree(small_folder, tmp_path / "base")
    adapted(base, tmp_path / "adapter", target_modules=["q_proj"])
    shutil.rmtree(base)
    with pytest.raises(LamerError, match="Mend base_model_name_or_path"):
        assemble(english_config(tmp_path / "adapter"))
