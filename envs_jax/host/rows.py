"""Checks a dataset's rows, once in each process, and splits them."""

import functools
import hashlib
import json
import math
import os
import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np

from envs_jax import splits
from envs_jax.host import row_files
from envs_jax.host.row_files import SPLITS

MAX_ROWS = 2**22
MAX_KINDS = 64


class Source(NamedTuple):
    """Where the rows are, and how they are read. See `Dataset`."""

    data: str | None
    name: str | None
    options: str  # for `load_dataset`, as JSON
    question: str
    group_by: str | None
    version: int

    def __str__(self) -> str:
        return str(self.data or self.name)


class Row(NamedTuple):
    """One checked row of a dataset."""

    fields: dict[str, Any]
    origin: str  # for messages
    id: str


class Rows(NamedTuple):
    """A dataset's checked rows, with their splits, groups, kinds and digest."""

    rows: list[Row]
    splits: dict[Any, list[int]]  # the indices of each split's rows
    groups: np.ndarray  # uint64[rows]: equal for rows that are the same task, in any dataset
    kinds: list[str]
    digest: str


def load(source: Source) -> Rows:
    """Returns the source's rows. A file is read again only if it has changed."""
    try:
        file_status = None
        if source.data:
            status = os.stat(source.data)
            file_status = (status.st_size, status.st_mtime_ns)
        return _load(source, file_status)
    except OSError as error:
        raise ValueError(
            f"Cannot read {source}: {error.strerror or error}. Give a JSONL, CSV or Parquet file."
        ) from None


def check(fields: Any, question: str, origin: str) -> None:
    """Raises a `ValueError` that names `origin` unless `fields` is a row."""
    if not isinstance(fields, dict):
        raise ValueError(
            f"{origin} is no row, because it is not a JSON object. Write one JSON object on each "
            "line."
        )
    try:
        shown = question_text(fields.get(question))
    except ValueError as error:
        raise ValueError(f"{origin}: under {question!r}, {error}") from None
    if not shown.strip():
        raise ValueError(
            f"{origin} has no text under {question!r}. Add that field, or set env.question to one "
            f"of the row's fields: {', '.join(fields)}."
        )
    choices, kind = fields.get("choices"), fields.get("kind")
    if choices is not None and not (
        isinstance(choices, list) and all(type(choice) in (str, int) for choice in choices)
    ):
        raise ValueError(
            f"{origin}: choices must be a list of the legal answers, each a string or an integer. "
            "Fix that row."
        )
    if kind is not None and not re.fullmatch(r"[^/@\n]{1,60}", str(kind)):
        raise ValueError(
            f"{origin}: the field kind must have 1 to 60 characters, and no / or @. Change its "
            "value."
        )
    if fields.get("split") not in (None, *SPLITS):
        raise ValueError(
            f"{origin} has the split {fields['split']!r:.40}. Use one of {', '.join(SPLITS)}."
        )


def question_text(value: Any) -> str:
    """Returns what the agent is shown of a text, a number or a list of chat messages.

    Any other value gives an empty text.
    """
    if type(value) is float and not math.isfinite(value):
        raise ValueError(f"the value is {value}, which is not a question. Fix or remove that row.")
    if type(value) in (str, int, float):
        return str(value)
    if not isinstance(value, list):
        return ""
    messages = [_message(message) for message in value]
    if all(role in ("system", "user") for role, _ in messages):
        return "\n\n".join(content for _, content in messages)
    return "\n\n".join(f"{role.capitalize()}: {content}" for role, content in messages)


def kind(fields: dict[str, Any]) -> str:
    """Returns a row's kind, which is `other` if the row names none."""
    return "other" if fields.get("kind") is None else str(fields["kind"])


def _message(message: Any) -> tuple[str, str]:
    """Returns the role and the text of a chat message, whose content may be a list of parts."""
    role = content = None
    if isinstance(message, dict):
        role, content = message.get("role"), message.get("content")
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        content = None if None in parts else "\n".join(map(str, parts))
    if not (isinstance(role, str) and isinstance(content, str)):
        raise ValueError(
            "a list must hold chat messages. Give each message a role, and a text as its content."
        )
    return role, content


@functools.lru_cache(32)
def _load(source: Source, file_status: Any) -> Rows:
    """Reads, checks and splits the rows. `file_status` serves only as a key of the cache."""
    if source.data:
        raw_rows = row_files.of_file(source.data, source.question)
    else:
        raw_rows = row_files.of_hugging_face(
            str(source), json.loads(source.options), source.version
        )
    rows: list[Row] = []
    origins: dict[str, str] = {}  # by id
    content = hashlib.sha256()
    for fields, origin, place in raw_rows:
        if len(rows) == MAX_ROWS:
            raise ValueError(
                f"{source} has over {MAX_ROWS:,} rows, which is the limit. Use a part of it."
            )
        check(fields, source.question, origin)
        row = Row(fields, origin, place if fields.get("id") is None else str(fields["id"]))
        if origins.setdefault(row.id, origin) != origin:
            raise ValueError(
                f"{origin} has the id {row.id!r:.60}, as has {origins[row.id]}. Give each row its "
                "own id."
            )
        rows.append(row)
        content.update(_as_json(fields))
    if not rows:
        raise ValueError(f"{source} holds no row. Give a file with at least one row.")
    has_kinds = any(row.fields.get("kind") is not None for row in rows)
    kinds = sorted({kind(row.fields) for row in rows}) if has_kinds else []
    if len(kinds) > MAX_KINDS:
        raise ValueError(
            f"{source} has over {MAX_KINDS} different values in the field kind, and each kind gets "
            "its own metrics. Use fewer values, or rename that field."
        )
    groups = np.array([_hash(_group(row, source)) for row in rows], np.uint64)
    return Rows(rows, _split(rows, groups, source.version), groups, kinds, content.hexdigest())


def _group(row: Row, source: Source) -> bytes:
    """Returns what rows that are the same task have in common."""
    if source.group_by is None:
        text = question_text(row.fields[source.question])
        return _as_json(" ".join(unicodedata.normalize("NFC", text).casefold().split()))
    if row.fields.get(source.group_by) is None:
        raise ValueError(
            f"{row.origin} lacks the field {source.group_by!r}, which env.group_by names. Add the "
            "field, or change env.group_by."
        )
    return _as_json(row.fields[source.group_by])


def _split(rows: list[Row], groups: np.ndarray, version: int) -> dict[Any, list[int]]:
    """Returns the indices of each split's rows, given the hash of each row's group, uint64[rows].

    A held-out split that no row names is taken from the training rows, by their groups. From
    version 2, a training row whose group is also held out is in no split but `all`, and neither is
    a validation row whose group is in `test`.
    """
    named = [row.fields.get("split") for row in rows]
    if any(named) and not all(named):
        raise ValueError(
            f"{rows[named.index(None)].origin} has no split, but other rows do. Give a split to "
            "every row, or to none."
        )
    labels = np.array([name or "train" for name in named], object)
    if version == 1:
        keys = (row.fields if row.fields.get("id") is None else row.id for row in rows)
        groups = np.array([_hash(_as_json(key)) for key in keys], np.uint64)
    else:
        for name, winner in (("train", "test"), ("train", "validation"), ("validation", "test")):
            overlaps = np.isin(groups, groups[labels == winner])
            labels[(labels == name) & overlaps] = "unused"
    train = np.flatnonzero(labels == "train")
    if len(train):
        hashes = (groups[train] >> np.uint64(32)).astype(np.uint32)
        for name, members in splits.partition(hashes).items():
            if name in ("validation", "test") and name not in named:
                labels[train[members]] = name
    indices = {name: np.flatnonzero(labels == name).tolist() for name in SPLITS}
    return indices | {"all": list(range(len(rows)))}


def _as_json(value: Any) -> bytes:
    """Returns `value` as JSON that is the same in every process.

    An object such as an image would print its memory address, so addresses are removed.
    """

    def as_text(other: Any) -> str:
        return re.sub(" at 0x[0-9A-Fa-f]+", "", str(other))

    return json.dumps(value, sort_keys=True, default=as_text).encode()


def _hash(content: bytes) -> int:
    """Returns the first 64 bits of the content's SHA-256."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
