"""Notices a run that learns nothing, or that has diverged."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lamer_jax.config import Config
from lamer_jax.errors import LamerError

_LARGEST_WEIGHT = 65_504  # float16's limit, far above any weight of a working model
_FUTILE_STEPS = 3  # in a row, in which every gradient was NaN or infinite
_PATIENCE = 10  # steps with no advantage


class Diverged(LamerError):
    """The weights are of no use, and must not be saved."""


def obstacles(config: Config) -> Iterator[str]:
    """Settings under which the rewards can teach nothing."""
    training, credit = config.for_training(), config.credit
    if not config.last_step:
        return
    if not config.optim.learning_rate:
        yield "optim.learning_rate is 0, so the weights will not change."
    if config.sampling.top_k == 1:
        yield "sampling.top_k is 1, so there is no choice to learn from. Raise it, or remove it."
    compares = credit.estimator != "ppo" and not credit.advantage_function
    if compares and training.train.trials_per_task == 1:
        yield (
            f"train.trials_per_task is 1, so {credit.estimator} has no other trial to compare one "
            "with. Raise it, or set credit.estimator to ppo."
        )


def check_weights(largest: float, when: str, rate: str = "optim.learning_rate") -> None:
    if not largest < _LARGEST_WEIGHT:
        raise Diverged(
            f"The run has diverged {when}: its largest weight is {largest:.3g}. Lower {rate}, and "
            "start in another workdir."
        )


class Health:
    """Follows the rows of a run's metrics."""

    def __init__(self, config: Config, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self._patience = min(_PATIENCE, max(config.last_step, 1))
        self._idle = self.futile = 0
        for row in rows:
            self._count(row)

    def check(self, row: Mapping[str, Any]) -> str | None:
        """Takes a step's row. Returns what the user should know, or raises `Diverged`."""
        self._count(row)
        step = row["step"]
        check_weights(row["train/largest_weight"], f"at step {step}")
        if self.futile >= _FUTILE_STEPS:
            raise Diverged(
                f"The run has diverged: no gradient has been finite since step "
                f"{step - self.futile + 1}. Lower optim.learning_rate or mend the advantages, and "
                "start in another workdir."
            )
        if self._idle not in (self._patience * 10**n for n in range(8)):
            return None
        if row["train/pass@1"] == 1:
            cause = "every trial is won at once. Take harder tasks"
        elif row["train/reward"] == 0:
            cause = "no trial earns a reward. Try shaped rewards, easier tasks or a warm start"
        else:
            cause = "a task's trials all score alike. Raise the temperature or the entropy bonus"
        return (
            f"step {step}: every advantage has been 0 for {self._idle} step(s), so the rewards "
            f"teach nothing: {cause}."
        )

    def _count(self, row: Mapping[str, Any]) -> None:
        self._idle = (self._idle + 1) * (row.get("train/zero_advantage") == 1)
        futile = row.get("train/skipped_updates") and not _is_number(row["train/grad_norm"])
        self.futile = (self.futile + 1) * bool(futile)


def _is_number(value: float | None) -> bool:
    return value is not None and value == value
