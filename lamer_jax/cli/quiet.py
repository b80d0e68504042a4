"""Keeps a failed save to one line of output.

Orbax raises the error to us, but each of its threads also prints a traceback of its own.
"""

import logging
import sys
import traceback
from typing import Any


def hide_repeated_failures() -> None:
    """For the whole process, so only for the command line."""
    for library in ("absl", "asyncio"):
        logging.getLogger(library).addFilter(_is_news)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _unraisable


def _is_news(record: logging.LogRecord) -> bool:
    text = "".join(traceback.format_exception(*record.exc_info)) if record.exc_info else ""
    return "orbax" not in text


def _unraisable(event: Any) -> None:
    """Writes that were under way report to an event loop that the first failure has closed."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)
