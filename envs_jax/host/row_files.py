"""Reads a dataset's rows from a JSONL, CSV or Parquet file, or through Hugging Face."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

MAX_BYTES = 2**31
SPLITS = ("train", "validation", "test")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 2**16  # characters from the start of a CSV file
_RESERVED_COLUMNS = ("id", "kind", "split", "choices")  # An empty one counts as absent.


class Found(NamedTuple):
    """A row as it was read, before any check."""

    fields: Any
    origin: str  # where it stands, for messages
    place: str  # its id, unless it has one


def of_file(path: str, question: str) -> Iterator[Found]:
    """Yields the rows of a file. Its suffix gives the format, and any unknown one is JSONL."""
    _check_size(path, os.path.getsize(path))
    suffix = Path(path).suffix.lower()
    try:
        if suffix == ".parquet":
            yield from _of_parquet(path)
        elif suffix in (".csv", ".tsv"):
            yield from _of_csv(path, question)
        else:
            yield from _of_jsonl(path)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8. Save it with the UTF-8 encoding.") from None


def of_hugging_face(name: str, options: dict[str, Any], version: int) -> Iterator[Found]:
    """Yields the rows of `datasets.load_dataset(name, **options)`. See `Dataset` for `version`."""
    try:
        import datasets
    except ImportError:
        raise ValueError(
            "A Hugging Face dataset needs the extra `datasets`. Install it with: pip install "
            "datasets"
        ) from None
    try:
        parts = _parts(datasets.load_dataset(name, **options))
        first = next(iter(parts.values()))
        if version > 1 and first.info.builder_name == "csv" and "features" not in options:
            # By default, the CSV reader turns 007 into 7, and NA into a missing value.
            text = datasets.Features(dict.fromkeys(first.features, datasets.Value("string")))
            as_text = {"features": text, "na_filter": False}
            parts = _parts(datasets.load_dataset(name, **as_text | options))
    except Exception as error:  # The hub's and the formats' libraries raise many kinds.
        cause = " ".join(str(error).split())[:300]
        raise ValueError(f"Cannot load {name}: {cause} Check env.id and env.args.") from None
    dates = [column for column, feature in first.features.items() if _is_date(feature)]
    if version > 1 and name == "json" and dates:
        raise ValueError(
            f"Hugging Face's reader would turn the text in the column {dates[0]!r} into dates. "
            "Give the file as env.data instead."
        )
    others = sorted(parts.keys() - {*SPLITS})
    if len(parts) > 1 and others:
        raise ValueError(
            f"{name} has the split {others[0]!r}, which is not train, validation or test. Say in "
            f"env.args which splits to use, for example {{split: {{train: train, test: "
            f"{others[0]}}}}}."
        )
    for split, part in parts.items():
        is_csv = version > 1 and part.info.builder_name == "csv"
        held_out = None
        if version > 1 and len(parts) == 1:
            held_out = _held_out_split(split) or _held_out_split(str(part.split))
        for number, fields in enumerate(part):
            origin = f"{name}, row {number} of {split}"
            if is_csv:
                fields = _parse_reserved_columns(fields, origin)
            if len(parts) > 1:
                fields["split"] = split
                if fields.get("id") is not None:  # Each split may count from 0.
                    fields["id"] = f"{split}/{fields['id']}"
            elif held_out:
                fields["split"] = held_out
            yield Found(fields, origin, f"{split}/{number}")


def _parts(loaded: Any) -> dict[str, Any]:
    """Returns what `load_dataset` has loaded by split. A lone part counts as `train`."""
    return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}


def _held_out_split(name: str) -> str | None:
    """Returns the held-out split that a name such as `test[:100]` or `dev` stands for, if any."""
    words = re.findall("[a-z]+", name.lower())
    if "train" in words:
        return None
    if any(word.startswith(("test", "eval")) for word in words):
        return "test"
    if any(word.startswith(("val", "dev")) for word in words):
        return "validation"
    return None


def _is_date(feature: Any) -> bool:
    return str(getattr(feature, "dtype", "")).startswith("timestamp")


def _of_jsonl(path: str) -> Iterator[Found]:
    with open(path, encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                fields = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise ValueError(
                    f"{path}, line {number}, is not JSON: {getattr(error, 'msg', error)}. Write "
                    "one JSON object on each line."
                ) from None
            yield Found(fields, f"{path}, line {number}", str(number))


def _of_parquet(path: str) -> Iterator[Found]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            number = size = 0
            for batch in file.iter_batches(batch_size=256):
                size += batch.nbytes
                _check_size(path, size)
                for fields in batch.to_pylist():
                    number += 1
                    yield Found(fields, f"{path}, row {number}", str(number))
    except pa.ArrowException as error:
        raise ValueError(f"{path} is no Parquet file, or is damaged: {error}") from None


def _of_csv(path: str, question: str) -> Iterator[Found]:
    """Yields the rows of a CSV file, with every cell as text.

    Lines above the header, such as a title, are skipped.
    """
    import pyarrow as pa
    import pyarrow.csv

    text = Path(path).read_text(encoding="utf-8-sig")
    start, separator, raw_names = _header(text, question, path)
    names = [name.strip() for name in raw_names]
    is_spaced = len(names) > 1 and all(name.startswith(" ") for name in raw_names[1:])
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(text[start:].encode() + b"\n"),
            pyarrow.csv.ReadOptions(column_names=names, block_size=min(len(text) * 4, 2**30)),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowException as error:
        raise ValueError(
            f"Cannot read {path}: {str(error)[:200]}. Put cells that hold {separator!r} in quotes."
        ) from None
    rows = (fields for fields in table.to_pylist() if "".join(fields.values()).strip())
    for number, fields in enumerate(rows, 1):
        origin = f"{path}, row {number}"
        fields.pop("", None)  # A spreadsheet's unused columns have no name.
        if is_spaced:  # The header shows that a space follows each separator.
            fields = {name: cell.removeprefix(" ") for name, cell in fields.items()}
        yield Found(_parse_reserved_columns(fields, origin), origin, str(number))


def _header(text: str, question: str, path: str) -> tuple[int, str, list[str]]:
    """Finds the header, which is the line that names the column `question`.

    Returns the offset of its end in `text`, its separator, and its names with their spaces.
    """
    end = 0
    for line in text[:_HEADER_WITHIN].split("\n"):
        end += len(line) + 1
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            names = next(csv.reader([line], delimiter=separator), [])
            named = [name.strip() for name in names if name.strip()]
            if question in named:
                if len(set(named)) < len(named):
                    raise ValueError(
                        f"{path} has two columns of one name. Give each column its own name."
                    )
                return end, separator, names
    raise ValueError(
        f"{path} has no column {question!r}. The spelling must match exactly. Put the names of the "
        "columns in the first line, or set env.question to the column that the agent should see."
    )


def _parse_reserved_columns(fields: dict[str, Any], origin: str) -> dict[str, Any]:
    """Returns a CSV row without its empty reserved cells, and with `choices` parsed as JSON."""
    fields = {name: cell for name, cell in fields.items() if cell or name not in _RESERVED_COLUMNS}
    if isinstance(fields.get("choices"), str):
        try:
            fields["choices"] = json.loads(fields["choices"])
        except (ValueError, RecursionError):
            raise ValueError(
                f"{origin}: the field choices is not valid JSON. Write it as a JSON list, such as "
                '["yes", "no"].'
            ) from None
    return fields


def _check_size(path: str, size: int) -> None:
    """Raises a `ValueError` if `size`, in bytes, is over the limit for a dataset."""
    if size > MAX_BYTES:
        raise ValueError(f"{path} holds over 2 GiB, the limit for a dataset. Use a part of it.")
