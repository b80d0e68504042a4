"""The one definition of which token attends to which. Every kernel takes its mask from here.

A packed microbatch is the history of a stack: a token at position p first pops all that stands at p
or above, and then sees what is left, and itself. In one plain sequence, as in a lane of the KV
cache, nothing is ever popped, and the rule is the causal mask.
"""

from typing import Any

import jax
import jax.numpy as jnp

NEVER = 2**31 - 1  # when a key that stays on the stack is popped


def sees(query: Any, key: Any, popped: Any = None) -> jax.Array:
    """Returns whether the token at index `query` attends to the one at index `key`.

    `popped` is the key's `popped_at`, or None in a plain sequence. The arguments broadcast.
    """
    causal = key <= query
    return causal if popped is None else causal & (query < popped)


def popped_at(key: Any, key_position: Any, index: jax.Array, position: jax.Array) -> jax.Array:
    """Returns the index of the first token after `key` that comes down to its position, or NEVER.

    The tokens that are searched have int[n] `index` and `position`. The key is a scalar.
    """
    return jnp.where((index > key) & (position <= key_position), index, NEVER).min()
