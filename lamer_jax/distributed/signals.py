"""Puts off Ctrl-C and SIGTERM until the run has been saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator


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
