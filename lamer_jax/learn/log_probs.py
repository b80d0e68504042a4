"""A forward pass that gives the replies' log-probabilities, with the update's own rounding."""

import functools

import jax
import jax.numpy as jnp

from lamer_jax.learn.microbatch import Setup, hidden_states, reply_log_probs
from lamer_jax.learn.packing import pack, read_microbatch
from lamer_jax.model import sharding
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.kinds import alignment
from lamer_jax.rollout.trials import Trials


def forward_log_probs(model: Decoder, steps: Trials, setup: Setup) -> jax.Array:
    """Returns `steps.log_probs` as the update computes them, float[steps, max_reply]."""
    hardware = setup.hardware
    on_each_device = hardware.on_each(
        functools.partial(_device_log_probs, setup),
        in_specs=(hardware.specs(model), jax.P()),
        out_specs=jax.P(),
    )
    return on_each_device(model, steps)


def _device_log_probs(setup: Setup, model: Decoder, steps: Trials) -> jax.Array:
    """Does that pass on one device's shards. The replicas take the microbatches in turn."""
    length, replicas = setup.microbatching.tokens, setup.hardware.replicas
    packing = pack(steps, length, replicas, alignment(model.arch))
    model = model.stacked(setup.hardware.kernels)

    @jax.named_scope("old_policy")
    def add(turn: jax.Array, table: jax.Array) -> jax.Array:
        packed = read_microbatch(steps, packing, turn * replicas + sharding.replica(), length)
        hidden, heads = hidden_states(setup, model, steps, packed)
        log_prob = reply_log_probs(setup, steps, heads, hidden, packed)
        return table.at[packed.step, packed.reply_index].add(log_prob)

    turns = -(-packing.microbatches // replicas)
    table = jax.lax.fori_loop(0, turns, add, jnp.zeros(steps.log_probs.shape))
    return sharding.total_of_replicas(table)
