"""Work of uneven length under `vmap`.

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
    """Turns a function of a batch into one of an element, which any nesting of `vmap` calls once.

    An element's result must not depend on the others.
    """
    on_batch: Any = custom_vmap(function)

    @on_batch.def_vmap
    def merged(size: int, mapped: list[Any], *args: Any) -> tuple[Any, Any]:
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
    """The result of the first attempt with `key` that succeeds, or else `default`.

    `attempt(keys, numbers)` makes attempt number 0, 1, ... for up to `lanes` keys at once, and
    returns the results and which succeeded. Nothing is attempted unless `wanted`.
    """

    def run(keys: jax.Array, results: T, wanted: jax.Array) -> T:
        count, total = len(keys), wanted.sum()
        (queue,) = jnp.nonzero(wanted, size=count)

        def one_round(carry: tuple[jax.Array, jax.Array, T]) -> tuple[jax.Array, jax.Array, T]:
            place, number, results = carry
            index = queue.at[place].get(mode="clip")
            found, success = attempt(keys[index], number)
            where = jnp.where(success & (place < total), index, count)
            results = jax.tree.map(lambda x, y: x.at[where].set(y, mode="drop"), results, found)
            freed = success | (number + 1 == tries)
            place = jnp.where(freed, place.max() + jnp.cumsum(freed), place)
            return place, jnp.where(freed, 0, number + 1), results

        place = jnp.arange(min(lanes, count))
        start = varying((place, jnp.zeros_like(place), results), like=(keys, wanted))
        return while_loop(lambda carry: (carry[0] < total).any(), one_round, start)[2]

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
    """`lax.while_loop` that also works in `shard_map`.

    There, a part of the carry cannot start as a constant and go on to differ between devices.
    """
    return jax.lax.while_loop(condition, body, varying(start, like=start))


def varying(tree: T, like: Any) -> T:
    """Marks `tree` as differing along each mesh axis along which any part of `like` does."""

    def axes(x: Any) -> frozenset:
        return jax.typeof(x).manual_axis_type.varying

    wanted = frozenset().union(*map(axes, jax.tree.leaves(like)))
    if not wanted:
        return tree
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(wanted - axes(x)), to="varying"), tree)
