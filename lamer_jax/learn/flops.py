"""The arithmetic that a minibatch needs."""

import jax
import jax.numpy as jnp

from lamer_jax.learn.packing import share
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.kinds import layer_counts
from lamer_jax.rollout.trials import Trials


def useful_flops(arch: Architecture, steps: Trials) -> jax.Array:
    """Returns the FLOPs of the matrix products in one forward and backward pass over [steps].

    A shared token counts once. Padding, hidden scores, the prefix that a new microbatch repeats
    and all that is computed again do not count. Nor do LoRA's factors, or gradients of frozen
    weights.
    """
    _, shared, end = (x.astype(jnp.float32) for x in share(steps))
    tokens = (end - shared).sum()
    pairs = ((end - shared) * (end + shared + 1) / 2).sum()  # of a query and a key that it sees
    counts = layer_counts(arch)
    products = tokens * float(counts.weights)
    products += steps.reply_length.sum() * float(arch.vocab * arch.width)
    flops_per_product = 4 if arch.lora else 6
    # A token meets a recurrent state in three products, and a key and its value in two.
    mixing = 3.0 * counts.state * tokens + 2.0 * counts.queries * pairs
    return flops_per_product * products + 6 * mixing
