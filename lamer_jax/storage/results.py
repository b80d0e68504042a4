"""A study's files. Each process makes every call, and the first one reads and writes."""

import json
import os
import uuid
from collections.abc import Mapping
from typing import Any

from etils import epath

from lamer_jax.distributed.hosts import on_leader
from lamer_jax.storage.workdir import Workdir
from lamer_jax.view.headline import is_evaluation


@on_leader
def of_run(workdir: Workdir) -> dict[str, Any]:
    """Returns what a study needs to know of a run.

    `rows` are the rows of the evaluated steps. `outcomes` and `saved` refer to the last of those
    steps.
    """
    rows = [row for row in workdir.rows() if is_evaluation(row)]
    last = rows[-1]["step"] if rows else -1
    return {
        "digests": workdir.digests() if workdir.config_file.exists() else {},
        "callback": workdir.config().train.callback if rows else None,
        "rows": rows,
        "outcomes": workdir.outcomes(last),
        "saved": (workdir.checkpoints / str(last)).exists(),
    }


@on_leader
def read(file: os.PathLike) -> Any:
    """Returns a file's JSON, or None if the file is missing or a kill has cut it short."""
    try:
        return json.loads(epath.Path(file).read_bytes())
    except (FileNotFoundError, ValueError):
        return None


@on_leader
def write(folder: str | os.PathLike, files: Mapping[str, bytes]) -> None:
    """Writes `files`, which maps names to contents, into a folder.

    Each file is replaced atomically, because other shards of a study may read or write it
    meanwhile.
    """
    epath.Path(folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        partial = epath.Path(folder, f".{uuid.uuid4()}.partial")
        try:
            partial.write_bytes(content)
            partial.replace(epath.Path(folder, name))
        finally:
            partial.unlink(missing_ok=True)
