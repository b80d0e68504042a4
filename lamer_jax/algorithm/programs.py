"""Jitted functions that are compiled before their first run, and checked for room to run."""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from lamer_jax.distributed import hosts
from lamer_jax.distributed.signals import COMPILING_THREAD
from lamer_jax.errors import LamerError, exhausted, first_line
from lamer_jax.sizing import devices

_GIB = 2**30
_SIDE_BY_SIDE = 4  # programs at a time, each of which may take gigabytes to compile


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
        # The bytes that a call needs, by its `Call.signature`.
        self.compiled: dict[tuple, int] = {}

    def call(self, what: str | None, /, *args: Any, **static: Any) -> "Call":
        """Returns a call of this program, for a `Runner`. `what` names it for the user."""
        return Call(what, self, args, static)


class Call(NamedTuple):
    """A program with its arguments. To compile it, shapes with shardings will do for arrays."""

    what: str | None  # names the program for the user; None for one that compiles quickly
    program: Program
    args: tuple
    static: dict[str, Any]

    def signature(self) -> tuple:
        """Returns a value that is equal for calls which need the same compiled code."""
        leaves, structure = jax.tree.flatten(self.args)
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        return tuple(sorted(self.static.items())), structure, shapes

    def trace(self, **static: Any) -> jax.stages.Traced:
        """Traces the program, with `static` in place of the call's own such arguments."""
        return self.program.jitted.trace(*self.args, **self.static | static)


class Runner:
    """Runs programs, compiles each before its first run, and counts the time spent compiling."""

    def __init__(self) -> None:
        self.announce: Callable[[str], None] = lambda text: None  # is told before each compilation
        self.seconds = 0.0
        self._reported = 0.0
        # All processes have checked the same calls. What each still has compiled may differ.
        self._has_room: set[tuple] = set()
        self._ahead: dict[tuple[Program, tuple], Future] = {}

    def clock(self) -> float:
        """Returns the time in seconds, on a clock that stands still during compilation."""
        return time.perf_counter() - self.seconds

    def take_seconds(self) -> float:
        """Returns the seconds of compilation since the last call."""
        seconds = self.seconds - self._reported
        self._reported = self.seconds
        return seconds

    def run(self, call: Call) -> Any:
        """Returns the program's result, or raises `NoRoom` before it begins to run."""
        program = call.program
        if is_traced(call.args):
            return program.nested(*call.args, **call.static)
        signature = call.signature()
        if self._ahead:
            self.wait()
        if signature not in program.compiled:
            program.compiled[signature] = self._compile(call)
        if (program, signature) not in self._has_room:
            _check_room(program.compiled[signature])
            self._has_room.add((program, signature))
        return program.jitted(*call.args, **call.static)

    def compile_ahead(self, calls: Iterable[Call]) -> None:
        """Starts to compile the calls side by side, and returns when they have been traced.

        Only XLA works in other threads. Tracing stays in this one, as it runs the user's code.
        """
        pool = ThreadPoolExecutor(min(_SIDE_BY_SIDE, os.cpu_count() or 1), COMPILING_THREAD)
        with self._counting():
            for call in calls:
                program, signature = call.program, call.signature()
                if signature not in program.compiled and (program, signature) not in self._ahead:
                    self._ahead[program, signature] = pool.submit(self._lowered(call).compile)
        pool.shutdown(wait=False)

    def cancel(self) -> None:
        """Drops the calls of `compile_ahead` that have not begun to compile."""
        while self._ahead:
            _, future = self._ahead.popitem()
            future.cancel()

    def wait(self) -> None:
        """Waits for all of `compile_ahead`, so that the compiler slows nothing that is timed."""
        with self._counting():
            for (program, signature), future in self._ahead.items():
                # A failure comes again when its call is run, where smaller sizes can be tried.
                if future.exception() is None:
                    program.compiled[signature] = _needed_bytes(future.result())
        self._ahead.clear()
        _return_freed_memory()

    def _compile(self, call: Call) -> int:
        """Returns the bytes that a call needs. JAX keeps what is compiled, for that call."""
        try:
            with self._counting():
                compiled = self._lowered(call).compile()
        except jax.errors.JaxRuntimeError as error:
            if not exhausted(error):
                raise
            raise NoRoom(first_line(error)) from error
        _return_freed_memory()
        return _needed_bytes(compiled)

    def _lowered(self, call: Call) -> jax.stages.Lowered:
        if call.what is not None:
            self.announce(f"Compiling {call.what}.")
        return call.trace().lower()

    @contextlib.contextmanager
    def _counting(self) -> Iterator[None]:
        """Counts the block's time as compilation."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start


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


def _needed_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the memory that a program takes beyond its arguments, or 0 if XLA does not tell."""
    used = compiled.memory_analysis()
    if used is None:
        return 0
    return used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes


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
