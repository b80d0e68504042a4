"""The KV cache of a rollout's lanes, and attention to it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import ALIGNMENT, HIDDEN, Attend, Kernels, Softmax, masked
from lamer_jax.model.layout import SharedPrefix
from lamer_jax.model.matmul import einsum
from lamer_jax.model.sharding import pieces
from lamer_jax.model.visibility import sees

# The blockwise and the paged kernel read this many positions at a time, as far as they are filled.
KEYS_AT_ONCE = {"cpu": 64, "gpu": 512, "tpu": 512}
_MASKED = ("cudnn", "plain")


class KVCache(NamedTuple):
    """The `LayerCache` of full attention.

    The keys and values are in the layout that the kernel reads, so that no step has to rearrange
    them. Each is [lanes, length, kv_heads, head_size] for `masked`, and else [lanes, kv_heads,
    length, head_size].
    """

    keys: jax.Array
    values: jax.Array
    layer: jax.Array | None = None

    @property
    def arrays(self) -> tuple[jax.Array, jax.Array]:
        """The keys and the values."""
        return self.keys, self.values

    @property
    def interval(self) -> int:
        return 1

    def at_layer(self, layer: jax.Array | None) -> "KVCache":
        return self._replace(layer=layer)

    def copied(
        self, source: jax.Array, target: jax.Array, start: jax.Array, count: int, kernels: Kernels
    ) -> "KVCache":
        axis = _position_axis(kernels)
        layers = self.keys.shape[:-4]
        shape = [1, *self.keys.shape[-3:]]
        shape[axis] = min(count, shape[axis])

        def corner(lane: jax.Array) -> list[jax.Array]:
            indices = [lane, *[jnp.int32(0)] * 3]
            indices[axis] = start  # Near the lane's end, JAX moves the slice back until it fits.
            return [jnp.int32(0)] * len(layers) + indices

        def copy(array: jax.Array) -> jax.Array:
            piece = jax.lax.dynamic_slice(array, corner(source), (*layers, *shape))
            # Fused with the write, the read would keep XLA from updating the array in place.
            piece = jax.lax.optimization_barrier(piece)
            return jax.lax.dynamic_update_slice(array, piece, corner(target))

        return self._replace(keys=copy(self.keys), values=copy(self.values))


def empty_kv_cache(
    arch: Architecture, lanes: int, length: int, dtype: str, kernels: Kernels
) -> KVCache:
    """Returns a layer's cache of zeros, with at least `length` positions in each lane."""
    # For each write to bfloat16, a CPU would convert the whole cache to float32 and back.
    if kernels.platform == "cpu" or kernels.float32:
        dtype = "float32"
    heads = arch.kv_heads // pieces("kv_heads")
    if kernels.cache == "pallas":
        length += -length % KEYS_AT_ONCE[kernels.platform]
    if kernels.cache in _MASKED:
        shape = (lanes, length + -length % ALIGNMENT, heads, arch.head_size)
    else:
        shape = (lanes, heads, length, arch.head_size)
    return KVCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


def _position_axis(kernels: Kernels) -> int:
    return 1 if kernels.cache in _MASKED else 2


def cached(
    positions: jax.Array,
    live: jax.Array,
    lanes: jax.Array | None,
    kernels: Kernels,
    shared: SharedPrefix | None = None,
) -> Attend:
    """Writes the live tokens, [B, T], to the cache at their positions, and attends to the cache.

    `InLanes` describes the arguments. Whatever lies past a token's position is stale and hidden.
    """
    chex.assert_rank(positions, 2)
    chex.assert_equal_shape([positions, live])
    # For a single query, a kernel takes the mask as a length: it `sees` the keys up to itself.
    # An idle row reads one key: over none, a softmax is NaN.
    lengths = jnp.where(live, positions, 0).max(-1).astype(jnp.int32) + 1
    rows = jnp.arange(len(positions)) if lanes is None else lanes
    single = positions.shape[1] == 1

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        write: Callable = functools.partial(_scatter, layer=cache.layer)
        if kernels.platform == "tpu" and not single:
            write = _write_slices
        keys, values = (
            write(old, new.astype(old.dtype), rows, positions, live, _position_axis(kernels))
            for old, new in zip(cache.arrays, (k, v), strict=True)
        )
        cache = cache._replace(keys=keys, values=values)
        queries = q.astype(keys.dtype)
        if kernels.cache in _MASKED:
            if lanes is not None:
                keys, values = keys[lanes], values[lanes]
            if single:
                out = masked(queries, keys, values, kernels.cache, lengths=lengths)
            else:
                visible = sees(positions[..., None], jnp.arange(keys.shape[1]))
                out = masked(queries, keys, values, kernels.cache, visible=visible)
        elif kernels.cache == "pallas" and single and lanes is None:
            out = _paged(queries, cache, lengths, kernels.platform)
        else:
            out = _blockwise(
                queries, cache, positions, lanes, lengths.max(), kernels.platform, shared
            )
        return out.astype(q.dtype), cache

    return attend


def _scatter(
    old: jax.Array,
    new: jax.Array,
    lanes: jax.Array,
    positions: jax.Array,
    live: jax.Array,
    axis: int,
    layer: jax.Array | None,
) -> jax.Array:
    """Writes `new`, [B, T, kv_heads, head_size], to a cache whose positions run along `axis`."""
    slots = jnp.where(live, positions, old.shape[-4:][axis])
    if axis == 1:
        return old.at[lanes[:, None], slots].set(new, mode="drop")
    heads = jnp.arange(new.shape[2])
    index = lanes[:, None, None], heads, slots[..., None]
    return old.at[index if layer is None else (layer, *index)].set(new, mode="drop")


def _write_slices(
    old: jax.Array,
    new: jax.Array,
    lanes: jax.Array,
    positions: jax.Array,
    live: jax.Array,
    axis: int,
) -> jax.Array:
    """Does the same as `_scatter` with one slice for each row. A TPU scatters token by token."""
    tokens = new.shape[1]

    def write_row(cache: jax.Array, row: tuple) -> tuple[jax.Array, None]:
        lane, first, values, is_live = row
        # A slice cannot reach past the cache's end, so there it starts early, and the row shifts.
        start = jnp.minimum(first, cache.shape[axis] - tokens)
        values, is_live = (
            jnp.moveaxis(jnp.roll(x, first - start, axis=0)[None], 1, axis)
            for x in (values, is_live[:, None, None])
        )
        corner = [lane, jnp.int32(0), jnp.int32(0), jnp.int32(0)]
        corner[axis] = start
        before = jax.lax.dynamic_slice(cache, corner, values.shape)
        return jax.lax.dynamic_update_slice(cache, jnp.where(is_live, values, before), corner), None

    return jax.lax.scan(write_row, old, (lanes, positions[:, 0], new, live))[0]


def _blockwise(
    q: jax.Array,
    cache: KVCache,
    positions: jax.Array,
    lanes: jax.Array | None,
    filled: jax.Array,
    platform: str,
    shared: SharedPrefix | None,
) -> jax.Array:
    """Attends to the cache block by block, as far as the longest row is `filled`."""
    kv_heads, length, size = cache.keys.shape[-3:]
    block = KEYS_AT_ONCE[platform]
    if length <= 2 * block:  # A loop would save too little.
        block, shared = length, None
    grouped = q.reshape(*q.shape[:2], kv_heads, -1, size).transpose(0, 2, 3, 1, 4)

    def add_block(number: Any, sums: Softmax) -> Softmax:
        start = jnp.minimum(number * block, length - block)  # The last block overlaps.
        keys, values = _read_block(cache, lanes, start, block)
        index = start + jnp.arange(block)
        visible = (index >= number * block) & sees(positions[..., None], index)
        return sums.add(jnp.where(visible[:, None, None], _scores(grouped, keys), HIDDEN), values)

    first = jnp.int32(0)
    sums = Softmax.start(grouped.shape)
    if shared is not None:
        first = shared.length // block
        sums = _attend_to_shared(grouped, cache, shared.lanes, first, block)
    if block == length:
        sums = add_block(0, sums)
    else:
        sums = jax.lax.fori_loop(first, -(-filled // block), add_block, sums)
    return sums.mean.transpose(0, 3, 1, 2, 4).reshape(q.shape)


def _attend_to_shared(
    q: jax.Array, cache: KVCache, lanes: jax.Array, blocks: jax.Array, block: int
) -> Softmax:
    """Attends to the first `blocks` of `lanes`, each with the queries of its whole group.

    `q` is [lanes, kv_heads, group, 1, D], with one token for each lane.
    """
    queries = q.reshape(len(lanes), -1, *q.shape[1:3], q.shape[-1]).transpose(0, 2, 3, 1, 4)

    def add_block(number: jax.Array, sums: Softmax) -> Softmax:
        keys, values = _read_block(cache, lanes, number * block, block)
        return sums.add(_scores(queries, keys), values)

    sums = jax.lax.fori_loop(0, blocks, add_block, Softmax.start(queries.shape))
    return Softmax(*(x.transpose(0, 3, 1, 2, 4).reshape(*q.shape[:-1], -1) for x in sums))


def _read_block(cache: KVCache, lanes: jax.Array | None, start: Any, block: int) -> list[jax.Array]:
    """Returns `block` positions of the keys and of the values of `lanes`, or else of every lane."""
    all_lanes, kv_heads, _, size = cache.keys.shape[-4:]
    layer = () if cache.layer is None else (cache.layer,)

    def read(array: jax.Array, first_lane: Any, count: int) -> jax.Array:
        shape = (count, kv_heads, block, size)
        corner = (*layer, first_lane, 0, start, 0)
        return jax.lax.dynamic_slice(array, corner, (1,) * len(layer) + shape).reshape(shape)

    if lanes is None:
        return [read(array, 0, all_lanes) for array in cache.arrays]
    return [jax.vmap(read, (None, 0, None))(array, lanes, 1)[:, 0] for array in cache.arrays]


def _scores(q: jax.Array, keys: jax.Array) -> jax.Array:
    """Returns the scaled scores, float32[B, kv_heads, group, T, S]."""
    return einsum("bkgtd,bksd->bkgts", q, keys, out=jnp.float32) * q.shape[-1] ** -0.5


def _paged(q: jax.Array, cache: KVCache, lengths: jax.Array, platform: str) -> jax.Array:
    """Attends with JAX's paged TPU kernel, which reads each lane only to its own length.

    Other platforms interpret the kernel. Each key-value head of each lane counts as a sequence, so
    the cache serves as the pages without being rearranged.
    """
    from jax.experimental.pallas import tpu  # Pallas is slow to import.
    from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

    lanes, kv_heads, _, size = cache.keys.shape
    keys, values = (part.reshape(1, -1, KEYS_AT_ONCE[platform], size) for part in cache.arrays)
    pages = jnp.arange(keys.shape[1]).reshape(lanes * kv_heads, -1)
    scaled = q.reshape(len(pages), -1, size).astype(jnp.float32) * size**-0.5
    with contextlib.nullcontext() if platform == "tpu" else tpu.force_tpu_interpret_mode():
        out = paged_attention(
            scaled, keys, values, lengths.repeat(kv_heads), pages, pages_per_compute_block=1
        )
    return out.reshape(q.shape)
