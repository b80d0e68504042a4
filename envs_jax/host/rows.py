"""Reads a dataset, once in each process, and splits its rows."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from envs_jax import splits

MAX_ROWS, MAX_BYTES, MAX_KINDS = 2**22, 2**31, 64
_SPLITS = ("train", "validation", "test")


class Row(NamedTuple):
    fields: dict[str, Any]
    origin: str  # for messages
    id: str


class Rows(NamedTuple):
    rows: list[Row]
    splits: dict[Any, list[int]]  # the places of each one's rows
    kinds: list[str]
    digest: str


def load(data: str | None, name: str | None, question: str, options: dict[str, Any]) -> Rows:
    """The JSONL file `data`, or what `datasets.load_dataset(name, **options)` gives."""
    try:
        version = data and (os.stat(data).st_size, os.stat(data).st_mtime_ns)
        return _load(data, name, question, json.dumps(options), version)
    except OSError as error:
        raise ValueError(f"Cannot read {data}: {error.strerror}. Give a JSONL file.") from None


def check(fields: Any, question: str, origin: str) -> None:
    if not isinstance(fields, dict):
        raise ValueError(f"{origin} is no row. Write one JSON object on each line.")
    if type(fields.get(question)) not in (str, int, float) or not str(fields[question]).strip():
        raise ValueError(
            f"{origin} has no text under {question!r}. Add it, or set env.question to one of its "
            f"fields: {', '.join(fields)}."
        )
    choices, kind = fields.get("choices"), fields.get("kind")
    if choices is not None and not (
        isinstance(choices, list) and all(type(each) in (str, int) for each in choices)
    ):
        raise ValueError(f"{origin}: choices must be a list of the legal answers. Mend it.")
    if kind is not None and not re.fullmatch(r"[^/@\n]{1,60}", str(kind)):
        raise ValueError(f"{origin}: a kind has 1 to 60 characters, and no / or @. Rename it.")
    if fields.get("split") not in (None, *_SPLITS):
        raise ValueError(
            f"{origin} has the split {fields['split']!r:.40}. Use {', '.join(_SPLITS)}."
        )


def kind(fields: dict[str, Any]) -> str:
    return "other" if fields.get("kind") is None else str(fields["kind"])


@functools.lru_cache(32)
def _load(data: str | None, name: str | None, question: str, options: str, version: Any) -> Rows:
    rows, hashes, origins, content = list[Row](), [], dict[str, str](), hashlib.sha256()
    for fields, origin, place in _lines(data) if data else _loaded(str(name), json.loads(options)):
        if len(rows) == MAX_ROWS:
            raise ValueError(f"{data or name} has over {MAX_ROWS:,} rows. Use a part of it.")
        check(fields, question, origin)
        own = fields.get("id")
        rows.append(row := Row(fields, origin, place if own is None else str(own)))
        if origins.setdefault(row.id, origin) != origin:
            raise ValueError(
                f"{origin} has the id {row.id!r:.60}, as has {origins[row.id]}. Mend it."
            )
        content.update(text := json.dumps(fields, sort_keys=True, default=str).encode())
        key = text if own is None else json.dumps(row.id).encode()
        hashes.append(int.from_bytes(hashlib.sha256(key).digest()[:4]))
    if not rows:
        raise ValueError(f"{data or name} holds no row. Write one JSON object on each line.")
    has_kinds = any(row.fields.get("kind") is not None for row in rows)
    if len(kinds := sorted({kind(row.fields) for row in rows} if has_kinds else ())) > MAX_KINDS:
        raise ValueError(f"{data or name} has over {MAX_KINDS} values of kind. Rename that field.")
    return Rows(rows, _split(rows, np.array(hashes, np.uint32)), kinds, content.hexdigest())


def _split(rows: list[Row], hashes: np.ndarray) -> dict[Any, list[int]]:
    """A held-out split that no row names is taken from the training rows, by their hashes."""
    named = [row.fields.get("split") for row in rows]
    if any(named) and not all(named):
        raise ValueError(f"{rows[named.index(None)].origin} has no split, as others have. Add one.")
    labels = np.array([name or "train" for name in named], object)
    train = np.flatnonzero(labels == "train")
    for name, members in splits.partition(hashes[train]).items() if len(train) else ():
        if name in _SPLITS[1:] and name not in named:
            labels[train[members]] = name
    found = {name: np.flatnonzero(labels == name).tolist() for name in _SPLITS}
    return found | {"all": list(range(len(rows)))}


def _lines(path: str) -> Iterator[tuple[Any, str, str]]:
    """Each row, where it stands, and its id unless it has one."""
    if os.path.getsize(path) > MAX_BYTES:
        raise ValueError(f"{path} is over 2 GiB, the limit for a dataset. Use a part of it.")
    with open(path, encoding="utf-8-sig") as lines:
        try:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield json.loads(line), f"{path}, line {number}", str(number)
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8. Save it as that.") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{path}, line {number}, is not JSON: {getattr(error, 'msg', error)}. Write one "
                "object on each line."
            ) from None


def _loaded(name: str, options: dict[str, Any]) -> Iterator[tuple[Any, str, str]]:
    try:
        import datasets
    except ImportError:
        raise ValueError("A Hugging Face dataset needs the extra `datasets`. Install it.") from None
    try:
        found = datasets.load_dataset(name, **options)
    except Exception as error:  # The hub's and the formats' libraries raise many kinds.
        cause = " ".join(str(error).split())[:300]
        raise ValueError(f"Cannot load {name}: {cause} Check env.id and env.args.") from None
    parts = dict(found) if isinstance(found, dict) else {"train": found}
    if len(parts) > 1 and (others := sorted(parts.keys() - {*_SPLITS})):
        raise ValueError(
            f"{name} has the split {others[0]!r}. Choose which to use in env.args, like "
            f"{{split: {{train: train, test: {others[0]}}}}}."
        )
    for split, part in parts.items():
        for number, fields in enumerate(part):
            own = {"split": split} if len(parts) > 1 else {}
            if own and fields.get("id") is not None:  # Each split may count from 0.
                own["id"] = f"{split}/{fields['id']}"
            yield fields | own, f"{name}, row {number} of {split}", f"{split}/{number}"
