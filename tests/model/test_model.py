"""The decoder's products and dtypes, and how a model is loaded."""

import dataclasses
import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from lamer_jax import LamerError, train
from lamer_jax.model.architecture import Lora, RopeScaling
from lamer_jax.model.config_json import read_architecture
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.matmul import project
from lamer_jax.model.weights import named_leaves
from tests.helpers.decoder import ARCH, uncached
from tests.helpers.small_model import english_config


@pytest.mark.parametrize(("dtype", "rounding"), [("float32", 1e-7), ("bfloat16", 2**-8)])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(3, 8, 5), (40, 8, 5), (40, 2, 50)])
def test_each_form_of_a_product_and_its_gradient(rows, inputs, outputs, dtype, rounding):
    rng = np.random.default_rng(0)
    shapes = (rows, inputs), (outputs, inputs), (rows, outputs)
    x, matrix, d_y = (rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes)
    y, backward = jax.vjp(project, x, matrix)
    results = y, *backward(d_y)
    x, matrix, d_y = map(np.float32, (x, matrix, d_y))
    for ours, theirs in zip(results, (x @ matrix.T, d_y @ matrix, d_y.T @ x), strict=True):
        assert ours.dtype == dtype
        np.testing.assert_allclose(np.float32(ours), theirs, atol=1e-5, rtol=rounding)


def test_bfloat16_compute_has_float32_weights_and_logits():
    model = Decoder(ARCH, nnx.Rngs(0))
    half, tokens = Decoder(ARCH, nnx.Rngs(0), "bfloat16"), np.arange(30)[None]
    assert {str(w.dtype) for w in jax.tree.leaves(half)} == {"float32"}
    hidden = uncached(half, tokens)
    assert (hidden.dtype, half.head.logits(hidden).dtype) == (jnp.bfloat16, jnp.float32)
    assert np.abs(hidden.astype(jnp.float32) - uncached(model, tokens)).mean() < 0.03
    np.testing.assert_array_equal(uncached(half.for_sampling(), tokens), hidden)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_the_copy_for_sampling_applies_lora_as_its_definition_does(
    monkeypatch, retraced, as_on_a_gpu
):
    """A rank of 3 and unequal heads would show any mistake in how the factors are joined."""
    arch, rng = (
        dataclasses.replace(ARCH, lora=Lora(3, 0.7), qkv_bias=True),
        np.random.default_rng(0),
    )
    model = jax.tree.map(
        lambda w: w + np.float32(rng.normal(0, 0.2, w.shape)), Decoder(arch, nnx.Rngs(0))
    )
    weights = named_leaves(model)
    for name in [name for name in weights if name.endswith(".lora_a")]:
        matrix = name.removesuffix("lora_a")
        weights[f"{matrix}weight"] += 0.7 * weights[f"{matrix}lora_b"] @ weights[name]
    plain = Decoder(dataclasses.replace(arch, lora=None), nnx.Rngs(0))
    merged = jax.tree.unflatten(
        jax.tree.structure(plain), [weights[n] for n in named_leaves(plain)]
    )
    if as_on_a_gpu:
        monkeypatch.setattr(
            jax.lax,
            "platform_dependent",
            lambda *args, default, cuda=None, cpu=None: (cuda or default)(*args),
        )
    tokens = np.arange(30)[None]
    np.testing.assert_allclose(
        uncached(model.for_sampling(), tokens), uncached(merged, tokens), atol=1e-4
    )


def test_a_llama_3_1_config_as_published(tmp_path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling |= {"original_max_position_embeddings": 8192, "rope_type": "llama3"}
    config = {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 131072}))
    arch = read_architecture(tmp_path)
    assert (arch.rope_theta, arch.rope_scaling) == (5e5, RopeScaling(8, 1, 4, 8192))


@pytest.mark.slow
def test_a_model_loads_without_torch(small_folder):
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "import jax, lamer_jax\n"
        "config = lamer_jax.load_config('minesweeper_smol', {'model.name': sys.argv[1]})\n"
        "lamer_jax.build(config).init_params(jax.random.key(0))"
    )
    subprocess.run([sys.executable, "-c", code, small_folder], check=True)


def edit_json(name, **changes):
    def edit(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    return edit


def truncate(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-20])


def poison(folder):
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * np.nan
    safetensors.numpy.save_file(weights, folder / "model.safetensors")


def lose_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_json("config.json", model_type="gpt2"), "unsupported architecture 'gpt2'"),
        (edit_json("config.json", rope_scaling=YARN), "RoPE of type yarn"),
        (edit_json("config.json", use_sliding_window=True), "sliding-window"),
        (edit_json("config.json", hidden_act="gelu"), "activation gelu"),
        (edit_json("config.json", hidden_size="wide"), "config.json is not valid"),
        (edit_json("config.json", intermediate_size=32), "has shape"),
        (edit_json("config.json", num_hidden_layers=3), r"layers\.2.* is missing"),
        (edit_json("config.json", num_hidden_layers=1), r"no place for model\.layers\.1"),
        (edit_json("config.json", vocab_size=100), "but the model only 100"),
        (edit_json("config.json", max_position_embeddings=64), "the model takes 64"),
        (edit_json("tokenizer_config.json", chat_template=None), "no chat template"),
        (edit_json("tokenizer_config.json", chat_template="{% for"), "does not show one user"),
        (truncate("config.json"), "Cannot read .*config.json"),
        (truncate("tokenizer.json"), "Cannot read the tokenizer"),
        (truncate("model.safetensors"), "truncated or damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer.json"),
        (lose_a_shard, "b.safetensors is missing"),
        (poison, "NaN"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_bad_model_is_refused_before_a_workdir_exists(small_folder, tmp_path, damage, message):
    folder = shutil.copytree(small_folder, tmp_path / "model")
    damage(folder)
    with pytest.raises(LamerError, match=message):
        train(english_config(folder), tmp_path / "run")
    assert not (tmp_path / "run").exists()
