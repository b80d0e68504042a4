"""Notices a run that learns nothing, or that has diverged."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lamer_jax.errors import Diverged
from lamer_jax.view.metric_names import having, of_environment

_LARGEST_WEIGHT = 65_504  # float16's limit, far above any weight of a working model
_FUTILE_STEPS = 3  # in a row, in which every gradient was NaN or infinite
_PATIENCE = 10  # steps with no advantage before the first warning


def check_weights(largest: float, when: str, rate: str = "optim.learning_rate") -> None:
    """Raises `Diverged` if the largest weight is too large, or NaN.

    The message says `when` that happened, and names `rate` as the setting to lower.
    """
    if not largest < _LARGEST_WEIGHT:
        raise Diverged(
            f"The run has diverged {when}: its largest weight is {largest:.3g}. Lower {rate}, and "
            "start in another workdir."
        )


class Health:
    """Follows a run's metrics, to warn if it learns nothing and to stop it if it diverges."""

    def __init__(self, last_step: int, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        """`rows` are the metrics that a resumed run has logged so far."""
        self._patience = min(_PATIENCE, max(last_step, 1))
        # Both count steps in a row: with no advantage, by environment, and with no finite gradient.
        self._idle = collections.Counter[str]()
        self._futile = 0
        for row in rows:
            self._count(row)

    @property
    def learning(self) -> bool:
        """Whether the latest step had a finite gradient.

        Weights that gave none must not push a good checkpoint out.
        """
        return not self._futile

    def check(self, row: Mapping[str, Any]) -> Iterator[str]:
        """Takes a step's row. Yields what the user should know, or raises `Diverged`."""
        self._count(row)
        step = row["step"]
        skipped = row.get("train/skipped_updates")
        if skipped:
            yield f"step {step}: skipped {skipped} update(s) with a non-finite gradient"
        check_weights(row["train/largest_weight"], f"at step {step}")
        if self._futile >= _FUTILE_STEPS:
            raise Diverged(
                f"The run has diverged: no gradient has been finite since step "
                f"{step - self._futile + 1}. Lower optim.learning_rate or fix the advantages, and "
                "start in another workdir."
            )
        (name,) = having(row, "train/zero_advantage")
        idle = self._idle[name]
        # The warning is repeated each time the streak has grown tenfold.
        if idle not in [self._patience * 10**n for n in range(8)]:
            return
        row = of_environment(row, name)
        if row.get("train/pass@1") == 1:
            cause = "every trial is won at once. Use harder tasks"
        elif row["train/reward"] == 0:
            cause = "no trial earns a reward. Try shaped rewards, easier tasks or a warm start"
        else:
            cause = (
                "the trials of each task all score alike. Raise the temperature or the entropy "
                "bonus"
            )
        where = f" in {name}" if name else ""
        yield (
            f"step {step}: every advantage{where} has been 0 for {idle} "
            f"step(s), so the rewards teach nothing: {cause}."
        )

    def _count(self, row: Mapping[str, Any]) -> None:
        """Extends or ends the streaks of steps with no advantage and with no finite gradient."""
        for name in having(row, "train/zero_advantage"):
            if of_environment(row, name)["train/zero_advantage"] == 1:
                self._idle[name] += 1
            else:
                self._idle[name] = 0
        if row.get("train/skipped_updates") and not _is_number(row["train/grad_norm"]):
            self._futile += 1
        else:
            self._futile = 0


def _is_number(value: float | None) -> bool:
    """Returns whether a value is neither None nor NaN."""
    return value is not None and value == value
