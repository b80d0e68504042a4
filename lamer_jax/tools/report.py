"""`lamer report`."""

import os
from collections.abc import Sequence
from pathlib import Path

from lamer_jax.errors import LamerError
from lamer_jax.storage.report_page import page
from lamer_jax.storage.workdir import Workdir
from lamer_jax.view.curves import MAX_RUNS


def report(
    workdirs: str | os.PathLike | Sequence[str | os.PathLike],
    out: str | os.PathLike = "report.html",
) -> Path:
    """Writes the curves and logged trials of the runs, which may still be training, to `out`."""
    given = [workdirs] if isinstance(workdirs, str | os.PathLike) else list(workdirs)
    if not 0 < len(given) <= MAX_RUNS:
        raise LamerError(f"A report holds 1 to {MAX_RUNS} runs. Name that many workdirs.")
    file = Path(out).expanduser()
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir() or not file.parent.is_dir():
        raise LamerError(f"Cannot write {out}. Name an .html file, in a folder that exists.")
    distinct = {workdir.absolute: workdir for workdir in map(Workdir, given)}
    file.write_bytes(page(list(distinct.values())).encode())
    return file
