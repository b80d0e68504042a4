"""Fills the cache with the lanes' prompts."""

import jax
import jax.numpy as jnp

from lamer_jax.model.attention import Kernels
from lamer_jax.model.cache import Cache, Reuse, copy_length, copy_positions
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.kinds import alignment
from lamer_jax.model.layout import InLanes
from lamer_jax.rollout.generate import Context
from lamer_jax.rollout.sizes import RolloutSizes
from lamer_jax.text.ids import common_prefix

_Carry = tuple[jax.Array, jax.Array, Cache]  # `filled` and `reused` of each lane, and the cache


def prefill(
    model: Decoder,
    sizes: RolloutSizes,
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
    chunk = min(sizes.prefill_tokens, length)
    chunk += -chunk % alignment(model.arch)
    rows = min(sizes.prefill_lanes, lanes * -(-length // chunk))
    goal = jnp.where(active, context.prompt_length - 1, 0)
    reuse = Reuse.of(cache)
    offered = reuse.offered(jnp.maximum(goal, context.filled), goal)[donor]
    common = jnp.minimum(common_prefix(context.tokens, context.tokens[donor]), offered)
    common = jnp.where(donor == jnp.arange(lanes), 0, reuse.taken(common, goal))

    def can_copy(carry: _Carry) -> jax.Array:
        """Returns which lanes lack a common prefix that their donor already holds, bool[lanes]."""
        filled, _, _ = carry
        return (filled < common) & (filled[donor] >= common)

    @jax.named_scope("copy_lane")
    def copy(carry: _Carry) -> _Carry:
        """Copies one piece of the cache to the first lane that `can_copy`."""
        filled, reused, cache = carry
        lane = can_copy(carry).argmax()
        cache = copy_positions(cache, donor[lane], lane, filled[lane], kernels)
        end = jnp.minimum(filled[lane] + copy_length(kernels), common[lane])
        return filled.at[lane].set(end), reused.at[lane].set(end), cache

    def copy_all(carry: _Carry) -> _Carry:
        return jax.lax.while_loop(lambda carry: can_copy(carry).any(), copy, carry)

    @jax.named_scope("prefill")
    def one_pass(carry: _Carry) -> _Carry:
        """Runs the model on one batch of rows. Lanes that wait for a donor get none."""
        filled, reused, cache = carry
        lacking = jnp.where(filled < common, 0, jnp.maximum(goal - filled, 0))
        rows_needed = -(-lacking // chunk)
        ends = jnp.cumsum(rows_needed)
        row = jnp.arange(rows)
        lane = jnp.minimum((ends <= row[:, None]).sum(-1), lanes - 1)
        offset = (row - (ends - rows_needed)[lane])[:, None] * chunk + jnp.arange(chunk)
        live = offset < lacking[lane, None]
        positions = jnp.minimum(filled[lane, None] + offset, length - 1)
        tokens = context.tokens[lane[:, None], positions]
        _, cache = model(tokens, positions, InLanes(kernels, live, lane), cache)
        return copy_all((filled.at[lane].add(live.sum(-1)), reused, cache))

    def unfinished(carry: _Carry) -> jax.Array:
        filled, _, _ = carry
        return (filled < goal).any()

    copied = copy_all((context.filled, context.reused, cache))
    filled, reused, cache = jax.lax.while_loop(unfinished, one_pass, copied)
    return context._replace(filled=filled, reused=reused), cache
