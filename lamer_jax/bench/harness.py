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
_ROUNDS = 20  # in which the programs take turns
_MIN_CALLS = 3
_UNEVEN_FACTOR = 10  # how many times longer a program is timed if its calls differ in length


class Subject(NamedTuple):
    """A game's unbatched functions."""

    reset: Callable[[jax.Array], Any]
    # Takes a state and an action. Returns the state, whether it is over, and what an agent sees.
    # A game that resets itself is never over, and says so with None.
    step: Callable[[Any, jax.Array], tuple[Any, jax.Array | None, Any]]
    num_actions: int
    legal: Callable[[Any], jax.Array] | None = None  # If given, only these actions are played.
    # Whether what is seen is summed as one vector for the batch, and not as a row for each game.
    # The sums are the harness's own cost, so each library gets the layout that is faster for it.
    flat_sums: bool = False
    auto_reset: "Subject | None" = None  # the same game, which starts a new task when it ends


class Program(NamedTuple):
    """Work that is compiled, warmed up and ready to be timed."""

    call: Callable[[], float]  # Does the work once, and returns how many seconds it took.
    work: int  # the steps or resets in one call
    compile_seconds: float | None = None
    memory_bytes: int | None = None
    uneven: bool = False  # whether its calls differ widely in length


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

    def advance(states: Any, action: jax.Array) -> tuple[Any, Any]:
        states, seen = jax.vmap(functools.partial(_advance, subject))(starts, states, action)
        return states, jax.tree.map(jnp.ravel, seen) if subject.flat_sums else seen

    def one_step(carry: tuple[Any, Any], action: jax.Array) -> tuple[tuple[Any, Any], None]:
        states, sums = carry
        states, seen = advance(states, action)
        return (states, jax.tree.map(jnp.add, sums, seen)), None

    _, seen_shapes = jax.eval_shape(advance, starts, actions[0])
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


def steps(subject: Subject, batch: int, devices: Sequence[Any]) -> Program:
    """Compiles the steps of `batch` games across `devices`, under actions drawn beforehand."""
    mesh = _mesh(devices)
    games = PartitionSpec("games")
    turns = PartitionSpec(None, "games")
    starts = _batched_reset(subject, mesh)(_keys(batch, mesh, 0))
    draw = _spread(jax.vmap(functools.partial(random_actions, subject)), mesh, games)
    actions = jax.device_put(draw(starts, _keys(batch, mesh, 1)).T, NamedSharding(mesh, turns))
    function = _spread(functools.partial(play, subject), mesh, (games, turns))
    return _compile(function, itertools.repeat((starts, actions)), STEPS * batch)


def resets(subject: Subject, batch: int, devices: Sequence[Any]) -> Program:
    """Compiles the resets of `batch` games across `devices`.

    Each call gets other keys, and returns whole states.
    """
    mesh = _mesh(devices)
    keys = ((_keys(batch, mesh, seed),) for seed in itertools.count())
    return _compile(_batched_reset(subject, mesh), keys, batch)


def calls(function: Callable[[], Any]) -> Program:
    """Returns the program that calls a Python function, whose calls may differ in length."""
    return Program(lambda: _seconds(function), work=1, uneven=True)


def interleave(programs: Sequence[Program], seconds: float) -> list[Timing]:
    """Times each program for `seconds`, and for at least three calls.

    The programs take turns, so a machine whose speed drifts slows them all alike. A rate comes from
    the median call. An `uneven` program is timed for longer, and its rate comes from the mean.
    """
    times: list[list[float]] = [[] for _ in programs]
    for round_number in range(1, _ROUNDS + 1):
        share = round_number / _ROUNDS
        for program, own_times in zip(programs, times, strict=True):
            budget = seconds * _UNEVEN_FACTOR if program.uneven else seconds
            spent = sum(own_times)
            while spent < share * budget or len(own_times) < share * _MIN_CALLS:
                own_times.append(program.call())
                spent += own_times[-1]
    timings = []
    for program, own_times in zip(programs, times, strict=True):
        typical = statistics.mean(own_times) if program.uneven else statistics.median(own_times)
        rate = program.work / typical
        timings.append(Timing(rate, program.compile_seconds, program.memory_bytes))
    return timings


def _advance(subject: Subject, start: Any, state: Any, action: jax.Array) -> tuple[Any, Any]:
    """Plays one step, and returns the state and what an agent sees.

    A game that ends goes back to its start, so that no finished game is stepped.
    """
    after, done, seen = subject.step(state, action)
    seen = jax.tree.map(_summable, seen)
    if done is None:
        return after, seen
    # What a step hands on untouched, such as the walls, needs no restoring.
    program = jax.make_jaxpr(lambda *args: subject.step(*args)[0])(state, action).jaxpr
    untouched = [new is old for new, old in zip(program.outvars, program.invars, strict=False)]
    parts = zip(untouched, jax.tree.leaves(start), jax.tree.leaves(after), strict=True)
    leaves = [new if kept else jnp.where(done, first, new) for kept, first, new in parts]
    return jax.tree.unflatten(jax.tree.structure(after), leaves), seen


def _compile(function: Any, inputs: Iterator[tuple], work: int) -> Program:
    """Compiles a jitted function and warms it up. Each call takes the next of `inputs`."""
    args = jax.block_until_ready(next(inputs))
    start = time.perf_counter()
    compiled = function.lower(*args).compile()
    compile_seconds = time.perf_counter() - start
    jax.block_until_ready(compiled(*args))

    def call() -> float:
        args = jax.block_until_ready(next(inputs))
        return _seconds(lambda: jax.block_until_ready(compiled(*args)))

    sizes = compiled.memory_analysis()
    memory = None
    if sizes is not None:
        memory = (
            sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
        )
    return Program(call, work, compile_seconds, memory)


def _seconds(function: Callable[[], Any]) -> float:
    """Calls `function`, and returns how long it took."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@functools.cache
def _batched_reset(subject: Subject, mesh: Mesh) -> Any:
    """Returns the jitted reset of a batch. It is cached, so that `steps` need not compile it."""
    return _spread(jax.vmap(subject.reset), mesh, PartitionSpec("games"))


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
