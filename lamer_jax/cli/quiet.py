"""Keeps a failed save to one line of output.

Orbax raises the error to us, but each of its threads also prints a traceback of its own.
"""

import logging
import sys
import traceback
from typing import Any


def hide_repeated_failures() -> None:
    """Hides the tracebacks that Orbax's threads print after a failed save.

    This affects the whole process, so only the command line should call it.
    """
    for library in ("absl", "asyncio"):
        logging.getLogger(library).addFilter(_is_not_from_orbax)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _unraisable


def _is_not_from_orbax(record: logging.LogRecord) -> bool:
    """Returns False for a log record whose traceback mentions Orbax, which drops that record."""
    text = "".join(traceback.format_exception(*record.exc_info)) if record.exc_info else ""
    return "orbax" not in text


def _unraisable(event: Any) -> None:
    """Reports an unraisable exception, unless it is about a closed event loop.

    Writes that were under way report to an event loop that the first failure has closed.
    """
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)
