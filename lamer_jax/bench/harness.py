"""Times any JAX game in one way, whichever library it is from."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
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
    legal: Callable[[Any], jax.Array] | None = None  # If given, only these actions are played.


class Timing(NamedTuple):
    """The result of one measurement. A Python function has no compile time or memory figure."""

    per_second: float
    compile_seconds: float | None
    memory_bytes: int | None  # on one device: the program's arguments, results and scratch space


def play(subject: Subject, starts: Any, actions: jax.Array) -> tuple[Any, Any]:
    """Plays int[steps, games] actions from a batch of `starts`.

    Returns the final states, and each game's sum of what it saw. The sums keep the compiler from
    dropping any part of an observation or a reward.
    """
    advance = jax.vmap(functools.partial(_advance, subject))

    def one_step(carry: tuple[Any, Any], action: jax.Array) -> tuple[tuple[Any, Any], None]:
        states, sums = carry
        states, seen = advance(starts, states, action)
        return (states, jax.tree.map(jnp.add, sums, seen)), None

    _, seen_shapes = jax.eval_shape(advance, starts, starts, actions[0])
    zeros = jax.tree.map(jnp.zeros_like, seen_shapes)
    final, _ = jax.lax.scan(one_step, (starts, zeros), actions)
    return final


def random_actions(subject: Subject, start: Any, key: jax.Array) -> jax.Array:
    """Returns int[STEPS] random actions for one game, to be replayed from `start`."""
    legal = subject.legal
    if legal is None:
        return jax.random.randint(key, (STEPS,), 0, subject.num_actions)

    def one_step(state: Any, chance: jax.Array) -> tuple[Any, jax.Array]:
        counts = jnp.cumsum(legal(state))
        action = jnp.argmax(counts > chance * counts[-1])
        return _advance(subject, start, state, action)[0], action

    return jax.lax.scan(one_step, start, jax.random.uniform(key, (STEPS,)))[1]


def steps(subject: Subject, batch: int, devices: Sequence[Any], seconds: float) -> Timing:
    """Times the steps of `batch` games across `devices`, under random actions drawn beforehand."""
    mesh = _mesh(devices)
    games = PartitionSpec("games")
    turns = PartitionSpec(None, "games")
    starts = _spread(jax.vmap(subject.reset), mesh, games)(_keys(batch, mesh, 0))
    draw = _spread(jax.vmap(functools.partial(random_actions, subject)), mesh, games)
    actions = jax.device_put(draw(starts, _keys(batch, mesh, 1)).T, NamedSharding(mesh, turns))
    program = _spread(functools.partial(play, subject), mesh, (games, turns))
    return _measure(program, itertools.repeat((starts, actions)), seconds, STEPS * batch)


def resets(subject: Subject, batch: int, devices: Sequence[Any], seconds: float) -> Timing:
    """Times the resets of `batch` games across `devices`.

    Each call gets other keys, and returns whole states.
    """
    mesh = _mesh(devices)
    program = _spread(jax.vmap(subject.reset), mesh, PartitionSpec("games"))
    keys = ((_keys(batch, mesh, seed),) for seed in itertools.count())
    return _measure(program, keys, seconds, batch)


def calls(function: Callable[[], Any], seconds: float) -> Timing:
    """Times the calls of a Python function.

    They differ in length, so the rate comes from their mean and not from their median.
    """
    count = 0
    start = time.perf_counter()
    while count < 3 or time.perf_counter() - start < seconds:
        function()
        count += 1
    return Timing(count / (time.perf_counter() - start), None, None)


def _advance(subject: Subject, start: Any, state: Any, action: jax.Array) -> tuple[Any, Any]:
    """Plays one step, and returns the state and what an agent sees.

    A game that ends goes back to its start, so that no finished game is stepped.
    """
    after, done, seen = subject.step(state, action)
    # What a step hands on untouched, such as the walls, needs no restoring.
    program = jax.make_jaxpr(lambda *args: subject.step(*args)[0])(state, action).jaxpr
    untouched = [new is old for new, old in zip(program.outvars, program.invars, strict=False)]
    parts = zip(untouched, jax.tree.leaves(start), jax.tree.leaves(after), strict=True)
    leaves = [new if kept else jnp.where(done, first, new) for kept, first, new in parts]
    return jax.tree.unflatten(jax.tree.structure(after), leaves), jax.tree.map(_summable, seen)


def _measure(program: Any, inputs: Iterator[tuple], seconds: float, work: int) -> Timing:
    """Compiles `program`, and times it on `inputs`. One call does `work` steps or resets.

    The rate comes from the median of at least three calls, after one to warm up.
    """
    args = jax.block_until_ready(next(inputs))
    start = time.perf_counter()
    compiled = program.lower(*args).compile()
    compile_seconds = time.perf_counter() - start
    jax.block_until_ready(compiled(*args))
    times: list[float] = []
    stop = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < stop:
        args = jax.block_until_ready(next(inputs))
        start = time.perf_counter()
        jax.block_until_ready(compiled(*args))
        times.append(time.perf_counter() - start)
    sizes = compiled.memory_analysis()
    memory = None
    if sizes is not None:
        memory = (
            sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        )
    return Timing(work / statistics.median(times), compile_seconds, memory)


def _mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), ("games",))


def _spread(function: Callable[..., Any], mesh: Mesh, specs: Any) -> Any:
    """Jits `function` so that each device runs its share of the games, and waits for no other."""
    out = PartitionSpec("games")
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=out, check_vma=False)
    )


def _keys(batch: int, mesh: Mesh, seed: int) -> jax.Array:
    """Returns key[batch], sharded over the mesh."""
    keys = jax.random.split(jax.random.key(seed), batch)
    return jax.device_put(keys, NamedSharding(mesh, PartitionSpec("games")))


def _summable(x: jax.Array) -> jax.Array:
    """Flattens `x`, and casts bools to int8: their sum would be an `or`, which hides most."""
    return jnp.ravel(x).astype(jnp.int8 if x.dtype == bool else x.dtype)
