"""The one exception for faults that the user can mend, and how others' words are quoted."""

import contextlib
import re
import sysconfig
import traceback
import unicodedata
from collections.abc import Iterator
from pathlib import Path


class LamerError(Exception):
    """Bad input. The message names the cause and the mend, and is shown without a traceback."""

    def __init__(self, message: str = "") -> None:
        super().__init__(printable(message))  # It may quote a key, a path or a page.


class Diverged(LamerError):
    """The weights are of no use, and must not be saved or scored."""


class Halt(LamerError):
    """The run cannot go on, but its weights are good. They are saved."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


@contextlib.contextmanager
def blamed(entry: str, section: str = "env") -> Iterator[None]:
    """Turns what an environment or a plug-in raises into one line that says where."""
    try:
        yield
    except LamerError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if type(error) is ValueError and "envs_jax" in frames[-1].filename:
            raise LamerError(f"In {section}: {error}") from None
        libraries = (str(Path(__file__).parent), *sysconfig.get_paths().values())
        where = ([f for f in frames if not f.filename.startswith(libraries)] or frames)[-1]
        raise LamerError(
            f"{entry} raised {type(error).__name__} in {where.filename}, line {where.lineno}: "
            f"{first_line(error)}. Mend it{', or its env.args' * (section == 'env')}."
        ) from error


def printable(text: str) -> str:
    """Escapes what a terminal would obey or a page would hide, so that text stays text."""

    def shown(found: re.Match) -> str:
        unsafe = unicodedata.category(found[0]) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        return found[0].encode("unicode_escape").decode() if unsafe else found[0]

    return re.sub(r"[^\n -~]", shown, text)


def exhausted(error: Exception) -> bool:
    """Whether a device's memory has run out. TensorStore has the same code for a full disk."""
    text = first_line(error).lower()
    return ("resource_exhausted" in text or "out of memory" in text) and "writing" not in text
