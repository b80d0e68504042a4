"""Who sees whom: plain sequences, and a log of shared tokens."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from lamer_jax.model.layers import einsum

# (q [B, T, heads, D], k and v [B, T, kv_heads, D], layer cache) -> (output like q, layer cache)
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]

HIDDEN = -1e30  # a score; finite, so that a row that sees nothing of a block gives no NaN

# Above this many scores a log's blocks are computed in turn, and again in the backward pass.
SCORES_AT_ONCE = {"cpu": 2**21, "gpu": 2**27, "tpu": 2**25}


def _attention(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    """q is [B, T, heads, D], k and v are [B, kv_heads, S, D], and visible is bool[B, T, S]."""
    grouped = q.reshape(*q.shape[:2], k.shape[1], -1, q.shape[-1])
    scores = einsum("btkgd,bksd->bktgs", grouped, k, out=jnp.float32) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(visible[:, None, :, None], scores, HIDDEN))
    return einsum("bktgs,bksd->btkgd", weights.astype(v.dtype), v).reshape(q.shape)


def causal(q: jax.Array, k: jax.Array, v: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
    """Each row of the batch is one whole sequence."""
    visible = jnp.tri(q.shape[1], dtype=bool)[None]
    return _attention(q, k.swapaxes(1, 2), v.swapaxes(1, 2), visible), cache


def block_size(depth: int) -> int:
    """How many queries of a log share one set of keys, if no context is longer than `depth`."""
    return 16 if depth <= 256 else 128


def shared_log(positions: jax.Array, depth: int, platform: str = "cpu") -> Attend:
    """Attention over one log, [1, T], in which contexts share their common prefixes.

    The log records a stack: a token at position p first pops all that stands at p or above. It
    sees what is then on the stack. So a block of queries needs only itself and the stack at its
    start, at most `depth` keys, and time and memory are linear in T, a multiple of `block_size`.
    """
    block = block_size(depth)
    position = positions.reshape(-1, block)
    blocks = len(position)
    index = jnp.arange(blocks * block).reshape(blocks, block)

    # At a block's start, level p of the stack holds the latest token with position p.
    latest = jnp.zeros((blocks, depth), jnp.int32)
    latest = latest.at[jnp.arange(blocks)[:, None] + 1, position].max(index, mode="drop")
    keys = jnp.concatenate([jax.lax.cummax(latest), index], axis=1)

    # A key has been popped once a later token has come down to its position.
    sees_stack = jnp.arange(depth) < jax.lax.cummin(position, axis=1)[..., None]
    later = jnp.tri(block, k=-1, dtype=bool)
    lowest_since = jax.lax.cummin(jnp.where(later, position[..., None], depth), axis=1)
    sees_block = jnp.tri(block, dtype=bool) & (position[:, None] < lowest_since)
    visible = jnp.concatenate([sees_stack, sees_block], axis=-1)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        def one(part: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
            queries, chosen, mask = part
            seen_k, seen_v = (x[:, chosen].swapaxes(1, 2) for x in (k, v))
            return _attention(queries[None], seen_k, seen_v, mask[None])[0]

        at_once = max(1, SCORES_AT_ONCE[platform] // (q.shape[2] * block * (depth + block)))
        run = (
            jax.vmap(one)
            if at_once >= blocks
            else functools.partial(jax.lax.map, jax.checkpoint(one), batch_size=at_once)
        )
        return run((q.reshape(blocks, block, *q.shape[2:]), keys, visible)).reshape(q.shape), cache

    return attend
