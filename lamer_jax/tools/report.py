"""`lamer report`: an HTML page about some runs."""

import os
from collections.abc import Sequence
from pathlib import Path

from lamer_jax.errors import LamerError
from lamer_jax.storage.report_page import MAX_RUNS, page
from lamer_jax.storage.workdir import find_workdirs


def report(
    workdirs: str | os.PathLike | Sequence[str | os.PathLike],
    out: str | os.PathLike = "report.html",
) -> Path:
    """Writes one HTML page about the runs, which may still be training. Returns its path.

    A folder that is not a workdir, such as a study's, stands for the workdirs in it.
    """
    runs = find_workdirs(workdirs)
    if len(runs) > MAX_RUNS:
        raise LamerError(f"A report holds up to {MAX_RUNS} runs, and not {len(runs)}. Name fewer.")
    file = Path(out).expanduser()
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir() or not file.parent.is_dir():
        raise LamerError(f"Cannot write {out}. Name an .html file, in a folder that exists.")
    if file.exists() and b"lamer-jax" not in file.read_bytes():
        raise LamerError(f"{out} exists already, and is no report. Name another file.")
    file.write_bytes(page(runs).encode())
    return file
