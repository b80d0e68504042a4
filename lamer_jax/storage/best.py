"""Which checkpoint is the best. That follows from the metrics, so a resumed run knows it too."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from lamer_jax.config import CheckpointConfig
from lamer_jax.config.keys import suggest
from lamer_jax.errors import LamerError


class Best:
    """Tracks each step's score in the metric `checkpoint.best`, beginning with those in `rows`."""

    def __init__(self, config: CheckpointConfig, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self._metric = config.best
        self._sign = 1 if config.best_mode == "max" else -1
        self._scores: dict[int, float] = {}
        for row in rows:
            self.note(row)

    def check(self, evaluation: Mapping[str, Any]) -> None:
        """Raises an error if `checkpoint.best` is set, but is not among an evaluation's metrics."""
        if self._metric and self._metric not in evaluation:
            hint = suggest(self._metric, list(evaluation), cutoff=0)
            raise LamerError(
                f"checkpoint.best is {self._metric}, which is not a metric of this run's "
                f"evaluation.{hint}"
            )

    def note(self, row: Mapping[str, Any]) -> None:
        """Records the score in a row of metrics, if the row has a finite one."""
        value = row.get(self._metric or "")
        if value is not None and math.isfinite(value):
            self._scores[row["step"]] = self._sign * value

    def among(self, steps: Iterable[int]) -> int | None:
        """Returns the best of `steps`, the earliest in a tie, or None if none has a score."""
        scored = sorted(self._scores.keys() & set(steps))
        return max(scored, key=lambda step: self._scores[step], default=None)
