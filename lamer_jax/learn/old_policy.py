"""The old log-probabilities, which are the denominator of the loss's ratio.

The sampler and the update round differently, so the sampler's log-probabilities would give a ratio
other than 1 even for the same weights. Until a weight has moved, the old log-probabilities are
therefore the new ones, which costs nothing. After that they are the sampler's, unless the loss
would mistake the rounding for a change of the policy. Then a forward pass computes them again.
"""

import functools

import jax
import jax.numpy as jnp

from lamer_jax.config import LossConfig, SamplingConfig
from lamer_jax.learn.microbatch import Setup, hidden_states, reply_log_probs
from lamer_jax.learn.packing import pack, read_microbatch
from lamer_jax.model import sharding
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.trials import Trials

# The narrowest clipping range that rounding in each dtype seldom leaves.
_SAFE_RANGE = {"float32": 1e-4, "bfloat16": 0.1}


def feels_rounding(loss: LossConfig, sampling: SamplingConfig, dtype: str) -> bool:
    """Returns whether the loss would take the sampler's rounding for a change of the policy.

    That happens if the clipping range is narrow, as GSPO's is in bfloat16. It also happens with
    top-k and top-p, where rounding can move a token into or out of the set that is kept.
    """
    if sampling.top_k is not None or sampling.top_p < 1:
        return True
    return min(loss.clip_low, loss.clip_high) < _SAFE_RANGE[dtype]


def log_probs(model: Decoder, steps: Trials, setup: Setup) -> jax.Array:
    """Returns float[steps, max_reply]: `steps.log_probs` as the update computes them."""
    hardware = setup.hardware
    on_each_device = hardware.on_each(
        functools.partial(_device_log_probs, setup),
        in_specs=(hardware.specs(model), jax.P()),
        out_specs=jax.P(),
    )
    return on_each_device(model, steps)


def _device_log_probs(setup: Setup, model: Decoder, steps: Trials) -> jax.Array:
    length, replicas = setup.microbatching.tokens, setup.hardware.replicas
    packing = pack(steps, length, replicas)

    @jax.named_scope("old_policy")
    def add(turn: jax.Array, table: jax.Array) -> jax.Array:
        packed = read_microbatch(steps, packing, turn * replicas + sharding.replica(), length)
        hidden, heads = hidden_states(setup, model, steps, packed)
        found = reply_log_probs(setup, steps, heads, hidden, packed)
        return table.at[packed.step, packed.reply_index].add(found)

    turns = -(-packing.microbatches // replicas)
    table = jax.lax.fori_loop(0, turns, add, jnp.zeros(steps.log_probs.shape))
    return sharding.total_of_replicas(table)
