"""Attention over a packed microbatch, by whichever kernel was chosen."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from lamer_jax.model import blockwise_attention
from lamer_jax.model.attention import ALIGNMENT, Attend, Kernels, masked
from lamer_jax.model.stack import stack_view

# Queries that share one copy of the stack. Fewer waste less on hidden scores, but copy more.
_BLOCK = 1024


def tree_attention(positions: jax.Array, depth: int, kernels: Kernels) -> Attend:
    """Returns the attention function of one microbatch with int[T] `positions`.

    No context in the microbatch may be longer than `depth`.
    """
    chex.assert_rank(positions, 1)
    if kernels.update == "blockwise":
        return blockwise_attention.tree_attention(positions, depth, kernels.platform)
    if kernels.update == "pallas":
        from lamer_jax.model import pallas_attention  # Pallas is slow to import.

        return pallas_attention.tree_attention(positions, interpret=kernels.platform != "tpu")
    return _in_one_call(positions, depth, kernels)


def call_shape(length: int, depth: int) -> tuple[int, int, int]:
    """Returns a microbatch's number of blocks for `masked`, and the queries and keys per block."""
    blocks = -(-length // _BLOCK)
    block = -(-length // (blocks * ALIGNMENT)) * ALIGNMENT
    keys = block
    if blocks > 1:  # A single block starts with an empty stack.
        keys += depth + -depth % ALIGNMENT
    return blocks, block, keys


def _in_one_call(positions: jax.Array, depth: int, kernels: Kernels) -> Attend:
    """Returns attention in which each block of queries is a row of a batch, with its own keys.

    cuDNN skips nothing for a mask. This way a query costs one block and one context, and not the
    whole microbatch.
    """
    length = len(positions)
    blocks, block, key_count = call_shape(length, depth)
    padding = blocks * block - length
    position = jnp.pad(positions, (0, padding)).reshape(blocks, block)
    keys, visible, used = stack_view(position, depth + -depth % ALIGNMENT)
    keys, visible = keys[:, :key_count], visible[..., :key_count]
    # The keys that no query sees are out of bounds, so they read as 0 and get no gradient.
    keys = jnp.where(jnp.arange(key_count) < used[:, None], keys, length)

    def gathered(x: jax.Array, dtype: Any) -> jax.Array:
        """Gathers each block's keys or values in float32, in which their gradients then add up."""
        return x[0].astype(jnp.float32).at[keys].get(mode="fill", fill_value=0).astype(dtype)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        rows = jnp.pad(q[0], ((0, padding), (0, 0), (0, 0))).reshape(blocks, block, *q.shape[2:])
        dtype = jnp.float32 if kernels.float32 else q.dtype
        arrays = rows.astype(dtype), gathered(k, dtype), gathered(v, dtype)
        out = masked(*arrays, kernels.update, visible=visible).astype(q.dtype)
        return out.reshape(1, -1, *q.shape[2:])[:, :length], cache

    return attend
