"""Every kernel of attention against plain attention. `plain` makes the call that cuDNN gets."""

import dataclasses
import importlib
import random
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from lamer_jax.model import blockwise_attention, pallas_attention, tree_attention
from lamer_jax.model.attention import Kernels
from lamer_jax.model.cache import empty_cache
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.kernel_choice import choose_kernels
from lamer_jax.model.kv_cache import KEYS_AT_ONCE, KVCache, cached
from lamer_jax.model.layout import InLanes, Packed
from lamer_jax.rollout.generate import shared_prefix
from tests.helpers.decoder import ARCH, uncached

BLOCKWISE, PLAIN = Kernels(), Kernels("gpu", "plain", "plain")
OLD_CARD = dataclasses.replace(PLAIN, float32=True)


@pytest.fixture(scope="module")
def model():
    return Decoder(ARCH, nnx.Rngs(0))


@pytest.mark.parametrize(
    ("kernels", "block"), [(BLOCKWISE, 7), (BLOCKWISE, 128), (PLAIN, 0), (Kernels("tpu"), 0)]
)
def test_cached_decoding_matches_the_uncached_pass_even_after_a_cut(
    model, monkeypatch, kernels, block
):
    monkeypatch.setitem(KEYS_AT_ONCE, "cpu", block)

    @jax.jit
    def extend(cache, tokens, positions, lanes=None):
        return model(tokens, positions, InLanes(kernels, positions >= 0, lanes), cache)

    stale, tokens = np.random.default_rng(0).integers(50, size=(2, 3, 20))
    stale[:, :6] = tokens[:, :6]
    positions = np.tile(np.arange(20), (3, 1))
    _, cache = extend(empty_cache(ARCH, 3, 24, "float32", kernels), stale, positions)
    for lanes in (np.array([2, 0]), np.array([1])):
        _, cache = extend(cache, tokens[lanes, 6:12], positions[lanes, 6:12], lanes)
    for i in range(12, 20):
        hidden, cache = extend(cache, tokens[:, i : i + 1], positions[:, i : i + 1])
        np.testing.assert_allclose(hidden[:, 0], uncached(model, tokens)[:, i], atol=1e-5)


def test_decoding_reads_a_shared_prefix_from_one_lane_of_each_group(model, monkeypatch):
    """The other lanes' copies of it are spoiled. Lane 0 is idle, and lane 3 ends within it."""
    monkeypatch.setitem(KEYS_AT_ONCE, "cpu", 4)
    tokens = np.random.default_rng(0).integers(50, size=(6, 20))
    tokens[2, :11], tokens[4:, :14] = tokens[1, :11], tokens[3, :14]
    filled, active = np.array([0, 15, 19, 9, 16, 14]), np.arange(6) > 0
    shared = shared_prefix(SimpleNamespace(tokens=tokens, filled=filled), active, 3)
    assert shared.lanes.tolist() == [1, 3] and shared.length == 9

    everything, cache = (
        np.tile(np.arange(20), (6, 1)),
        empty_cache(ARCH, 6, 24, "float32", BLOCKWISE),
    )
    _, cache = model(tokens, everything, InLanes(BLOCKWISE, everything >= 0), cache)
    cache = jax.tree.map(lambda x: x.at[np.array([0, 2, 4, 5]), :, :8].set(np.nan), cache)
    layout = InLanes(BLOCKWISE, active[:, None], shared=shared)
    hidden, _ = model(tokens[np.arange(6), filled][:, None], filled[:, None], layout, cache)
    expected = uncached(model, tokens)[np.arange(6), filled]
    np.testing.assert_allclose(hidden[1:, 0], expected[1:], atol=1e-5)


def test_attention_reads_no_block_past_the_filled_cache(model, monkeypatch):
    monkeypatch.setitem(KEYS_AT_ONCE, "cpu", 8)
    tokens = positions = np.arange(6)[None]
    cache = empty_cache(ARCH, 1, 24, "float32", BLOCKWISE)
    cache = jax.tree.map(lambda x: x.at[:, :, 8:].set(np.nan), cache)
    layout = InLanes(BLOCKWISE, tokens >= 0)
    hidden, _ = jax.jit(lambda cache: model(tokens, positions, layout, cache))(cache)
    np.testing.assert_allclose(hidden, uncached(model, tokens), atol=1e-5)


@pytest.mark.parametrize("kernels", [BLOCKWISE, Kernels("tpu"), PLAIN, OLD_CARD])
def test_bfloat16_decoding_matches_the_uncached_pass_with_each_platforms_cache(kernels):
    half, tokens = Decoder(ARCH, nnx.Rngs(0), "bfloat16"), np.arange(12)[None]

    @jax.jit
    def extend(cache, part):
        return half(part, part, InLanes(kernels, part >= 0), cache)

    _, cache = extend(empty_cache(ARCH, 1, 24, "bfloat16", kernels), tokens[:, :6])
    hidden, _ = extend(cache, tokens[:, 6:])
    assert hidden.dtype == jnp.bfloat16
    assert np.abs(np.float32(hidden) - np.float32(uncached(half, tokens))[:, 6:]).mean() < 0.02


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
@pytest.mark.parametrize("kind", ["pallas", "cpu", "gpu", "plain", "plain in one block"])
def test_attention_and_its_gradient_equal_a_dense_mask(monkeypatch, kind, dtype, tolerance):
    monkeypatch.setattr(pallas_attention, "_BLOCK", 128)
    monkeypatch.setattr(tree_attention, "_BLOCK", 128 if kind == "plain" else 1024)
    kernels = PLAIN if "plain" in kind else Kernels(kind)
    kernels = Kernels(update="pallas") if kind == "pallas" else kernels
    stacks = random_stacks(0, 300, 200, 0.01) + random_stacks(1, 330, 300, 0.004)
    stacks += [[0]] * 10 * (kernels.update == "blockwise")  # The others pad for themselves.
    size = len(stacks)
    positions, visible, on_stack = [len(s) - 1 for s in stacks], np.zeros((size, size), bool), []
    for i, position in enumerate(positions):
        on_stack[position:] = [i]
        visible[i, on_stack] = True
    assert not visible[384:512, :256].any() and visible[512:, 256:384].any()

    def blocked(q, k, v):
        attend = tree_attention.tree_attention(jnp.array(positions), 300, kernels)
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
def test_each_token_of_a_microbatch_sees_exactly_its_stack(model, monkeypatch, scores_at_once):
    monkeypatch.setitem(blockwise_attention.SCORES_AT_ONCE, "cpu", scores_at_once)
    depth, stacks = 20, random_stacks(scores_at_once, 176, 20, 0.12)
    tokens, positions = np.array([(stack[-1], len(stack) - 1) for stack in stacks]).T
    shared = jax.jit(lambda t, p: model(t[None], p[None], Packed(BLOCKWISE, depth))[0][0])
    alone = uncached(model, np.array([stack + [0] * (depth - len(stack)) for stack in stacks]))
    np.testing.assert_allclose(
        shared(tokens, positions), alone[np.arange(176), positions], atol=1e-5
    )


@pytest.fixture
def strict_kernel(monkeypatch):
    """Stands where cuDNN does. It refuses what that is not trusted with, and gives NaN for a query
    that sees no key."""
    plain = jax.nn.dot_product_attention

    def kernel(q, k, v, *, mask, key_value_seq_lengths, implementation):
        assert implementation == "cudnn" and k.shape[1] % 128 == 0
        assert (mask is None) != (key_value_seq_lengths is None)
        if mask is None:
            mask = (jnp.arange(k.shape[1]) < key_value_seq_lengths[:, None])[:, None, None]
        return jnp.where(mask.any(-1)[:, 0, :, None, None], plain(q, k, v, mask=mask), jnp.nan)

    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    return Kernels("gpu", "cudnn", "cudnn")


def test_the_update_asks_cudnn_for_nothing_undefined(model, strict_kernel, monkeypatch):
    monkeypatch.setattr(tree_attention, "_BLOCK", 128)
    stacks = random_stacks(2, 150, 70, 0.03) + [[0]] * 58  # A log ends in padding.
    tokens, positions = jnp.array([(stack[-1], len(stack) - 1) for stack in stacks]).T

    def loss(model, kernels):
        layout = Packed(kernels, 70)
        return jnp.sin(model(tokens[None], positions[None], layout, remat=True)[0]).sum()

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    ours, theirs = (jax.tree.leaves(gradient(model, k)) for k in (strict_kernel, BLOCKWISE))
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max(), equal_nan=False)


def test_idle_lanes_and_empty_rows_stay_finite_and_write_nothing(model, strict_kernel):
    tokens = np.random.default_rng(0).integers(50, size=(3, 12))

    @jax.jit
    def extend(cache, lanes, positions, live):
        layout = InLanes(strict_kernel, live, lanes)
        rows = jnp.arange(3) if lanes is None else lanes
        return model(jnp.array(tokens)[rows[:, None], positions], positions, layout, cache)

    # Lane 0 has two rows, the second half full, lane 2 has one, and the last row is empty.
    positions = np.arange(4) + np.array([[0], [4], [0], [8]])
    live = np.arange(4) < np.array([[4], [2], [3], [0]])
    cache = empty_cache(ARCH, 3, 12, "float32", strict_kernel)
    filling, cache = extend(cache, np.array([0, 0, 2, 2]), positions, live)
    hidden, cache = extend(cache, None, np.array([[6], [0], [3]]), np.array([[1], [0], [1]], bool))
    assert np.isfinite(filling).all() and np.isfinite(hidden).all()
    expected = uncached(model, tokens)[[0, 2], [6, 3]]
    np.testing.assert_allclose(hidden[::2, 0], expected, atol=1e-5)
    assert cache[1][0].any((2, 3)).sum(-1).tolist() == [7, 0, 4]


@pytest.mark.parametrize("kernel", ["blockwise", "plain"])
def test_a_tpus_prefill_writes_slices_and_leaves_the_same_cache(kernel):
    """Rows share a lane, are empty, and reach past the end of the cache."""
    rng, caches, programs = np.random.default_rng(0), [], []
    lanes, first, count = np.array([(0, 3, 8), (0, 11, 2), (2, 123, 5), (1, 127, 0), (1, 0, 1)]).T
    positions = np.minimum(first[:, None] + np.arange(8), 127)
    live = np.arange(8) < count[:, None]
    q, k, v = (rng.normal(size=(5, 8, heads, 8)).astype(np.float32) for heads in (4, 2, 2))
    for platform in ("tpu", "gpu"):
        kernels = Kernels(platform, kernel)
        before = jax.tree.map(lambda x: x + 7, empty_cache(ARCH, 3, 128, "float32", kernels)[0])
        attend = jax.jit(cached(jnp.array(positions), jnp.array(live), jnp.array(lanes), kernels))
        caches.append(attend(q, k, v, before)[1].arrays)
        programs.append(attend.lower(q, k, v, before).as_text())
    np.testing.assert_array_equal(*caches)
    assert (caches[0][0] != 7).sum() == count.sum() * 2 * 8
    assert ["scatter" in text for text in programs] == [False, True]


def test_cudnn_is_asked_for_no_gradient_of_the_mask(monkeypatch):
    """JAX's own code for cuDNN is traced, with its questions to the driver answered."""
    cudnn = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91_000)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *args, **kwargs: None)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: True)
    x = jnp.ones((1, 256, 2, 8), jnp.bfloat16)

    def loss(q):
        attend = tree_attention.tree_attention(
            jnp.arange(256), 256, Kernels("gpu", "cudnn", "cudnn")
        )
        return attend(q, x, x, None)[0].sum()

    has_bias_and_its_gradient = re.findall(
        r"variadic_args=\((.*?)\)", str(jax.make_jaxpr(jax.grad(loss))(x))
    )
    assert set(has_bias_and_its_gradient) == {"True, False"}


def test_the_tpus_kernel_reads_each_lane_only_as_far_as_it_is_filled(monkeypatch):
    monkeypatch.setitem(KEYS_AT_ONCE, "cpu", 128)
    kernels, arch = Kernels("cpu", "pallas"), dataclasses.replace(ARCH, head_size=128)
    positions, rng = np.array([[5], [300], [0], [127]]), np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=shape).astype(jnp.bfloat16)

    shape = empty_cache(arch, 4, 301, "bfloat16", kernels)[0][0].shape
    q, k, v, keys, values = (
        *(normal(4, 1, n, 128) for n in (4, 2, 2)),
        normal(*shape),
        normal(*shape),
    )
    for lane, (position,) in enumerate(positions):
        keys[lane, :, position // 128 * 128 + 128 :] = np.nan
        values[lane, :, position // 128 * 128 + 128 :] = np.nan
    attend = cached(positions, positions > 0, None, kernels)
    out = np.float32(jax.jit(attend)(q, k, v, KVCache(keys, values))[0])
    assert np.isfinite(out).all()
    for lane in (0, 1, 3):
        seen = (
            np.concatenate([old[lane, :, : positions[lane, 0]].swapaxes(0, 1), new[lane]])
            for old, new in ((keys, k), (values, v))
        )
        expected = jax.nn.dot_product_attention(*map(np.float32, (q[lane], *seen)))
        np.testing.assert_allclose(out[lane], expected, atol=0.02)


@pytest.mark.parametrize(
    ("device", "head", "dtype", "keys", "expected"),
    [
        ("cpu", 128, "float32", (), "blockwise attention"),
        ("cpu", 128, "float32", ("plain",), "plain attention (model.attention is plain)"),
        ("gpu 9.0", 128, "bfloat16", (), "cuDNN attention"),
        ("gpu 12.0", 16, "bfloat16", (), "cuDNN attention"),
        ("gpu 9.0", 128, "bfloat16", ("plain",), "plain attention (model.attention is plain)"),
        ("gpu 9.0", 128, "float32", (), "plain attention (cuDNN takes no float32)"),
        ("gpu 8.0", 12, "bfloat16", (), "plain attention (cuDNN needs a head size"),
        ("gpu 8.0", 256, "bfloat16", (), "plain attention (cuDNN needs a head size"),
        ("gpu 9.0", 256, "bfloat16", (), "cuDNN attention"),
        ("gpu 10.0", 256, "bfloat16", (), "plain attention (cuDNN needs a head size"),
        ("gpu 7.5", 128, "bfloat16", (), "plain attention (cuDNN needs an Ampere card"),
        ("gpu gfx942", 128, "bfloat16", (), "plain attention (cuDNN needs an NVIDIA card)"),
        ("gpu 9.0", 64, "bfloat16", ("blockwise_update",), "cuDNN attention in the rollout and b"),
        ("tpu", 128, "bfloat16", (), "Pallas attention in decoding, blockwise in prefill and Pal"),
        ("tpu", 64, "bfloat16", (), "blockwise attention in the rollout and Pallas in the update"),
        ("tpu", 128, "float32", (), "blockwise attention in the rollout and Pallas in the update"),
    ],
)
def test_the_choice_of_kernels(device, head, dtype, keys, expected):
    platform, _, capability = device.partition(" ")
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    arch = dataclasses.replace(ARCH, head_size=head)
    assert str(choose_kernels(device, arch, dtype, *keys)).startswith(expected)
