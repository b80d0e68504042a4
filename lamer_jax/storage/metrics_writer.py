"""What a run writes beside its checkpoints. Only the metrics and the trials are worth a stop."""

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
    """For the process that writes. A logger is opened by the first figures that it gets."""

    def __init__(self, workdir: Workdir, config: LogConfig) -> None:
        self._workdir, self._config = workdir, config
        self._open: dict[str, loggers.Logger] = {}
        self._failed: set[str] = set()
        self._unreported, self._next_report = False, 0.0

    def log(self, row: dict[str, Any]) -> None:
        self._workdir.log(row)
        self._copy(row, first_step=row["step"])

    def amend(self, step: int, figures: dict[str, Any]) -> None:
        """Adds to the last row, which is that of `step`."""
        self._workdir.amend(figures)
        self._copy({"step": step} | figures, first_step=step + 1)

    def report(self, final: bool) -> None:
        """Unless it is `final`, only so often that it takes little of the time."""
        start = time.monotonic()
        if self._config.report and self._unreported and (final or start > self._next_report):
            with self._guarded("The report"):
                from lamer_jax.storage.report_page import page

                self._workdir.write(self._workdir.path / "report.html", page([self._workdir]))
                self._unreported = False
            self._next_report = start + (time.monotonic() - start) / _REPORT_SHARE

    def close(self) -> None:
        while self._open:
            name, logger = self._open.popitem()
            with self._guarded(name):
                logger.close()

    def _copy(self, row: dict[str, Any], first_step: int) -> None:
        self._unreported = True
        figures = {
            k: v for k, v in row.items() if k != "step" and v is not None and math.isfinite(v)
        }
        for name, kind in loggers.chosen(self._config).items():
            if name not in self._failed:
                with self._guarded(name):
                    if name not in self._open:
                        self._open[name] = kind(self._workdir, self._config, first_step)
                    self._open[name].log(row["step"], figures)

    @contextlib.contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A logger's library can raise anything.
            if name not in self._failed:
                cause = first_line(error)[:300]
                text = f"{name} failed: {cause}. The run goes on, and metrics.jsonl has it all."
                console.say(text)
            self._failed.add(name)
