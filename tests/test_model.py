import json
import random
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from small_model import english_config

from lamer_jax import LamerError, train
from lamer_jax.model import blockwise_attention, fused_attention
from lamer_jax.model.architecture import Architecture, RopeScaling, read_architecture
from lamer_jax.model.cache import KEYS_AT_ONCE, cache_dtype, cached, empty_cache
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.products import project

ARCH = Architecture(
    vocab=50, width=16, layers=2, heads=4, kv_heads=2, head_size=8, mlp=24, qk_norm=True
)


@pytest.fixture(scope="module")
def model():
    return Decoder(ARCH, nnx.Rngs(0))


@jax.jit
def uncached(model, tokens):
    return model(tokens, jnp.arange(tokens.shape[1])[None])[0]


@pytest.mark.parametrize("block", [7, 128])
def test_cached_decoding_matches_the_uncached_pass_even_after_a_cut(model, monkeypatch, block):
    monkeypatch.setitem(KEYS_AT_ONCE, "cpu", block)

    @jax.jit
    def extend(cache, tokens, positions, lanes=None):
        attend = cached(positions, positions >= 0, lanes)
        return model(tokens, positions, attend, cache)

    stale, tokens = np.random.default_rng(0).integers(50, size=(2, 3, 20))
    stale[:, :6] = tokens[:, :6]
    positions = np.tile(np.arange(20), (3, 1))
    _, cache = extend(empty_cache(ARCH, 3, 24, "float32"), stale, positions)
    for lanes in (np.array([2, 0]), np.array([1])):
        _, cache = extend(cache, tokens[lanes, 6:12], positions[lanes, 6:12], lanes)
    for i in range(12, 20):
        hidden, cache = extend(cache, tokens[:, i : i + 1], positions[:, i : i + 1])
        np.testing.assert_allclose(hidden[:, 0], uncached(model, tokens)[:, i], atol=1e-5)


def test_attention_reads_no_block_past_the_filled_cache(model, monkeypatch):
    monkeypatch.setitem(KEYS_AT_ONCE, "cpu", 8)
    tokens = positions = np.arange(6)[None]
    cache = jax.tree.map(lambda x: x.at[:, :, 8:].set(np.nan), empty_cache(ARCH, 1, 24, "float32"))
    hidden, _ = jax.jit(lambda c: model(tokens, positions, cached(positions, tokens >= 0), c))(
        cache
    )
    np.testing.assert_allclose(hidden, uncached(model, tokens), atol=1e-5)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_bfloat16_decoding_matches_the_uncached_pass_with_each_platforms_cache(platform):
    half, tokens = Decoder(ARCH, nnx.Rngs(0), "bfloat16"), np.arange(12)[None]

    @jax.jit
    def extend(cache, part):
        return half(part, part, cached(part, part >= 0), cache)

    _, cache = extend(empty_cache(ARCH, 1, 24, cache_dtype("bfloat16", platform)), tokens[:, :6])
    hidden, _ = extend(cache, tokens[:, 6:])
    assert hidden.dtype == jnp.bfloat16
    assert np.abs(np.float32(hidden) - np.float32(uncached(half, tokens))[:, 6:]).mean() < 0.02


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


def random_stacks(seed, length, depth, pops):
    """A stack of tokens below 50, after each of `length` pushes."""
    rng, stack, stacks = random.Random(seed), [], []
    for _ in range(length):
        if len(stack) == depth or rng.random() < pops:
            del stack[rng.randrange(len(stack) or 1) :]
        stack.append(rng.randrange(50))
        stacks.append(list(stack))
    return stacks


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 0.05)])
@pytest.mark.parametrize("kind", ["fused", "cpu", "gpu"])
def test_attention_and_its_gradient_equal_a_dense_mask(monkeypatch, kind, dtype, tolerance):
    monkeypatch.setattr(fused_attention, "_BLOCK", 128)
    stacks = random_stacks(0, 300, 200, 0.01) + random_stacks(1, 330, 300, 0.004)
    stacks += [[0]] * 10 * (kind != "fused")  # Only the kernel pads for itself.
    size = len(stacks)
    positions, visible, on_stack = [len(s) - 1 for s in stacks], np.zeros((size, size), bool), []
    for i, position in enumerate(positions):
        on_stack[position:] = [i]
        visible[i, on_stack] = True
    assert not visible[384:512, :256].any() and visible[512:, 256:384].any()

    def blocked(q, k, v):
        if kind == "fused":
            attend = fused_attention.fused_shared_log(jnp.array(positions), interpret=True)
        else:
            attend = blockwise_attention.shared_log(jnp.array(positions), 300, kind)
        return attend(*(x.astype(dtype) for x in (q, k, v)), None)[0].astype(jnp.float32)

    def dense(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, mask=visible)

    def with_gradients(function, *arrays):
        out, backward = jax.vjp(function, *arrays[:3])
        return out, *backward(arrays[3])

    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(1, size, heads, 16)).astype(np.float32) for heads in (4, 2, 2, 4)]
    ours, theirs = (jax.jit(with_gradients, static_argnums=0)(f, *arrays) for f in (blocked, dense))
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("scores_at_once", [2**21, 5000, 1])
def test_each_token_of_a_shared_log_sees_exactly_its_stack(model, monkeypatch, scores_at_once):
    monkeypatch.setitem(blockwise_attention.SCORES_AT_ONCE, "cpu", scores_at_once)
    depth, stacks = 20, random_stacks(scores_at_once, 176, 20, 0.12)
    tokens, positions = np.array([(stack[-1], len(stack) - 1) for stack in stacks]).T
    attend = blockwise_attention.shared_log(jnp.array(positions), depth)
    shared = jax.jit(lambda t, p: model(t[None], p[None], attend)[0][0])
    alone = uncached(model, np.array([stack + [0] * (depth - len(stack)) for stack in stacks]))
    np.testing.assert_allclose(
        shared(tokens, positions), alone[np.arange(176), positions], atol=1e-5
    )


def test_bfloat16_compute_has_float32_weights_and_logits(model):
    half, tokens = Decoder(ARCH, nnx.Rngs(0), "bfloat16"), np.arange(30)[None]
    assert {str(w.dtype) for w in jax.tree.leaves(half)} == {"float32"}
    hidden = uncached(half, tokens)
    assert (hidden.dtype, half.head.logits(hidden).dtype) == (jnp.bfloat16, jnp.float32)
    assert np.abs(hidden.astype(jnp.float32) - uncached(model, tokens)).mean() < 0.03
    np.testing.assert_array_equal(uncached(half.for_sampling(), tokens), hidden)


def test_a_llama_3_1_config_as_published(tmp_path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling |= {"original_max_position_embeddings": 8192, "rope_type": "llama3"}
    config = {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 131072}))
    arch = read_architecture(tmp_path)
    assert (arch.rope_theta, arch.rope_scaling) == (5e5, RopeScaling(8, 1, 4, 8192))


def test_a_model_loads_without_torch(small_folder):
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "from lamer_jax import load_config\n"
        "from lamer_jax.run.experiment import Experiment\n"
        "Experiment(load_config('minesweeper_smol', {'model.name': sys.argv[1]})).initial_model()"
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
