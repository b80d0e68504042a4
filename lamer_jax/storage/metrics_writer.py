"""Writes a run's metrics, their copies for the loggers, and its report.

Only the metrics and the trials are worth stopping a run for. A failed logger or report is not.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from lamer_jax import console
from lamer_jax.config import LogConfig
from lamer_jax.errors import first_line
from lamer_jax.storage import loggers
from lamer_jax.storage.workdir import Workdir

_REPORT_SHARE = 0.02  # of a run's time


class MetricsWriter:
    """Writes metrics to the workdir and to the loggers, on the one process that writes.

    A logger is opened when it gets its first figures.
    """

    def __init__(self, workdir: Workdir, config: LogConfig) -> None:
        self._workdir = workdir
        self._config = config
        self._open: dict[str, loggers.Logger] = {}
        self._failed: set[str] = set()
        self._unreported = False  # whether there are metrics that the report lacks
        self._next_report = 0.0  # by `time.monotonic`

    def log(self, row: dict[str, Any]) -> None:
        """Appends a step's row to the metrics, and copies it to the loggers."""
        self._workdir.log(row)
        self._copy(row, first_step=row["step"])

    def amend(self, step: int, figures: dict[str, Any]) -> None:
        """Adds `figures` to the last row, which is that of `step`."""
        self._workdir.amend(figures)
        self._copy({"step": step} | figures, first_step=step + 1)

    def report(self, final: bool) -> None:
        """Rewrites `report.html` if `log.report` is on and there are new metrics.

        Unless the report is `final`, it is written only so often that it takes little of the time.
        """
        start = time.monotonic()
        if self._config.report and self._unreported and (final or start > self._next_report):
            with self._guarded("The report"):
                from lamer_jax.storage.report_page import page

                self._workdir.write(self._workdir.path / "report.html", page([self._workdir]))
                self._unreported = False
            self._next_report = start + (time.monotonic() - start) / _REPORT_SHARE

    def close(self) -> None:
        """Closes the loggers. Later figures open them again."""
        while self._open:
            name, logger = self._open.popitem()
            with self._guarded(name):
                logger.close()

    def _copy(self, row: dict[str, Any], first_step: int) -> None:
        """Gives the finite figures of a row to each logger that has not failed."""
        self._unreported = True
        figures = {
            key: value
            for key, value in row.items()
            if key != "step" and value is not None and math.isfinite(value)
        }
        for name, kind in loggers.chosen(self._config).items():
            if name not in self._failed:
                with self._guarded(name):
                    if name not in self._open:
                        self._open[name] = kind(self._workdir, self._config, first_step)
                    self._open[name].log(row["step"], figures)

    @contextlib.contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        """Catches any error, marks `name` as failed, and tells the user the first time."""
        try:
            yield
        except Exception as error:  # A logger's library can raise anything.
            if name not in self._failed:
                cause = first_line(error)[:300]
                text = (
                    f"{name} failed: {cause}. The run continues, and every metric is still written "
                    "to metrics.jsonl."
                )
                console.say(text)
            self._failed.add(name)
