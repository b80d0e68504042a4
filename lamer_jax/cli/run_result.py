"""Tells the user how a training run has ended."""

from collections.abc import Mapping
from typing import Any

from lamer_jax.config import Config
from lamer_jax.distributed import hosts
from lamer_jax.storage.workdir import Workdir
from lamer_jax.view import last_evaluation
from lamer_jax.view.headline import has_score


def show_result(config: Config, workdir: Workdir, last_row: Mapping[str, Any]) -> None:
    """Prints the last step's evaluation, if it has had one, and where the report is."""
    if not hosts.leads():
        return
    lines = []
    if has_score(last_row):
        lines += last_evaluation.describe(config, last_row, workdir.transcripts(last_row["step"]))
    report = workdir.path / "report.html"
    if report.exists():
        lines.append(f"The report is {report}")
    if lines:
        print("\n".join(lines))
