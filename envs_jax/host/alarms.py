"""Notices code that times itself with an alarm signal, which only a main thread can do.

`math-verify` does. In another thread its every call raises, and a grader that catches errors then
pays 0 for every answer. The error cannot be seen from outside, so the attempt is watched for.
"""

import functools
import importlib
import signal
import threading
from typing import Any

_ALARMS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
_this_thread = threading.local()


@functools.cache
def watch() -> None:
    """Starts recording which threads try to set a handler for an alarm signal.

    The call that sets the handler still succeeds or fails as it would without this.
    """
    builtin: Any = importlib.import_module("_signal")  # `signal.signal` calls this one.
    original = builtin.signal

    def watched(number: int, handler: Any) -> Any:
        if number in _ALARMS:
            _this_thread.wanted = True
        return original(number, handler)

    builtin.signal = watched


def wanted() -> bool:
    """Returns whether this thread has tried to handle an alarm."""
    return getattr(_this_thread, "wanted", False)
