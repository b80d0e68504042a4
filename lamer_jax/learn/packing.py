"""Packs a minibatch's steps into microbatches of fixed length, where a prefix stands once."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from envs_jax.splits import mix
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.ids import common_prefix

_LEVELS = 64  # the most pieces into which `_depth_first` cuts a context
_SHORTEST_PIECE = 4  # tokens
_FILL_LEVELS = 32  # that are tried, to spread a minibatch evenly over the replicas


class Packing(NamedTuple):
    """Where each step goes. Arrays are [steps], the live steps first."""

    step: jax.Array  # its index in the minibatch
    offset: jax.Array  # of its first token, were the microbatches laid end to end
    shared: jax.Array  # how much of its context precedes it in its microbatch
    end: jax.Array  # of its tokens; the context's last one predicts nothing, and is left out
    microbatches: jax.Array  # int[]: how many are filled


class Microbatch(NamedTuple):
    """Arrays are [length], and all 0 past the last token."""

    tokens: jax.Array
    positions: jax.Array
    step: jax.Array  # the step that added this token
    reply_index: jax.Array  # which token of that step's reply it predicts
    trained: jax.Array  # bool: it does predict one


def share(steps: Trials, alignment: int = 1) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Orders [steps], and returns `step`, `shared` and `end` as for one endless microbatch.

    Both numbers are multiples of `alignment`. So a step may repeat a few tokens of its prefix, and
    run on past its end.
    """
    chex.assert_shape(steps.tokens, (len(steps.reply_length), None))
    order = _depth_first(steps)
    live = steps.live[order]
    tokens = steps.tokens[order]
    prompt = steps.prompt_length[order]
    end = jnp.where(live, prompt + steps.reply_length[order] - 1, 0)
    # A step owns each token that predicts its reply, so the prompt's last token is never shared.
    shared = jnp.minimum(jnp.roll(end, 1).at[0].set(0), jnp.maximum(prompt - 1, 0))
    shared = jnp.minimum(shared, common_prefix(tokens, jnp.roll(tokens, 1, axis=0)))
    return order, shared - shared % alignment, end + -end % alignment


@jax.named_scope("pack")
def pack(steps: Trials, length: int, replicas: int = 1, alignment: int = 1) -> Packing:
    """Packs [steps] into microbatches of `length` tokens, which must hold the longest step.

    `length` is a multiple of the model's `alignment`, and each step then fills whole chunks.

    Each step adds to the microbatch what the step before it lacks. A step that does not fit starts
    a new microbatch, with its whole context.

    The replicas take the microbatches in turn. If the last turn would leave some of them idle, the
    microbatches are filled less, so that there is one for each replica as far as there are steps.
    """
    order, shared, end = share(steps, alignment)
    fill: jax.Array | int = length
    wanted: jax.Array | int = 0
    if replicas > 1:
        fills = length * jnp.arange(1, _FILL_LEVELS + 1) // _FILL_LEVELS
        counts = _counts(shared, end, fills)
        wanted = -(-counts[-1] // replicas) * replicas
        fill = fills[jnp.argmax(counts <= wanted)]
    number, start, shared, count = _place(shared, end, fill, wanted)
    offset = jnp.where(end > 0, number * length + start, jnp.iinfo(jnp.int32).max)
    return Packing(order, offset, shared, end, count)


def count_microbatches(steps: Trials, lengths: jax.Array, alignment: int = 1) -> jax.Array:
    """Returns how many microbatches [steps] fill, for each of the int[n] `lengths`."""
    _, shared, end = share(steps, alignment)
    return _counts(shared, end, lengths)


def _counts(shared: jax.Array, end: jax.Array, fills: jax.Array) -> jax.Array:
    """Returns the number of microbatches for each of the int[n] `fills`."""
    return jax.vmap(lambda fill: _place(shared, end, fill, 0)[-1])(fills)


def _place(
    shared: jax.Array, end: jax.Array, fill: jax.Array | int, wanted: jax.Array | int
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Fills microbatches up to `fill` tokens, and makes at least `wanted` if there are the steps.

    Returns each step's microbatch, its start there and how much it shares, and their number.
    """
    steps_left = jnp.cumsum((end > 0)[::-1])[::-1]

    def place(carry: tuple, step: tuple) -> tuple[tuple, tuple]:
        number, used = carry
        end, shared, left = step
        too_long = used + end - shared > fill
        needed_elsewhere = left < wanted - number
        starts_anew = (too_long | needed_elsewhere) & (used > 0) & (end > 0)
        number += starts_anew
        used = jnp.where(starts_anew, 0, used)
        shared = jnp.where(starts_anew, 0, shared)
        return (number, used + end - shared), (number, used, shared)

    empty = jnp.int32(0), jnp.int32(0)
    (number, used), placed = jax.lax.scan(place, empty, (end, shared, steps_left))
    return *placed, number + (used > 0)


def read_microbatch(steps: Trials, packing: Packing, number: jax.Array, length: int) -> Microbatch:
    """Returns microbatch `number` of a packing of [steps], with arrays of [length]."""
    index = number * length + jnp.arange(length)
    owner = jnp.searchsorted(packing.offset, index, side="right") - 1
    positions = packing.shared[owner] + index - packing.offset[owner]
    filled = positions < packing.end[owner]
    step = packing.step[owner] * filled
    positions = positions * filled
    reply_index = positions - (steps.prompt_length[step] - 1)
    trained = filled & (reply_index >= 0) & (reply_index < steps.reply_length[step])
    return Microbatch(
        steps.tokens[step, positions] * filled, positions, step, reply_index * trained, trained
    )


def _depth_first(steps: Trials) -> jax.Array:
    """Returns an order of the steps in which contexts with a common prefix are neighbours.

    Unused steps come last. This is a radix sort on hashes of the contexts' pieces. A collision only
    makes for less sharing.
    """
    count, depth = steps.tokens.shape
    piece = max(-(-depth // _LEVELS), _SHORTEST_PIECE)
    pieces = jnp.pad(steps.tokens, ((0, 0), (0, -depth % piece))).reshape(count, -1, piece)
    salts = mix(jnp.arange(1, piece + 1, dtype=jnp.uint32))
    hashes = mix(pieces.astype(jnp.uint32) + salts).sum(-1).T
    keys = hashes.at[0].set(jnp.where(steps.live, hashes[0] >> 1, jnp.uint32(2**31)))
    levels = jnp.maximum(-(-(steps.prompt_length + steps.reply_length).max() // piece), 1)

    def sort(i: jax.Array, order: jax.Array) -> jax.Array:
        return jax.lax.sort_key_val(keys[levels - 1 - i][order], order, is_stable=True)[1]

    return jax.lax.fori_loop(0, levels, sort, jnp.arange(count))
