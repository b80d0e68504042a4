"""Jitted functions that are compiled before their first run, and checked for room to run."""

import ctypes
import time
from collections.abc import Callable
from typing import Any

import jax

from lamer_jax.distributed import hosts
from lamer_jax.errors import LamerError, exhausted, first_line
from lamer_jax.sizing import devices

_GIB = 2**30


class NoRoom(LamerError):
    """A program does not fit. It has not begun to run, and every process raises this alike."""


def is_traced(tree: Any) -> bool:
    """Returns whether a pytree holds tracers, as it does under `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


class Program:
    """A jitted function that knows which calls it has been compiled for.

    Its keyword arguments are static. The other options are those of `jax.jit`.
    """

    def __init__(self, function: Callable, static: tuple[str, ...] = (), **options: Any) -> None:
        self.jitted: Any = jax.jit(function, static_argnames=static, **options)
        # JAX allows compiler options only at the top level. Donation and placement are the
        # business of the caller's own program too.
        self.nested = jax.jit(function, static_argnames=static) if options else self.jitted
        # The bytes that a call needs, by its static arguments, structure and shapes.
        self.compiled: dict[tuple, int] = {}


class Runner:
    """Runs programs, compiles each before its first run, and counts the time spent compiling."""

    def __init__(self) -> None:
        self.announce: Callable[[str], None] = lambda text: None  # is told before each compilation
        self.seconds = 0.0
        self._reported = 0.0
        # All processes have checked the same calls. What each still has compiled may differ.
        self._has_room: set[tuple] = set()

    def clock(self) -> float:
        """Returns the time in seconds, on a clock that stands still during compilation."""
        return time.perf_counter() - self.seconds

    def take_seconds(self) -> float:
        """Returns the seconds of compilation since the last call."""
        seconds = self.seconds - self._reported
        self._reported = self.seconds
        return seconds

    def run(self, what: str | None, program: Program, *args: Any, **static: Any) -> Any:
        """Returns the program's result, or raises `NoRoom` before it begins to run.

        `what` names the program for the user. It is None for one that compiles quickly.
        """
        leaves, structure = jax.tree.flatten(args)
        if is_traced(leaves):
            return program.nested(*args, **static)
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        call = tuple(sorted(static.items())), structure, shapes
        if call not in program.compiled:
            program.compiled[call] = self._compile(what, program, args, static)
        if (program, call) not in self._has_room:
            _check_room(program.compiled[call])
            self._has_room.add((program, call))
        return program.jitted(*args, **static)

    def _compile(self, what: str | None, program: Program, args: tuple, static: dict) -> int:
        """Returns the bytes that a call needs. JAX keeps what is compiled, for that call."""
        if what is not None:
            self.announce(f"Compiling {what}.")
        start = time.perf_counter()
        try:
            compiled = program.jitted.trace(*args, **static).lower().compile()
        except jax.errors.JaxRuntimeError as error:
            if not exhausted(error):
                raise
            raise NoRoom(first_line(error)) from error
        finally:
            self.seconds += time.perf_counter() - start
        _return_freed_memory()
        used = compiled.memory_analysis()
        if used is None:
            return 0
        return used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes


def update_options(platform: str) -> dict[str, Any] | None:
    """Returns XLA's options for a program that computes gradients.

    On a CPU the default schedule recomputes all layers at once, so that remat saves no memory.
    """
    if platform == "cpu":
        return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    return None


def shardings(shapes: Any) -> Any:
    """Returns the sharding of each leaf of a pytree."""
    return jax.tree.map(lambda x: x.sharding, shapes)


def _return_freed_memory() -> None:
    """Gives the system what the compiler has freed. glibc would keep up to a gigabyte of it."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _check_room(needed: int) -> None:
    """Raises `NoRoom` if a program that needs that many more bytes would run out of memory.

    Trying it is no way to find out: an update that fails can take the weights with it, and on a
    CPU the system kills the process.
    """
    free = devices.free_bytes(jax.local_devices()[0])
    for needs, has in hosts.gather((needed, free)):
        if needs > has:
            raise NoRoom(
                f"a program needs {needs / _GIB:.2f} GiB more, and {has / _GIB:.2f} GiB are free"
            )
