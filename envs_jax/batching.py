"""Loops whose length differs between the elements of a `vmap`.

A vmapped loop runs every element as long as the slowest, and a vmapped `cond` runs both branches
for all. The functions here see the whole batch, and do only the work that is needed.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

T = TypeVar("T")


def batchwise(function: Callable[..., T]) -> Callable[..., T]:
    """Turns a function of a batch into a function of one element.

    Under any nesting of `vmap`, `function` runs once, with all mapped axes merged into the leading
    axis of its arguments and results. An element's result must not depend on the other elements.
    """
    on_batch: Any = custom_vmap(function)

    @on_batch.def_vmap
    def merged(size: int, mapped: list[Any], *args: Any) -> tuple[Any, Any]:
        """Merges a `vmap` axis of length `size` into the batch axis, and splits the results."""

        def merge(x: jax.Array, has_axis: bool) -> jax.Array:
            x = x if has_axis else jnp.broadcast_to(x, (size, *x.shape))
            return x.reshape(size * x.shape[1], *x.shape[2:])

        out = on_batch(*jax.tree.map(merge, list(args), mapped))
        out = jax.tree.map(lambda x: x.reshape(size, len(x) // size, *x.shape[1:]), out)
        return out, jax.tree.map(lambda _: True, out)

    def on_one(*args: Any) -> T:
        batch = jax.tree.map(lambda x: jnp.expand_dims(x, 0), args)
        return jax.tree.map(lambda x: x[0], on_batch(*batch))

    return on_one


def first_success(
    attempt: Callable[[jax.Array, jax.Array], tuple[T, jax.Array]],
    key: jax.Array,
    default: T,
    *,
    tries: int,
    lanes: int,
    wanted: Any = True,
) -> T:
    """Returns the result of the first attempt with `key` that succeeds, or else `default`.

    Args:
        attempt: Takes keys [lanes] and the number of each key's attempt, int[lanes], from 0.
            Returns the results, with a leading axis of lanes, and which succeeded, bool[lanes].
        key: One random key.
        default: The result if no attempt succeeds.
        tries: The most attempts for one key.
        lanes: The most keys that are attempted at once under `vmap`.
        wanted: A boolean scalar. Nothing is attempted if it is false.
    """

    def run(keys: jax.Array, results: T, wanted: jax.Array) -> T:
        batch_size = len(keys)
        num_wanted = wanted.sum()
        (queue,) = jnp.nonzero(wanted, size=batch_size)

        def one_round(carry: tuple[jax.Array, jax.Array, T]) -> tuple[jax.Array, jax.Array, T]:
            """Makes one attempt in each lane. A lane that has finished takes the next key."""
            position, number, results = carry  # Each lane has a position in the queue.
            index = queue.at[position].get(mode="clip")
            drawn, success = attempt(keys[index], number)
            # Failed and idle lanes get an index out of bounds, so that their writes are dropped.
            target = jnp.where(success & (position < num_wanted), index, batch_size)
            results = jax.tree.map(lambda x, y: x.at[target].set(y, mode="drop"), results, drawn)
            freed = success | (number + 1 == tries)
            position = jnp.where(freed, position.max() + jnp.cumsum(freed), position)
            return position, jnp.where(freed, 0, number + 1), results

        def any_lane_busy(carry: tuple[jax.Array, jax.Array, T]) -> jax.Array:
            position, _, _ = carry
            return (position < num_wanted).any()

        position = jnp.arange(min(lanes, batch_size))
        start = varying((position, jnp.zeros_like(position), results), like=(keys, wanted))
        _, _, results = while_loop(any_lane_busy, one_round, start)
        return results

    return batchwise(run)(key, default, wanted)


def fixed_point(function: Callable[[T, Any], T], start: T, given: Any, unroll: int) -> T:
    """Applies an elementwise `function(value, given)` until that changes nothing.

    The whole batch shares one loop, and each pass applies it `unroll` times: every pass costs a few
    kernel launches, which on several cores or a GPU take longer than the work.
    """

    def run(start: T, given: Any) -> T:
        def apply(value: T) -> T:
            for _ in range(unroll):
                value = function(value, given)
            return value

        def changes(value: T) -> jax.Array:
            changed = jax.tree.map(jnp.not_equal, value, function(value, given))
            return jax.tree.reduce(jnp.logical_or, changed).any()

        return while_loop(changes, apply, apply(start))

    return batchwise(run)(start, given)


def while_loop(condition: Callable[[T], Any], body: Callable[[T], T], start: T) -> T:
    """Runs `lax.while_loop` in a way that also works in `shard_map`.

    In `shard_map`, a part of the carry cannot start as a constant and go on to differ between
    devices. So the whole carry is marked as varying wherever any part of it is.
    """
    return jax.lax.while_loop(condition, body, varying(start, like=start))


def varying(tree: T, like: Any) -> T:
    """Marks `tree` as differing along each mesh axis along which any part of `like` does."""

    def varying_axes(x: Any) -> frozenset:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(like)))
    if not axes:
        return tree

    def mark(x: Any) -> Any:
        return jax.lax.pcast(x, tuple(axes - varying_axes(x)), to="varying")

    return jax.tree.map(mark, tree)
