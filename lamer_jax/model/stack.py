"""The keys that a block of queries of a packed microbatch needs: its own, and the stack's.

`visibility.py` explains the stack.
"""

import jax
import jax.numpy as jnp

from lamer_jax.model.visibility import popped_at, sees


def stack_view(position: jax.Array, depth: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the keys of each block of int[blocks, block] positions, and the mask over them.

    A block's keys are its own tokens, and then the stack as it is at the block's start. The results
    are the keys' indices into the microbatch, int[blocks, block + depth], which of them each query
    sees, bool[blocks, block, block + depth], and how many of them matter, int[blocks]. Every query
    sees itself.
    """
    blocks, block = position.shape
    index = jnp.arange(blocks * block).reshape(blocks, block)

    # At a block's start, level p of the stack holds the latest token with position p.
    latest = jnp.zeros((blocks, depth), jnp.int32)
    latest = latest.at[jnp.arange(blocks)[:, None] + 1, position].max(index, mode="drop")
    keys = jnp.concatenate([index, jax.lax.cummax(latest)], axis=1)

    def mask(position: jax.Array) -> jax.Array:
        """Returns which keys each query of one block sees, bool[block, block + depth].

        Indices count from the block's start, so the stack is at -1. The first token pops stale
        levels.
        """
        query = jnp.arange(block)
        key = jnp.concatenate([query, jnp.full(depth, -1)])
        key_position = jnp.concatenate([position, jnp.arange(depth)])
        popped = jax.vmap(popped_at, (0, 0, None, None))(key, key_position, query, position)
        return sees(query[:, None], key, popped)

    return keys, jax.vmap(mask)(position), block + position[:, 0]
