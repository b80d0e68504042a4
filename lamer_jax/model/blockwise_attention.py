"""Flash attention over a packed microbatch, in plain XLA.

A block of queries reads the stack a tile at a time, as high as it is, and again in the backward
pass. That takes little memory and suits a CPU. A GPU would wait for the host at each tile.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from lamer_jax.model.attention import ATTENDED, HIDDEN, Attend, Softmax
from lamer_jax.model.matmul import einsum
from lamer_jax.model.stack import stack_view

# Blocks are computed side by side, up to this many scores.
SCORES_AT_ONCE = {"cpu": 2**18, "gpu": 2**27, "tpu": 2**25}
_TILE = {"cpu": 2, "gpu": 4, "tpu": 4}  # in blocks


class _View(NamedTuple):
    """What blocks of queries see. Each array has the leading axes [rounds, blocks at once]."""

    keys: jax.Array  # int[..., tiles, tile]: indices into the microbatch
    visible: jax.Array  # bool[..., tiles, block, tile]
    tiles: jax.Array  # how many of them hold a visible key


def block_size(depth: int) -> int:
    """Returns how many queries share one set of keys, if no context is longer than `depth`."""
    return 16 if depth <= 256 else 128


def tree_attention(positions: jax.Array, depth: int, platform: str = "cpu") -> Attend:
    """Returns the attention function of one microbatch with int[T] `positions`.

    It takes a batch of [1, T] tokens, where T is a multiple of `block_size`. No context is longer
    than `depth`. Time is linear in T.
    """
    block = block_size(depth)
    tile = _TILE[platform] * block
    blocks = len(positions) // block
    view = _view(positions.reshape(blocks, block), depth, tile)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        most = max(1, SCORES_AT_ONCE[platform] // (q.shape[2] * block * tile))
        at_once = max(n for n in range(1, min(most, blocks) + 1) if blocks % n == 0)
        rounds = jax.tree.map(lambda x: x.reshape(-1, at_once, *x.shape[1:]), view)
        grouped = q.reshape(-1, at_once, block, k.shape[2], q.shape[2] // k.shape[2], q.shape[3])
        arrays = grouped.transpose(0, 1, 3, 4, 2, 5), k[0], v[0]
        # Without the barrier XLA computes RoPE again for each key that it gathers.
        out = _flash(*jax.lax.optimization_barrier(arrays), rounds)
        return out.transpose(0, 1, 4, 2, 3, 5).reshape(q.shape), cache

    return attend


def _view(position: jax.Array, depth: int, tile: int) -> _View:
    """Returns the keys and the mask of int[blocks, block] positions, cut into tiles."""
    blocks, block = position.shape
    keys, visible, used = stack_view(position, depth + -(block + depth) % tile)
    return _View(
        keys.reshape(blocks, -1, tile),
        visible.reshape(blocks, block, -1, tile).swapaxes(1, 2),
        -(-used // tile),
    )


@jax.custom_vjp
def _flash(q: jax.Array, k: jax.Array, v: jax.Array, view: _View) -> jax.Array:
    """Computes attention one tile at a time.

    q and the result are [rounds, blocks, kv_heads, group, block, D]. k and v are [T, kv_heads, D].
    """
    return _forward(q, k, v, view)[0]


def _read_tile(q: jax.Array, k: jax.Array, v: jax.Array, view: _View, tile: jax.Array) -> tuple:
    """Returns a tile's scores, [blocks, kv_heads, group, block, tile], its keys and its values."""
    keys, values = (x.at[view.keys[:, tile]].get(mode="clip").swapaxes(1, 2) for x in (k, v))
    scores = einsum("bkgtd,bksd->bkgts", q, keys, out=jnp.float32) * q.shape[-1] ** -0.5
    return jnp.where(view.visible[:, tile, None, None], scores, HIDDEN), keys, values


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, view: _View) -> tuple[jax.Array, tuple]:
    """Returns the output of `_flash`, and what its backward pass needs."""

    def one_round(part: tuple[jax.Array, _View]) -> tuple[jax.Array, jax.Array]:
        q, view = part

        def add_tile(tile: jax.Array, sums: Softmax) -> Softmax:
            scores, _, values = _read_tile(q, k, v, view, tile)
            return sums.add(scores, values)

        sums = jax.lax.fori_loop(0, view.tiles.max(), add_tile, Softmax.start(q.shape))
        return sums.mean.astype(q.dtype), sums.largest + jnp.log(sums.total)

    results = jax.lax.map(one_round, (q, view))
    out, log_sum = (checkpoint_name(x, ATTENDED) for x in results)
    return out, (q, k, v, view, out, log_sum)


def _backward(saved: tuple, d_out: jax.Array) -> tuple:
    """Returns the gradients of q, k and v. Each tile's scores are computed again."""
    q, k, v, view, out, log_sum = saved
    mean = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)
    product: Callable[..., jax.Array] = functools.partial(einsum, out=jnp.float32)

    def one_round(d_kv: tuple, part: tuple) -> tuple[tuple, jax.Array]:
        q, d_out, log_sum, mean, view = part
        # On a CPU this spares each tile the transposing of its scores.
        transposed = [jnp.moveaxis(x, -1, 2) for x in (q, d_out)]

        def add_tile(tile: jax.Array, sums: tuple) -> tuple:
            d_kv, d_q = sums
            scores, keys, values = _read_tile(q, k, v, view, tile)
            weights = jnp.exp(scores - log_sum)
            d_weights = product("bkgtd,bksd->bkgts", d_out, values)
            d_scores = (weights * (d_weights - mean) * q.shape[-1] ** -0.5).astype(q.dtype)
            tile_d_kv = (
                jax.lax.optimization_barrier(product("bkdgt,bkgts->bkds", x, y))
                for x, y in zip(transposed, (d_scores, weights), strict=True)
            )
            d_kv = tuple(
                old.at[view.keys[:, tile]].add(jnp.moveaxis(new, -1, 1), mode="clip")
                for old, new in zip(d_kv, tile_d_kv, strict=True)
            )
            return d_kv, d_q + product("bkgts,bksd->bkgtd", d_scores, keys)

        d_kv, d_q = jax.lax.fori_loop(0, view.tiles.max(), add_tile, (d_kv, jnp.zeros(q.shape)))
        return d_kv, d_q.astype(q.dtype)

    zeros = jnp.zeros(k.shape), jnp.zeros(v.shape)
    (d_k, d_v), d_q = jax.lax.scan(one_round, zeros, (q, d_out, log_sum, mean, view))
    return d_q, d_k.astype(k.dtype), d_v.astype(v.dtype), None


_flash.defvjp(_forward, _backward)
