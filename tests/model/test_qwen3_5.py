"""Qwen3.5 from its folder to an export."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import transformers

from lamer_jax import LamerError, export, load_config, train
from lamer_jax.algorithm.build import assemble
from lamer_jax.algorithm.models import find_model, known_shapes
from lamer_jax.distributed.mesh import Imagined
from lamer_jax.model.architecture import FULL_ATTENTION, LINEAR_ATTENTION
from lamer_jax.model.config_json import read_architecture, read_end_tokens
from lamer_jax.model.kinds import layer_counts
from lamer_jax.model.weights import abstract_decoder, named_leaves
from lamer_jax.tools.export import _copy_tokenizer
from tests.helpers.algorithms import batch_at, first_params, first_update, only_env
from tests.helpers.exports import LORA, SHORT, our_logits, restored
from tests.helpers.qwen3_5 import write_published
from tests.helpers.small_model import english_config

THINKING = {"model.thinking": True, "reply.thinking_tokens": 6, "reply.reasoning": False}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return write_published(tmp_path_factory.mktemp("qwen3_5"))


def test_a_published_folder_is_read_as_its_text_model(published):
    algorithm = assemble(english_config(published, THINKING))
    words = only_env(algorithm).dialogue.vocabulary
    assert algorithm.model.arch.layer_kinds == [LINEAR_ATTENTION, FULL_ATTENTION]
    assert read_end_tokens(published) == {0} and words.end == {0, 2}
    assert words.decode(words.after).endswith("assistant\n<think>\n")
    assert first_params(algorithm).layers[0].linear_attn.A_log[...].max() < -2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen3_5_moe"}, "mixture-of-experts model.*'qwen3_5_moe'"),
        ({"text_config": None}, "has no text_config"),
        ({"quantization_config": {"bits": 4}}, "quantized weights"),
        ({"layer_types": ["sliding_attention"] * 2}, "layers of type sliding_attention"),
        ({"layer_types": [FULL_ATTENTION]}, "is not valid"),
        ({"linear_num_key_heads": 3}, "must divide linear_num_value_heads"),
        ({"linear_conv_kernel_dim": 40}, "a convolution of width 40"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(published, tmp_path, changes, message):
    config = json.loads((published / "config.json").read_text())
    is_of_the_text = next(iter(changes)).startswith(("layer", "linear"))
    (config["text_config"] if is_of_the_text else config).update(changes)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(LamerError, match=message):
        read_architecture(tmp_path)


def test_an_export_keeps_the_tokenizer_that_transformers_gives_the_base(published, tmp_path):
    """Published folders name Qwen2's tokenizer, which cuts combining marks in another way."""
    base = shutil.copytree(published, tmp_path / "base")
    config = json.loads((base / "tokenizer_config.json").read_text())
    config["tokenizer_class"] = "Qwen2Tokenizer"
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "out").mkdir()
    _copy_tokenizer(find_model(english_config(base), ()), tmp_path / "out")
    for folder in (base, tmp_path / "out"):
        assert (
            type(transformers.AutoTokenizer.from_pretrained(folder)).__name__ == "Qwen3_5Tokenizer"
        )


def test_a_shortened_model_keeps_both_kinds_of_layer():
    arch = known_shapes()["Qwen/Qwen3.5-4B"]
    assert [arch.shortened(layers).layers for layers in (1, 4, 5, 99)] == [4, 4, 8, 32]


@pytest.mark.slow
def test_a_tpus_row_of_prefill_fits_into_a_short_cache():
    config = load_config("signpost_qwen3_5_tiny", {"trial.attempts": 4})
    env = only_env(assemble(config, Imagined(1, "tpu"), shape_only=True))
    assert env.dialogue.longest_context < env.sizes.training.prefill_tokens
    assert env.trial_shapes().tokens.shape[:2] == (64, 4)


def test_the_counts_of_the_4b_model():
    arch = known_shapes()["Qwen/Qwen3.5-4B"]
    weights = named_leaves(abstract_decoder(arch, "bfloat16"))
    counts = layer_counts(arch)
    assert counts.weights == sum(x.size for name, x in weights.items() if "proj" in name)
    assert counts.cached == 8 * 2 * 4 * 256
    assert counts.state == 24 * (32 * 128 * 128 + 3 * 8192)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [pytest.param(2, marks=pytest.mark.ci), 4])
def test_the_sampler_and_the_update_agree_on_trials_of_three_attempts(tmp_path, layers):
    settings = THINKING | LORA | {"trial.attempts": 3, "train.trials_per_task": 4}
    algorithm = assemble(english_config(write_published(tmp_path, layers), settings))
    model = first_params(algorithm)
    trials = batch_at(algorithm, model, 1)
    _, metrics = first_update(algorithm, model, trials)
    assert trials.attempt.max() == 2 and metrics["logprob_gap"] < 1e-5

    # Prompts start from saved states, of their own lane and of others, and the update shares too.
    interval, reused = only_env(algorithm).sizes.job.interval, np.asarray(trials.reused_tokens)
    assert not (reused % interval).any() and (reused[:, 1:, 0] > 0).any()
    assert reused.sum() > 0.4 * trials.prompt_length.sum()
    assert metrics["update_tokens"] < 0.6 * trials.prompt_length.sum()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["merged", "adapter", "scratch"])
def test_an_export_gives_our_logits_in_transformers(published, tmp_path, kind):
    torch = pytest.importorskip("torch", reason="needs torch: install the extra `reference`")
    config = english_config(shutil.copytree(published, tmp_path / "base"), SHORT | LORA)
    if kind == "scratch":
        scratch = {"model.scratch.family": "qwen3_5", "model.scratch.layers": 2}
        config = load_config("minesweeper_tiny", SHORT | scratch)
    train(config, tmp_path / "run", progress=False)
    export(tmp_path / "run", tmp_path / "out", adapter=kind == "adapter")
    algorithm, model = restored(tmp_path / "run")
    tokens = np.random.default_rng(0).integers(algorithm.model.arch.vocab, size=(2, 37))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    with torch.no_grad():
        expected = theirs(torch.tensor(tokens)).logits.numpy()
    np.testing.assert_allclose(our_logits(model, tokens), expected, atol=1e-4)
    assert np.abs(our_logits(first_params(algorithm), tokens) - expected).max() > 0.1
    if kind == "adapter":
        stored = safetensors.numpy.load_file(tmp_path / "out" / "adapter_model.safetensors")
        for layers in ("model.layers", "model.language_model.layers"):
            assert stored[f"base_model.model.{layers}.0.linear_attn.out_proj.lora_B.weight"].any()
    if kind != "scratch":
        again = first_params(assemble(english_config(tmp_path / "out")))
        np.testing.assert_allclose(our_logits(again, tokens), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.heavy
def test_a_small_model_learns_signpost_from_scratch(tmp_path):
    """A policy that makes the most of each attempt alone wins 0.5."""
    rows = train(load_config("signpost_qwen3_5_tiny"), tmp_path, progress=False)
    assert rows[-1]["eval/pass@3"] > 0.9
