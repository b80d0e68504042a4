"""Tables on a disk: an evaluation's trials as Parquet, and the metrics of many workdirs."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from lamer_jax.config.overrides import flatten
from lamer_jax.errors import LamerError, first_line
from lamer_jax.storage.results import write
from lamer_jax.storage.workdir import Workdir, find_workdirs

TABLE_VERSION = 1
_METADATA_KEY = b"lamer_jax"


class Evaluation(NamedTuple):
    """An evaluation's table of trials, and what a Parquet file keeps beside them."""

    trials: pa.Table
    settings: dict[str, Any]
    digests: dict[str, str]
    metrics: dict[str, Any]

    def write(self, out: str | os.PathLike) -> None:
        """Writes a Parquet file of the trials, with the other fields in its metadata."""
        metadata = {"version": TABLE_VERSION} | self._asdict() | {"trials": None}
        table = self.trials.replace_schema_metadata({_METADATA_KEY: json.dumps(metadata)})
        content = io.BytesIO()
        pq.write_table(table, content)
        path = Workdir(out).path
        write(path.parent, {path.name: content.getvalue()})

    @classmethod
    def read(cls, file: str | os.PathLike) -> "Evaluation":
        """Returns the evaluation in a file that `write` has made."""
        try:
            with epath.Path(file).expanduser().open("rb") as stream:
                table = pq.ParquetFile(stream).read(use_threads=False)
            metadata = json.loads(table.schema.metadata[_METADATA_KEY])
        except (OSError, pa.ArrowException, LookupError, TypeError, ValueError) as error:
            cause = first_line(error) if isinstance(error, OSError) else "it is not one of ours"
            raise LamerError(
                f"Cannot read {file}: {cause}. Give a Parquet file that `lamer eval --out` has "
                "written."
            ) from None
        if metadata["version"] > TABLE_VERSION:
            raise LamerError(f"{file} was written by a later release. Upgrade lamer-jax.")
        return cls(table, metadata["settings"], metadata["digests"], metadata["metrics"])


def check_out(out: str | os.PathLike) -> None:
    """Raises an error unless `out` names a new Parquet file that can be written.

    Call it before the evaluation, which may take long.
    """
    path = Workdir(out).path
    if path.suffix.lower() != ".parquet" or path.is_dir():
        raise LamerError(f"Cannot save the trials to {out}. Name a file that ends in .parquet.")
    if path.exists():
        raise LamerError(f"{out} exists already. Name a new file, or delete that one first.")
    ancestors = (*path.parents, path.parent)
    folder = next(ancestor for ancestor in ancestors if ancestor.exists())  # the nearest one
    if "://" not in str(folder) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise LamerError(
            f"Cannot write {out}, because {folder} is not a writable folder. Choose another path."
        )


def load_runs(workdirs: str | os.PathLike | Sequence[str | os.PathLike]) -> pa.Table:
    """Loads the configs and metrics of several runs into one `pyarrow.Table`.

    `workdirs` names workdirs, or folders of workdirs. The table has one row for each run and step.
    Its columns are `workdir`, every key of the config, `step` and every metric. No model is built.
    """
    return pa.concat_tables(_runs(find_workdirs(workdirs)), promote_options="permissive")


def _runs(workdirs: Sequence[Workdir]) -> Iterator[pa.Table]:
    """Yields the table of each run, with its settings repeated in every row."""
    for workdir in workdirs:
        settings = {"workdir": str(workdir.path)} | flatten(workdir.config())
        rows = workdir.rows()
        names = dict.fromkeys(["step", *(name for row in rows for name in row)])
        columns = {key: pa.repeat(value, len(rows)) for key, value in settings.items()}
        yield pa.table(columns | {name: [row.get(name) for row in rows] for name in names})
