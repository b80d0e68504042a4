"""How a run stops: Ctrl-C and SIGTERM wait for a save, and an error waits for no compiler."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator

COMPILING_THREAD = "compile"  # how the names of the threads that compile ahead begin
_GRACE_SECONDS = 3


class Interrupted(KeyboardInterrupt):
    """The run was stopped by a signal, after saving."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that collects the signals, for the caller to act on when it can."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        # Not through sys.stderr, which the interrupted code may be in the middle of using.
        with contextlib.suppress(OSError):
            os.write(2, b"\nSaving when the running program returns. kill -9 stops at once.\n")

    old_handlers = {}
    # Only the main thread can set handlers.
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            old_handlers[number] = signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def exit_soon_if_compiling(status: int) -> None:
    """Keeps a command that has failed or been interrupted from waiting minutes for the compiler.

    XLA cannot be stopped, and Python would wait for its threads before it exits.
    """
    if any(thread.name.startswith(COMPILING_THREAD) for thread in threading.enumerate()):
        sys.stdout.flush()
        timer = threading.Timer(_GRACE_SECONDS, os._exit, [status])
        timer.daemon = True
        timer.start()
