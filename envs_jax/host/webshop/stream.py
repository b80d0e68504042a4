"""Reads a JSON list or object one entry at a time, so that a file may be larger than memory.

The streaming parsers on PyPI refuse the `NaN` that Python's `json` writes and the original reads.
"""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_ENTRY = 2**24  # characters
_CHUNK = 2**20
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_DECODER = json.JSONDecoder()


class _Reader:
    def __init__(self, file: io.TextIOBase) -> None:
        self._file, self._text, self._at = file, "", 0

    def _more(self) -> bool:
        chunk = self._file.read(_CHUNK)
        self._text, self._at = self._text[self._at :] + chunk, 0
        return bool(chunk)

    def peek(self) -> str:
        """The next character that is no space, or none at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._more():
                return ""
        self._at = found.start()
        return found.group()

    def take(self, *expected: str) -> str:
        if (found := self.peek()) not in expected:
            wanted = " or ".join(char or "the end" for char in expected)
            raise ValueError(f"found {found or 'the end'} in place of {wanted}")
        self._at += len(found)
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = _DECODER.raw_decode(self._text, self._at)
                return value
            except json.JSONDecodeError as error:
                if len(self._text) - self._at > MAX_ENTRY:
                    raise ValueError(f"no entry ends within {MAX_ENTRY:,} characters") from None
                if not self._more():
                    raise ValueError(error.msg.removesuffix(" at").lower()) from None


def entries(path: Path, brackets: str) -> Iterator[tuple[Any, Any]]:
    """Each key of an object (`{}`), or number from 1 in a list (`[]`), with its list or object."""
    count, (opening, closing) = 0, tuple(brackets)
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            reader = _Reader(io.TextIOWrapper(raw, encoding))
            reader.take(opening)
            while reader.peek() != closing:
                key: Any = count + 1
                if count:
                    reader.take(",")
                if opening == "{":
                    key = reader.value()
                    reader.take(":")
                yield key, reader.value()
                count += 1
            reader.take(closing)
            reader.take("")
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        kind = "object" if opening == "{" else "list"
        raise ValueError(
            f"{path} is not a whole JSON {kind}: after {count:,} entries, {error}. It may be cut "
            "short, or be another file. Download it again (docs/webshop.md)."
        ) from None
