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
    """Reads JSON punctuation and values from a file, through a buffer that is filled in chunks."""

    def __init__(self, file: io.TextIOBase) -> None:
        self._file = file
        self._text = ""
        self._at = 0  # where the text that is not yet consumed begins

    def _more(self) -> bool:
        """Drops the consumed text and reads another chunk. Returns false at the end of the file."""
        chunk = self._file.read(_CHUNK)
        self._text = self._text[self._at :] + chunk
        self._at = 0
        return bool(chunk)

    def peek(self) -> str:
        """Skips whitespace, and returns the next character, or "" at the end of the file."""
        while True:
            match = _NOT_SPACE.search(self._text, self._at)
            if match:
                self._at = match.start()
                return match.group()
            self._at = len(self._text)
            if not self._more():
                return ""

    def take(self, *expected: str) -> str:
        """Consumes and returns the next character, which must be one of `expected`.

        An empty string stands for the end of the file.
        """
        found = self.peek()
        if found not in expected:
            wanted = " or ".join(char or "the end" for char in expected)
            raise ValueError(f"found {found or 'the end'} in place of {wanted}")
        self._at += len(found)
        return found

    def value(self) -> Any:
        """Consumes and returns the next JSON value."""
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
    """Yields the key and the value of each entry in a JSON file.

    `brackets` is `{}` if the file holds an object, and `[]` if it holds a list, whose keys are the
    numbers from 1. Each value should be a list or an object.
    """
    opening, closing = tuple(brackets)
    count = 0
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
