"""The KV cache of a rollout's lanes, and attention to it."""

from typing import Any

import jax
import jax.numpy as jnp

from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import HIDDEN, Attend, Softmax
from lamer_jax.model.products import einsum
from lamer_jax.model.sharding import pieces

LayerCache = tuple[jax.Array, jax.Array]  # keys and values, [lanes, kv_heads, length, head_size]
Cache = tuple[LayerCache, ...]  # separate arrays, which XLA updates in place

# The cache is read this many positions at a time, as far as it is filled.
KEYS_AT_ONCE = {"cpu": 128, "gpu": 512, "tpu": 512}


def cache_dtype(dtype: str, platform: str) -> str:
    """For each write to bfloat16, a CPU would convert the whole cache to float32 and back."""
    return "float32" if platform == "cpu" else dtype


def empty_cache(arch: Architecture, lanes: int, length: int, dtype: str) -> Cache:
    shape = (lanes, arch.kv_heads // pieces("kv_heads"), length, arch.head_size)
    return tuple((jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(arch.layers))


def copy_lane(cache: Cache, source: jax.Array, target: jax.Array) -> Cache:
    def one(part: jax.Array) -> jax.Array:
        # Fused with the write, the read would keep XLA from updating the array in place.
        row = jax.lax.optimization_barrier(jax.lax.dynamic_index_in_dim(part, source))
        return jax.lax.dynamic_update_index_in_dim(part, row, target, 0)

    return jax.tree.map(one, cache)


def cached(
    positions: jax.Array, live: jax.Array, lanes: jax.Array | None = None, platform: str = "cpu"
) -> Attend:
    """Writes the live tokens, [B, T], to the cache at their positions, and attends to the cache.

    Row b belongs to lane `lanes[b]`; without `lanes` there is one row for every lane. Rows may
    share a lane. Whatever lies past a token's position is stale and hidden, so a context is cut by
    writing over it.
    """
    filled = jnp.where(live, positions, 0).max() + 1

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        count, kv_heads, length, size = cache[0].shape
        rows = jnp.arange(count) if lanes is None else lanes
        slots = jnp.where(live, positions, length)
        where = (rows[:, None, None], jnp.arange(kv_heads), slots[..., None])
        cache = tuple(
            old.at[where].set(new.astype(old.dtype), mode="drop")
            for old, new in zip(cache, (k, v), strict=True)
        )
        block = min(KEYS_AT_ONCE[platform], length)
        grouped = q.reshape(*q.shape[:2], kv_heads, -1, size).transpose(0, 2, 3, 1, 4)
        grouped = grouped.astype(cache[0].dtype)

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
        return sums.mean.astype(q.dtype).transpose(0, 3, 1, 2, 4).reshape(q.shape), cache

    return attend
