"""The arithmetic that a minibatch needs."""

import jax
import jax.numpy as jnp

from lamer_jax.learn.packing import share
from lamer_jax.model.architecture import Architecture
from lamer_jax.rollout.trials import Trials


def useful_flops(arch: Architecture, steps: Trials) -> jax.Array:
    """Of the matrix products in one forward and backward pass over [steps].

    A shared token counts once. Padding, hidden scores, the prefix that a new microbatch repeats
    and all that is computed again do not count. Nor do LoRA's factors, or gradients of frozen
    weights.
    """
    _, shared, end = (x.astype(jnp.float32) for x in share(steps))
    tokens, pairs = (end - shared).sum(), ((end - shared) * (end + shared + 1) / 2).sum()
    queries, keys = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
    weights = float(arch.layers * arch.width * (2 * queries + 2 * keys + 3 * arch.mlp))
    products = tokens * weights + steps.reply_length.sum() * float(arch.vocab * arch.width)
    return (4 if arch.lora else 6) * products + 12.0 * arch.layers * queries * pairs
