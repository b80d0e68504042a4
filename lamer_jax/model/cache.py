"""The KV cache of a rollout's lanes, and attention to it."""

import contextlib
from typing import Any

import chex
import jax
import jax.numpy as jnp

from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import ALIGNMENT, HIDDEN, Attend, Kernels, Softmax, masked
from lamer_jax.model.matmul import einsum
from lamer_jax.model.sharding import pieces

# Keys and values, in the layout that the kernel reads, so that no step has to rearrange them:
# [lanes, length, kv_heads, head_size] for `masked`, and else [lanes, kv_heads, length, head_size].
LayerCache = tuple[jax.Array, jax.Array]
Cache = tuple[LayerCache, ...]  # separate arrays, which XLA updates in place

# The blockwise and the paged kernel read this many positions at a time, as far as they are filled.
KEYS_AT_ONCE = {"cpu": 128, "gpu": 512, "tpu": 512}
_MASKED = ("cudnn", "plain")


def empty_cache(arch: Architecture, lanes: int, length: int, dtype: str, kernels: Kernels) -> Cache:
    """For a model that computes in `dtype`."""
    # For each write to bfloat16, a CPU would convert the whole cache to float32 and back.
    if kernels.platform == "cpu" or kernels.float32:
        dtype = "float32"
    heads = arch.kv_heads // pieces("kv_heads")
    if kernels.cache == "pallas":
        length += -length % KEYS_AT_ONCE[kernels.platform]
    axes = (length + -length % ALIGNMENT, heads) if kernels.cache in _MASKED else (heads, length)
    shape = (lanes, *axes, arch.head_size)
    return tuple((jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(arch.layers))


def copy_lane(cache: Cache, source: jax.Array, target: jax.Array) -> Cache:
    def one(part: jax.Array) -> jax.Array:
        # Fused with the write, the read would keep XLA from updating the array in place.
        row = jax.lax.optimization_barrier(jax.lax.dynamic_index_in_dim(part, source))
        return jax.lax.dynamic_update_index_in_dim(part, row, target, 0)

    return jax.tree.map(one, cache)


def cached(
    positions: jax.Array, live: jax.Array, lanes: jax.Array | None, kernels: Kernels
) -> Attend:
    """Writes the live tokens, [B, T], to the cache at their positions, and attends to the cache.

    Row b belongs to lane `lanes[b]`; without `lanes` there is one row for every lane. Rows may
    share a lane. Whatever lies past a token's position is stale and hidden, so a context is cut by
    writing over it. The output for a token that is not live is finite, and means nothing.
    """
    chex.assert_rank(positions, 2)
    chex.assert_equal_shape([positions, live])
    # An idle row reads one key: over none, a softmax is NaN.
    lengths = jnp.where(live, positions, 0).max(-1).astype(jnp.int32) + 1
    rows = jnp.arange(len(positions)) if lanes is None else lanes
    single = positions.shape[1] == 1

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        length = cache[0].shape[1 if kernels.cache in _MASKED else 2]
        slots = jnp.where(live, positions, length)
        where: tuple = (rows[:, None], slots)
        if kernels.cache not in _MASKED:
            where = (rows[:, None, None], jnp.arange(k.shape[2]), slots[..., None])
        cache = tuple(
            old.at[where].set(new.astype(old.dtype), mode="drop")
            for old, new in zip(cache, (k, v), strict=True)
        )
        queries = q.astype(cache[0].dtype)
        if kernels.cache in _MASKED:
            keys, values = cache if lanes is None else (part[lanes] for part in cache)
            visible = None if single else jnp.arange(length) <= positions[..., None]
            out = masked(queries, keys, values, lengths, visible, kernels.cache)
        elif kernels.cache == "pallas" and single and lanes is None:
            out = _paged(queries, cache, lengths, kernels.platform)
        else:
            out = _blockwise(queries, cache, positions, lanes, lengths.max(), kernels.platform)
        return out.astype(q.dtype), cache

    return attend


def _blockwise(
    q: jax.Array,
    cache: LayerCache,
    positions: jax.Array,
    lanes: jax.Array | None,
    filled: jax.Array,
    platform: str,
) -> jax.Array:
    """Reads every row as far as the longest is `filled`, in a loop."""
    _, kv_heads, length, size = cache[0].shape
    block = min(KEYS_AT_ONCE[platform], length)
    grouped = q.reshape(*q.shape[:2], kv_heads, -1, size).transpose(0, 2, 3, 1, 4)

    def read(part: jax.Array, start: jax.Array) -> jax.Array:
        def of_lane(lane: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice(part, (lane, 0, start, 0), (1, kv_heads, block, size))

        if lanes is None:
            return jax.lax.dynamic_slice_in_dim(part, start, block, axis=2)
        return jax.vmap(of_lane)(lanes)[:, 0]

    def add_block(number: Any, sums: Softmax) -> Softmax:
        start = jnp.minimum(number * block, length - block)  # The last overlaps.
        keys, values = (read(part, start) for part in cache)
        index = start + jnp.arange(block)
        visible = (index >= number * block) & (index <= positions[..., None])
        scores = einsum("bkgtd,bksd->bkgts", grouped, keys, out=jnp.float32) * size**-0.5
        return sums.add(jnp.where(visible[:, None, None], scores, HIDDEN), values)

    blocks = 1 if block == length else -(-filled // block)
    sums = jax.lax.fori_loop(0, blocks, add_block, Softmax.start(grouped.shape))
    return sums.mean.transpose(0, 3, 1, 2, 4).reshape(q.shape)


def _paged(q: jax.Array, cache: LayerCache, lengths: jax.Array, platform: str) -> jax.Array:
    """JAX's TPU kernel, which reads each lane as far as its own length. Others interpret it.

    Each key-value head of each lane counts as a sequence. Then the cache, as it lies, is the pages.
    """
    from jax.experimental.pallas import tpu  # Pallas is slow to import.
    from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

    lanes, kv_heads, _, size = cache[0].shape
    keys, values = (part.reshape(1, -1, KEYS_AT_ONCE[platform], size) for part in cache)
    pages = jnp.arange(keys.shape[1]).reshape(lanes * kv_heads, -1)
    scaled = q.reshape(len(pages), -1, size).astype(jnp.float32) * size**-0.5
    with contextlib.nullcontext() if platform == "tpu" else tpu.force_tpu_interpret_mode():
        out = paged_attention(
            scaled, keys, values, lengths.repeat(kv_heads), pages, pages_per_compute_block=1
        )
    return out.reshape(q.shape)
