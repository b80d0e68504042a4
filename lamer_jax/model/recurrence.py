"""Carries the state of linear attention through the tokens of a pass, in each `Layout`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lamer_jax.model import delta_rule
from lamer_jax.model.architecture import LinearShape
from lamer_jax.model.attention import Kernels
from lamer_jax.model.layout import InLanes, Layout, Packed
from lamer_jax.model.sharding import pieces

# A lane keeps at most this many earlier states. More would spare a new prompt some tokens, but
# each is about half as large as the KV cache of Qwen3.5's longest context in the presets.
_SAVED_STATES = 8


class State(NamedTuple):
    """All that a layer remembers of the tokens so far, in float32."""

    memory: jax.Array  # [..., value heads, key size, value size]
    recent: jax.Array  # [..., taps - 1, channels]: the convolution's last inputs

    @classmethod
    def zeros(cls, shape: LinearShape, *leading: int) -> "State":
        """Returns this device's part of the state before any token."""
        heads, channels = shape.value_heads // pieces("heads"), shape.channels // pieces("heads")
        memory = jnp.zeros((*leading, heads, shape.key_size, shape.value_size))
        return cls(memory, jnp.zeros((*leading, shape.taps - 1, channels)))

    def take(self, index: Any) -> "State":
        """Returns the states at an index of the leading axes."""
        return State(*(array.at[index].get(mode="clip") for array in self))

    def put(self, index: Any, new: "State") -> "State":
        """Writes states at an index of the leading axes, unless that is out of bounds."""
        return State(*(x.at[index].set(y, mode="drop") for x, y in zip(self, new, strict=True)))

    def where(self, condition: jax.Array, other: "State") -> "State":
        """Returns these states where bool[rows] `condition` holds, and elsewhere the others."""
        rows = condition[:, None, None]
        memory = jnp.where(rows[..., None], self.memory, other.memory)
        return State(memory, jnp.where(rows, self.recent, other.recent))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StateCache:
    """The `LayerCache` of linear attention.

    A state cannot be cut back to an earlier token. So prefill saves it at regular intervals.
    """

    current: State  # [lanes]
    saved: State  # [lanes, n]: number i is the state after (i + 1) * interval tokens
    interval: int = dataclasses.field(metadata={"static": True})
    layer: jax.Array | None = None

    @classmethod
    def empty(cls, shape: LinearShape, lanes: int, length: int) -> "StateCache":
        """Returns a cache of zeros for prompts of up to `length` tokens."""
        interval = saving_interval(length, shape.chunk)
        saved = State.zeros(shape, lanes, max(length // interval, 1))
        return cls(State.zeros(shape, lanes), saved, interval)

    def at_layer(self, layer: jax.Array | None) -> "StateCache":
        return dataclasses.replace(self, layer=layer)

    def copied(
        self, source: jax.Array, target: jax.Array, start: jax.Array, count: int, kernels: Kernels
    ) -> "StateCache":
        lane_axis = self.saved.memory.ndim - 5

        def copy(array: jax.Array) -> jax.Array:
            lane = jax.lax.dynamic_index_in_dim(array, source, lane_axis)
            # Fused with the write, the read would keep XLA from updating the array in place.
            lane = jax.lax.optimization_barrier(lane)
            return jax.lax.dynamic_update_index_in_dim(array, lane, target, lane_axis)

        return dataclasses.replace(self, saved=jax.tree.map(copy, self.saved))

    def index(self, *indices: Any) -> tuple:
        """Returns an index into `current` or `saved`, given one that starts with the lanes."""
        return indices if self.layer is None else (self.layer, *indices)


def saving_interval(length: int, chunk: int) -> int:
    """Returns after how many tokens a state is saved, in prompts of up to `length` tokens."""
    return -(-length // (_SAVED_STATES * chunk)) * chunk


class Tokens(NamedTuple):
    """One layer's view of [B, T] tokens."""

    channels: jax.Array  # float32[B, T, channels]: the convolution's input
    taps: jax.Array  # float32[taps, channels]: its weights, the oldest token's first
    to_inputs: Callable[[jax.Array], delta_rule.Inputs]  # from the convolution's output
    precision: str  # of the rule's matrix products


# (tokens, layer cache) -> (output [B, T, value heads, value size], layer cache)
Recur = Callable[[Tokens, Any], tuple[jax.Array, Any]]


def recurrence(shape: LinearShape, positions: jax.Array, layout: Layout) -> Recur:
    """Returns the function that applies the convolution and the rule in one pass."""
    if layout is None:
        return functools.partial(_whole_rows, shape)
    if isinstance(layout, Packed):
        assert positions.shape[1] % shape.chunk == 0
        parent = _parents_on_a_stack(positions[0, :: shape.chunk], shape.chunk)
        return functools.partial(_from_zero, shape, parent)
    if layout.lanes is None and positions.shape[1] == 1:
        return functools.partial(_decode, positions, layout)
    return functools.partial(_prefill, shape, positions, layout)


def _whole_rows(shape: LinearShape, tokens: Tokens, cache: None) -> tuple[jax.Array, None]:
    """Applies rows of which each is a whole sequence."""
    rows, length, _ = tokens.channels.shape
    per_row = -(-length // shape.chunk)
    number = jnp.arange(rows * per_row)
    return _from_zero(shape, jnp.where(number % per_row == 0, 0, number), tokens, cache)


def _from_zero(
    shape: LinearShape, parent: jax.Array, tokens: Tokens, cache: None
) -> tuple[jax.Array, None]:
    """Applies a tree of chunks. Parent 0 is the state before any token, and 1 + i is chunk i."""
    live = jnp.ones(tokens.channels.shape[:2], bool)
    output, _ = _in_chunks(tokens, live, State.zeros(shape, 1), parent, shape.chunk)
    return output, cache


def _parents_on_a_stack(starts: jax.Array, chunk: int) -> jax.Array:
    """Returns `parent` for the chunks of a microbatch that start at int[chunks] positions.

    A chunk continues the latest one that ends where it starts, or else the initial state.
    """
    index = jnp.arange(len(starts))
    fits = (starts + chunk == starts[:, None]) & (index < index[:, None])
    return jnp.where(fits, 1 + index, 0).max(-1)


def _decode(
    positions: jax.Array, layout: InLanes, tokens: Tokens, cache: StateCache
) -> tuple[jax.Array, StateCache]:
    """Applies one token to the current state of each lane."""
    live = layout.live[:, 0]
    before = cache.current.take(cache.index(slice(None)))
    is_first = (live & (positions[:, 0] == 0))[:, None, None]
    window = jnp.concatenate([jnp.where(is_first, 0, before.recent), tokens.channels], axis=1)
    inputs = tokens.to_inputs(_convolve(window, tokens.taps)).only(layout.live)
    # A first token forgets the lane's old memory. That needs no pass over it, as clearing would.
    inputs = inputs._replace(log_alpha=jnp.where(is_first, -jnp.inf, inputs.log_alpha))
    output, memory = delta_rule.one_token(before.memory, jax.tree.map(lambda x: x[:, 0], inputs))
    after = State(memory, jnp.where(live[:, None, None], window[:, 1:], before.recent))
    if cache.layer is not None:
        after = cache.current.put(cache.layer, after)
    return output[:, None], dataclasses.replace(cache, current=after)


def _prefill(
    shape: LinearShape, positions: jax.Array, layout: InLanes, tokens: Tokens, cache: StateCache
) -> tuple[jax.Array, StateCache]:
    """Applies rows of tokens to their lanes, and saves the states that they pass.

    A row that starts at a multiple of the interval starts from a saved state.
    """
    rows, chunk, interval = len(positions), shape.chunk, cache.interval
    lanes = jnp.arange(rows) if layout.lanes is None else layout.lanes
    start = positions[:, 0]
    current = cache.current.take(cache.index(lanes))
    saved = cache.saved.take(cache.index(lanes, start // interval - 1))
    initial = saved.where(start % interval == 0, current)
    initial = State.zeros(shape, rows).where(start == 0, initial)

    # From here on, arrays are [chunks].
    count = _chunked(layout.live, chunk).sum(-1)
    number = jnp.arange(len(count))
    row = number // (len(count) // rows)
    lane, first = lanes[row], _chunked(positions, chunk)[:, 0]
    end = first + count
    follows = (lane == jnp.roll(lane, 1)) & (first == jnp.roll(end, 1)) & (number > 0) & (count > 0)
    parent = jnp.where(follows, rows + number - 1, row)
    output, after = _in_chunks(tokens, layout.live, initial, parent, chunk)

    is_last = (count > 0) & ~jnp.roll(follows, -1)
    is_saved = (count > 0) & (end % interval == 0)
    nowhere = jnp.iinfo(jnp.int32).max
    current = cache.current.put(cache.index(jnp.where(is_last, lane, nowhere)), after)
    slot = jnp.where(is_saved, end // interval - 1, nowhere)
    saved = cache.saved.put(cache.index(lane, slot), after)
    return output, dataclasses.replace(cache, current=current, saved=saved)


def _in_chunks(
    tokens: Tokens, live: jax.Array, initial: State, parent: jax.Array, chunk: int
) -> tuple[jax.Array, State]:
    """Returns the output for [B, T] tokens, and the state after each chunk.

    `initial` and `parent` are as in `delta_rule.chunks`. The `live` tokens of a chunk come first.
    """
    rows, length = live.shape
    kept = len(tokens.taps) - 1

    def in_rows(x: jax.Array) -> jax.Array:
        return x.reshape(rows, -1, *x.shape[2:])[:, :length]

    channels = _chunked(tokens.channels, chunk)
    recent = jnp.concatenate([initial.recent, channels[:, chunk - kept :]])
    window = jnp.concatenate([recent[parent], channels], axis=1)
    inputs = tokens.to_inputs(in_rows(_convolve(window, tokens.taps))).only(live)
    inputs = jax.tree.map(lambda x: _chunked(x, chunk), inputs)
    output, memory = delta_rule.chunks(initial.memory, inputs, parent, tokens.precision)
    count = _chunked(live, chunk).sum(-1)
    recent = jax.vmap(jax.lax.dynamic_slice_in_dim, (0, 0, None))(window, count, kept)
    return in_rows(output), State(memory, recent)


def _chunked(x: jax.Array, chunk: int) -> jax.Array:
    """Cuts [B, T, ...] into [chunks, chunk, ...]. Each row is first padded with zeros."""
    padding = [(0, 0)] * x.ndim
    padding[1] = (0, -x.shape[1] % chunk)
    return jnp.pad(x, padding).reshape(-1, chunk, *x.shape[2:])


def _convolve(window: jax.Array, taps: jax.Array) -> jax.Array:
    """Maps [rows, taps - 1 + T, channels] to [rows, T, channels], each channel by itself."""
    length = window.shape[1] - len(taps) + 1
    return sum((window[:, i : i + length] * taps[i] for i in range(len(taps))), jnp.float32(0))
