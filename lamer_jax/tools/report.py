"""`lamer report`: an HTML page about some runs."""

import os
from collections.abc import Sequence
from pathlib import Path

import pydantic

from lamer_jax.errors import LamerError
from lamer_jax.storage.report_page import MAX_RUNS, page
from lamer_jax.storage.workdir import Workdir, find_workdirs
from lamer_jax.view.comparison import SUFFIX, Comparison


def report(
    workdirs: str | os.PathLike | Sequence[str | os.PathLike],
    out: str | os.PathLike = "report.html",
) -> Path:
    """Writes an HTML report with the curves and trials of one or more runs.

    The runs may still be training. If you name a study's folder, the report begins with the
    results of the studies that have finished there.

    Args:
        workdirs: A folder, or a list of folders. If a folder is not itself a workdir, the report
            covers all workdirs inside it.
        out: The HTML file to write.

    Returns:
        The path of the report.
    """
    paths = [workdirs] if isinstance(workdirs, str | os.PathLike) else list(workdirs)
    runs = find_workdirs(paths)
    if len(runs) > MAX_RUNS:
        raise LamerError(
            f"A report holds up to {MAX_RUNS} runs, but you named {len(runs)}. Name fewer."
        )
    file = Path(out).expanduser()
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir() or not file.parent.is_dir():
        raise LamerError(f"Cannot write {out}. Name an .html file, in a folder that exists.")
    if file.exists() and b"lamer-jax" not in file.read_bytes():
        raise LamerError(f"{out} already exists and is not a report. Name another file.")
    file.write_bytes(page(runs, _comparisons(paths)).encode())
    return file


def _comparisons(paths: Sequence[str | os.PathLike]) -> list[Comparison]:
    """Returns the results that studies have stored in the given folders."""
    comparisons = []
    for folder in dict.fromkeys(Workdir(path).path for path in paths):
        for file in sorted(folder.glob(f"*{SUFFIX}")):
            try:
                comparisons.append(Comparison.model_validate_json(file.read_bytes()))
            except pydantic.ValidationError:
                raise LamerError(
                    f"{file} is damaged. Delete it, or run the study again to rewrite it."
                ) from None
    return comparisons
