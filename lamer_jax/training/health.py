"""Notices a run that learns nothing, or that has diverged."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lamer_jax.errors import Diverged
from lamer_jax.view.metric_names import having, of_environment

_LARGEST_WEIGHT = 65_504  # float16's limit, far above any weight of a working model
_FUTILE_STEPS = 3  # in a row, in which every gradient was NaN or infinite
_PATIENCE = 10  # steps with no advantage


def check_weights(largest: float, when: str, rate: str = "optim.learning_rate") -> None:
    if not largest < _LARGEST_WEIGHT:
        raise Diverged(
            f"The run has diverged {when}: its largest weight is {largest:.3g}. Lower {rate}, and "
            "start in another workdir."
        )


class Health:
    """Follows the rows of a run's metrics."""

    def __init__(self, last_step: int, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self._patience = min(_PATIENCE, max(last_step, 1))
        self._idle, self._futile = collections.Counter[str](), 0  # the first by environment
        for row in rows:
            self._count(row)

    @property
    def learning(self) -> bool:
        """If not, the weights gave no finite gradient, and must not push a good checkpoint out."""
        return not self._futile

    def check(self, row: Mapping[str, Any]) -> Iterator[str]:
        """Takes a step's row. Yields what the user should know, or raises `Diverged`."""
        self._count(row)
        step = row["step"]
        if skipped := row.get("train/skipped_updates"):
            yield f"step {step}: skipped {skipped} update(s) with a non-finite gradient"
        check_weights(row["train/largest_weight"], f"at step {step}")
        if self._futile >= _FUTILE_STEPS:
            raise Diverged(
                f"The run has diverged: no gradient has been finite since step "
                f"{step - self._futile + 1}. Lower optim.learning_rate or mend the advantages, and "
                "start in another workdir."
            )
        (name,) = having(row, "train/zero_advantage")
        if (idle := self._idle[name]) not in (self._patience * 10**n for n in range(8)):
            return
        row = of_environment(row, name)
        if row["train/pass@1"] == 1:
            cause = "every trial is won at once. Take harder tasks"
        elif row["train/reward"] == 0:
            cause = "no trial earns a reward. Try shaped rewards, easier tasks or a warm start"
        else:
            cause = "a task's trials all score alike. Raise the temperature or the entropy bonus"
        yield (
            f"step {step}: every advantage{f' in {name}' * bool(name)} has been 0 for {idle} "
            f"step(s), so the rewards teach nothing: {cause}."
        )

    def _count(self, row: Mapping[str, Any]) -> None:
        for name in having(row, "train/zero_advantage"):
            idle = of_environment(row, name)["train/zero_advantage"] == 1
            self._idle[name] = (self._idle[name] + 1) * idle
        futile = row.get("train/skipped_updates") and not _is_number(row["train/grad_norm"])
        self._futile = (self._futile + 1) * bool(futile)


def _is_number(value: float | None) -> bool:
    return value is not None and value == value
