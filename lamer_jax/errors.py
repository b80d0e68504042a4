"""The exceptions for errors that the user can fix, and helpers that quote other code's errors."""

import contextlib
import re
import sysconfig
import traceback
import unicodedata
from collections.abc import Iterator
from pathlib import Path


class LamerError(Exception):
    """An error that the user can fix, such as bad input.

    The message names the cause and the fix, and is shown without a traceback.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(printable(message))  # It may quote a key, a path or a page.


class Diverged(LamerError):
    """Training has diverged, so the weights must not be saved or scored."""


class Halt(LamerError):
    """The run cannot go on, but its weights are good and are saved."""


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, or else its type, to quote in a message."""
    lines = str(error).strip().splitlines()
    line = lines[0] if lines else type(error).__name__
    return line.rstrip(".")


@contextlib.contextmanager
def blamed(entry: str, section: str = "env") -> Iterator[None]:
    """Turns what an environment or a plug-in raises into a `LamerError` that says where.

    `entry` names the user's code, and `section` is the part of the config that sets it up.
    """
    try:
        yield
    except LamerError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if type(error) is ValueError and "envs_jax" in frames[-1].filename:
            raise LamerError(f"In {section}: {error}") from None
        libraries = (str(Path(__file__).parent), *sysconfig.get_paths().values())
        user_frames = [frame for frame in frames if not frame.filename.startswith(libraries)]
        where = user_frames[-1] if user_frames else frames[-1]
        fix = "Fix that code, or check env.args" if section == "env" else "Check that line"
        raise LamerError(
            f"{entry} raised {type(error).__name__} in {where.filename}, line {where.lineno}: "
            f"{first_line(error)}. {fix}."
        ) from error


def printable(text: str) -> str:
    """Escapes what a terminal would obey or a page would hide, so that text stays text."""

    def escape(match: re.Match) -> str:
        character = match[0]
        # These are control and format characters, surrogates, and line and paragraph separators.
        unsafe = unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        return character.encode("unicode_escape").decode() if unsafe else character

    return re.sub(r"[^\n -~]", escape, text)


def exhausted(error: Exception) -> bool:
    """Returns whether `error` says that a device has run out of memory.

    TensorStore uses the same error code for a full disk, so errors about writing do not count.
    """
    text = first_line(error).lower()
    return ("resource_exhausted" in text or "out of memory" in text) and "writing" not in text
