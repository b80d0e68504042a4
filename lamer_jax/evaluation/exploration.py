"""Evaluation's statistics of whole attempts: intervals, diversity and repetition. On the host."""

from typing import Any, NamedTuple

import numpy as np

from lamer_jax.config import EvalConfig
from lamer_jax.evaluation.intervals import Outcomes, interval
from lamer_jax.rollout.attempts import Attempts


class Scores(NamedTuple):
    """Of one evaluation."""

    metrics: dict[str, Any]
    outcomes: Outcomes


def scores(
    row: dict[str, Any], attempts: Attempts, tasks: np.ndarray, config: EvalConfig
) -> Scores:
    """Completes a `row` of means. `tasks` has the id of each trial's."""
    played = attempts.path[:, 0] != 0
    outcomes = Outcomes.of(tasks[played], attempts.won[played])
    return with_intervals(row | summarise(attempts, config.trials_per_task), outcomes)


def with_intervals(row: dict[str, Any], outcomes: Outcomes) -> Scores:
    row = row | {"distinct_tasks": len(outcomes.tasks)}
    for k, wins in enumerate(outcomes.wins.T, 1):
        row[f"pass_low@{k}"], row[f"pass_high@{k}"] = interval(wins, outcomes.trials)
    return Scores({f"eval/{name}": value for name, value in row.items()}, outcomes)


def summarise(attempts: Attempts, trials_per_task: int) -> dict[str, float | None]:
    """The trials of one task are neighbours. A mean over nothing is None."""
    played = attempts.path != 0
    earlier = np.tri(played.shape[1], k=-1, dtype=bool)

    def again(hashes: np.ndarray) -> np.ndarray:
        return (hashes != 0) & ((hashes[..., None] == hashes[:, None]) & earlier).any(-1)

    def share(events: np.ndarray, among: np.ndarray) -> float | None:
        return float(events[among].mean()) if among.any() else None

    warned = played & ((attempts.mistake != 0)[:, None] & earlier).any(-1)
    figures = {
        "repeated_mistakes": share(again(attempts.mistake), warned),
        "repeated_attempts": share(again(attempts.path), played & earlier.any(-1)),
    }
    counts = played[:, 0].reshape(-1, trials_per_task).sum(-1)
    if trials_per_task > 1:
        by_task = attempts.path[:, 0].reshape(-1, trials_per_task)
        entropies = np.array([_entropy(paths[paths != 0]) for paths in by_task])
        figures["diversity"] = share(entropies, counts > 0)
    return figures


def _entropy(values: np.ndarray) -> float:
    """In bits."""
    shares = np.unique(values, return_counts=True)[1] / max(len(values), 1)
    return float((shares * np.log2(1 / shares)).sum())
