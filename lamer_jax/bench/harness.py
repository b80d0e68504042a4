"""Times any JAX game in one way, whichever library it is from."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

STEPS = 64  # of each game, in one call


class Subject(NamedTuple):
    """A game's unbatched functions."""

    reset: Callable[[jax.Array], Any]
    # Takes a state and an action. Returns the state, whether it is over, and what an agent sees.
    step: Callable[[Any, jax.Array], tuple[Any, jax.Array, Any]]
    num_actions: int


class Timing(NamedTuple):
    per_second: float
    compile_seconds: float | None
    memory_bytes: int | None  # on one device: the program's arguments, results and scratch space


def play(subject: Subject, starts: Any, states: Any, actions: jax.Array) -> tuple[Any, Any]:
    """Plays int[steps, games] actions. Returns the states, and each game's sum of what it saw.

    A game that ends goes back to its start, so that every step is one of a live game. The sums
    keep the compiler from dropping any part of an observation or a reward.
    """

    @jax.vmap
    def advance(start: Any, state: Any, action: jax.Array) -> tuple[Any, Any]:
        after, done, seen = subject.step(state, action)

        def restart(first: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
            return new if new is old else jnp.where(done, first, new)

        return jax.tree.map(restart, start, state, after), jax.tree.map(_summable, seen)

    def one_step(carry: tuple[Any, Any], action: jax.Array) -> tuple[tuple[Any, Any], None]:
        states, seen = advance(starts, carry[0], action)
        return (states, jax.tree.map(jnp.add, carry[1], seen)), None

    sums = jax.tree.map(jnp.zeros_like, jax.eval_shape(advance, starts, states, actions[0])[1])
    return jax.lax.scan(one_step, (states, sums), actions)[0]


def steps(subject: Subject, batch: int, devices: Sequence[Any], seconds: float) -> Timing:
    """Steps of `batch` games in all, under random actions that are drawn beforehand."""
    mesh, games, turns = _mesh(devices), PartitionSpec("games"), PartitionSpec(None, "games")
    starts = _spread(jax.vmap(subject.reset), mesh, games)(_keys(batch, mesh, 0))
    actions = np.random.default_rng(0).integers(subject.num_actions, size=(STEPS, batch))
    actions = jax.device_put(actions.astype(np.int32), NamedSharding(mesh, turns))
    program = _spread(functools.partial(play, subject), mesh, (games, games, turns))
    return _measure(
        program,
        (starts, starts, actions),
        lambda out: (starts, out[0], actions),
        seconds,
        STEPS * batch,
    )


def resets(subject: Subject, batch: int, devices: Sequence[Any], seconds: float) -> Timing:
    """Resets of `batch` games in all, with other keys in each call. Whole states are returned."""
    mesh = _mesh(devices)
    program = _spread(jax.vmap(subject.reset), mesh, PartitionSpec("games"))
    seeds = iter(range(1, 2**31))
    first = (_keys(batch, mesh, 0),)
    return _measure(program, first, lambda _: (_keys(batch, mesh, next(seeds)),), seconds, batch)


def calls(function: Callable[[], Any], seconds: float) -> Timing:
    """Calls of a Python function. They differ in length, so this is the mean and not the median."""
    count, start = 0, time.perf_counter()
    while count < 3 or time.perf_counter() - start < seconds:
        function()
        count += 1
    return Timing(count / (time.perf_counter() - start), None, None)


def _measure(
    program: Any, args: tuple, next_args: Callable[[Any], tuple], seconds: float, work: int
) -> Timing:
    """The median of at least three calls, after one to warm up."""
    start = time.perf_counter()
    compiled = program.lower(*args).compile()
    compile_seconds = time.perf_counter() - start
    out = jax.block_until_ready(compiled(*args))
    times: list[float] = []
    stop = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < stop:
        args = jax.block_until_ready(next_args(out))
        start = time.perf_counter()
        out = jax.block_until_ready(compiled(*args))
        times.append(time.perf_counter() - start)
    sizes = compiled.memory_analysis()
    memory = sizes and sum(
        getattr(sizes, f"{k}_size_in_bytes") for k in ("argument", "output", "temp")
    )
    return Timing(work / statistics.median(times), compile_seconds, memory)


def _mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), ("games",))


def _spread(function: Callable[..., Any], mesh: Mesh, specs: Any) -> Any:
    """Each device runs its own share of the games, and waits for no other."""
    out = PartitionSpec("games")
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=out, check_vma=False)
    )


def _keys(batch: int, mesh: Mesh, seed: int) -> jax.Array:
    keys = jax.random.split(jax.random.key(seed), batch)
    return jax.device_put(keys, NamedSharding(mesh, PartitionSpec("games")))


def _summable(x: jax.Array) -> jax.Array:
    """A sum of bools would be their `or`, which hides most of them."""
    return jnp.ravel(x).astype(jnp.int8 if x.dtype == bool else x.dtype)
