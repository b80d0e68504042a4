"""What the tokens of a packed microbatch see.

It records a stack: a token at position p first pops all that stands at p or above, and sees what is
then on the stack. So a block of queries needs only itself and the stack at its start.
"""

import jax
import jax.numpy as jnp


def stack_view(position: jax.Array, depth: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """From int[blocks, block]. A block's keys are its own tokens, and then the stack.

    Returns the keys' indices into the microbatch, int[blocks, block + depth], which of them each
    query sees, bool[blocks, block, block + depth], and how many of them matter, int[blocks]. Every
    query sees itself.
    """
    blocks, block = position.shape
    index = jnp.arange(blocks * block).reshape(blocks, block)

    # At a block's start, level p of the stack holds the latest token with position p.
    latest = jnp.zeros((blocks, depth), jnp.int32)
    latest = latest.at[jnp.arange(blocks)[:, None] + 1, position].max(index, mode="drop")
    keys = jnp.concatenate([index, jax.lax.cummax(latest)], axis=1)

    # A key has been popped once a later token has come down to its position.
    sees_stack = jnp.arange(depth) < jax.lax.cummin(position, axis=1)[..., None]
    later = jnp.tri(block, k=-1, dtype=bool)
    lowest_since = jax.lax.cummin(jnp.where(later, position[..., None], depth), axis=1)
    sees_block = jnp.tri(block, dtype=bool) & (position[:, None] < lowest_since)
    return keys, jnp.concatenate([sees_block, sees_stack], axis=-1), block + position[:, 0]
