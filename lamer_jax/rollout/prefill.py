"""Fills the cache with the lanes' prompts."""

import jax
import jax.numpy as jnp

from lamer_jax.config import RolloutConfig
from lamer_jax.model.attention import Kernels
from lamer_jax.model.cache import Cache, cached, copy_lane
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.generate import Context
from lamer_jax.text.ids import common_prefix

_Carry = tuple[jax.Array, jax.Array, Cache]  # `filled` and `reused` of each lane, and the cache


def prefill_shape(config: RolloutConfig, lanes: int, length: int) -> tuple[int, int]:
    """The rows of a pass, and the tokens in each, for contexts of up to `length`."""
    chunk = min(config.prefill_tokens, length)
    return min(config.prefill_lanes, lanes * -(-length // chunk)), chunk


def prefill(
    model: Decoder,
    config: RolloutConfig,
    kernels: Kernels,
    context: Context,
    cache: Cache,
    active: jax.Array,
    donor: jax.Array,
) -> tuple[Context, Cache]:
    """Fills the cache up to each active prompt's last token.

    A lane copies what it has in common with lane `donor[lane]`, once that is there. A donor is its
    own donor. The rest goes through the model in rows of `prefill_tokens`, of which one lane may
    have several in a pass, so that a pass is full however few lanes lack tokens.
    """
    lanes, length = context.tokens.shape
    rows, chunk = prefill_shape(config, lanes, length)
    goal = jnp.where(active, context.prompt_length - 1, 0)
    common = jnp.minimum(common_prefix(context.tokens, context.tokens[donor]), goal)
    common = jnp.minimum(common, jnp.maximum(goal, context.filled)[donor])
    common = jnp.where(donor == jnp.arange(lanes), 0, common)

    def can_copy(carry: _Carry) -> jax.Array:
        return (carry[0] < common) & (carry[0][donor] >= common)

    @jax.named_scope("copy_lane")
    def copy(carry: _Carry) -> _Carry:
        (filled, reused, cache), lane = carry, can_copy(carry).argmax()
        filled, reused = (x.at[lane].set(common[lane]) for x in (filled, reused))
        return filled, reused, copy_lane(cache, donor[lane], lane)

    def copy_all(carry: _Carry) -> _Carry:
        return jax.lax.while_loop(lambda carry: can_copy(carry).any(), copy, carry)

    @jax.named_scope("prefill")
    def one_pass(carry: _Carry) -> _Carry:
        filled, reused, cache = carry
        lacking = jnp.where(filled < common, 0, jnp.maximum(goal - filled, 0))
        wanted = -(-lacking // chunk)
        ends, row = jnp.cumsum(wanted), jnp.arange(rows)
        lane = jnp.minimum((ends <= row[:, None]).sum(-1), lanes - 1)
        offset = (row - (ends - wanted)[lane])[:, None] * chunk + jnp.arange(chunk)
        live = offset < lacking[lane, None]
        positions = jnp.minimum(filled[lane, None] + offset, length - 1)
        tokens = context.tokens[lane[:, None], positions]
        _, cache = model(tokens, positions, cached(positions, live, lane, kernels), cache)
        return copy_all((filled.at[lane].add(live.sum(-1)), reused, cache))

    filled, reused, cache = jax.lax.while_loop(
        lambda carry: (carry[0] < goal).any(),
        one_pass,
        copy_all((context.filled, context.reused, cache)),
    )
    return context._replace(filled=filled, reused=reused), cache
