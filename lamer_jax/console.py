"""Writes notes and progress to standard error. Standard output is for results."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from lamer_jax.errors import printable


def say(text: str) -> None:
    """Writes a note to standard error, without breaking a progress bar.

    The note may quote a model or a user's file, so control characters are escaped.
    """
    tqdm.write(printable(text), file=sys.stderr)


say_once = functools.cache(say)


def progress_bar(shown: bool, **options: Any) -> tqdm:
    """Returns a tqdm bar with these `options`, which is silent unless `shown`.

    In a redirected log, the bar is a plain line every ten seconds.
    """
    if sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"):
        return tqdm(disable=not shown, mininterval=0.2, **options)
    return _Lines(disable=not shown, mininterval=10, ncols=0, **options | {"leave": True})


class _Lines(tqdm):
    """A progress bar that prints a new line for each update, and never redraws one."""

    disable: bool

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if self.n != getattr(self, "_written", None):
            self._written = self.n
            print(self, file=sys.stderr, flush=True)
        return True

    def clear(self, nolock: bool = False) -> None:
        """Does nothing, because a printed line stays in the log."""

    def close(self) -> None:
        if not self.disable and self.format_dict["elapsed"] >= self.delay:
            self.display()
        self.disable = True


@contextlib.contextmanager
def output_diverted() -> Iterator[None]:
    """Sends what an environment prints, from Python or from native code, to standard error."""
    sys.stdout.flush()
    saved_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)  # C's own buffer
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)
