"""A study's files. Each process makes every call, and the first one reads and writes."""

import json
import os
import uuid
from collections.abc import Mapping
from typing import Any

from etils import epath

from lamer_jax.distributed.hosts import on_leader
from lamer_jax.storage.workdir import Workdir


@on_leader
def of_run(workdir: Workdir) -> dict[str, Any]:
    """What a study needs of it. `rows` are the evaluated ones, and the rest is of the last."""
    rows = [row for row in workdir.rows() if "eval/pass@1" in row]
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
    """Its JSON, or None if it is not there or a kill has cut it short."""
    try:
        return json.loads(epath.Path(file).read_bytes())
    except (FileNotFoundError, ValueError):
        return None


@on_leader
def write(folder: str | os.PathLike, files: Mapping[str, bytes]) -> None:
    """Replaces each whole, as the shards of a study may read it or write it meanwhile."""
    epath.Path(folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        partial = epath.Path(folder, f".{uuid.uuid4()}.partial")
        try:
            partial.write_bytes(content)
            partial.replace(epath.Path(folder, name))
        finally:
            partial.unlink(missing_ok=True)
