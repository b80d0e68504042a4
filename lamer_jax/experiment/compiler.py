"""Compiles each program before its first run, says so, and checks that there is room for it."""

import ctypes
import gc
import time
from typing import Any

import jax

from lamer_jax.distributed import hosts
from lamer_jax.errors import exhausted, first_line
from lamer_jax.sizing import devices

_GIB = 2**30


class NoRoom(Exception):
    """A program does not fit. It has not begun to run, and every process raises this alike."""


class Compiler:
    """Knows which programs a run has compiled, and how long that has taken."""

    def __init__(self) -> None:
        self.announces = False
        self.seconds = 0.0
        self._reported = 0.0
        self._ready: set[tuple] = set()

    def clock(self) -> float:
        """Returns the time in seconds, on a clock that stands still during compilation."""
        return time.perf_counter() - self.seconds

    def take_seconds(self) -> float:
        """Returns the seconds of compilation since the last call."""
        seconds, self._reported = self.seconds - self._reported, self.seconds
        return seconds

    def forget_others(self, jitted: Any, static: dict[str, Any]) -> None:
        """Frees the programs of `jitted` for other static arguments than these.

        One that is needed again is traced again, and comes from the compilation cache.
        """
        own = {key for key in self._ready if key[0] is jitted}
        if any(key[2:] != tuple(sorted(static.items())) for key in own):
            self._ready -= own
            jitted.clear_cache()
            gc.collect()
            _return_freed_memory()

    def prepare(self, what: str, jitted: Any, args: tuple, static: dict[str, Any]) -> None:
        """Makes a call of `jitted` ready to run, or raises `NoRoom`. JAX keeps the program."""
        key = jitted, jax.tree.structure(args), *sorted(static.items())
        if key in self._ready:
            return
        if self.announces:
            hosts.say(f"Compiling {what}.")
        start = time.perf_counter()
        try:
            compiled = jitted.trace(*args, **static).lower().compile()
        except jax.errors.JaxRuntimeError as error:
            if not exhausted(error):
                raise
            raise NoRoom(first_line(error)) from error
        finally:
            self.seconds += time.perf_counter() - start
        _return_freed_memory()
        _check_room(compiled)
        self._ready.add(key)


class Program:
    """A jitted function with its sizes, and with its first argument, `given`.

    `given` is data, such as a seed, so all of its values share one compiled program. Keyword
    arguments are static, and those of a call override the ones given here.
    """

    keeps_one = False  # whether only the program for the latest static arguments stays in memory

    def __init__(
        self, what: str, jitted: Any, compiler: Compiler, given: Any, **static: Any
    ) -> None:
        """`what` names it for the user, and may hold a static argument, as in "{sizes}"."""
        self.jitted, self.given = jitted, given
        self._what, self._compiler, self._static = what, compiler, static

    def __call__(self, *args: Any, **static: Any) -> Any:
        args, static = (self.given, *args), self._static | static
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args)):
            if self.keeps_one:
                self._compiler.forget_others(self.jitted, static)
            self._compiler.prepare(self._what.format(**static), self.jitted, args, static)
        return self.jitted(*args, **static)

    def trace(self, *args: Any, **static: Any) -> jax.stages.Traced:
        """What is compiled from the result takes `given` first."""
        return self.jitted.trace(self.given, *args, **self._static | static)

    def eval_shape(self, *args: Any, **static: Any) -> Any:
        return self.jitted.eval_shape(self.given, *args, **self._static | static)


def update_options(platform: str) -> dict[str, Any] | None:
    """Returns XLA's options for a program that computes gradients.

    On a CPU the default schedule recomputes all layers at once, so that remat saves no memory.
    """
    if platform == "cpu":
        return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    return None


def _return_freed_memory() -> None:
    """Gives the system what the compiler has freed. glibc would keep up to a gigabyte of it."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _check_room(compiled: jax.stages.Compiled) -> None:
    """Raises `NoRoom` if a program would run out of memory.

    Trying it is no way to find out: an update that fails can take the weights with it, and on a
    CPU the system kills the process.
    """
    used, needed = compiled.memory_analysis(), 0
    if used is not None:
        needed = used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    free = devices.free_bytes(jax.local_devices()[0])
    for needs, has in hosts.gather((needed, free)):
        if needs > has:
            raise NoRoom(f"it needs {needs / _GIB:.2f} GiB more, and {has / _GIB:.2f} GiB are free")
