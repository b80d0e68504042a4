"""Evaluation's statistics of whole attempts: intervals, diversity and repetition. On the host."""

from typing import Any, NamedTuple

import numpy as np

from lamer_jax.config import EvalConfig
from lamer_jax.evaluation.intervals import Outcomes, interval, mean_interval
from lamer_jax.rollout.attempts import Attempts


class Scores(NamedTuple):
    """The metrics of one evaluation, and its wins and trials by task."""

    metrics: dict[str, Any]
    outcomes: Outcomes


def scores(
    row: dict[str, Any],
    attempts: Attempts,
    tasks: np.ndarray,
    config: EvalConfig,
    has_wins: bool = True,
) -> Scores:
    """Returns the scores for a `row` of means, with intervals and statistics of exploration added.

    `tasks` is uint64[trials], the id of each trial's task.
    """
    played = attempts.path[:, 0] != 0
    rewards = None if has_wins else attempts.reward[played]
    outcomes = Outcomes.of(tasks[played], attempts.won[played], rewards)
    return with_intervals(row | summarise(attempts, config.trials_per_task), outcomes)


def with_intervals(row: dict[str, Any], outcomes: Outcomes) -> Scores:
    """Returns the scores for a `row`, with the headline's intervals and the prefix `eval/`."""
    row = row | {"distinct_tasks": len(outcomes.tasks)}
    for k, sums in enumerate(outcomes.sums.T, 1):
        if outcomes.returns is None:
            row[f"pass_low@{k}"], row[f"pass_high@{k}"] = interval(sums, outcomes.trials)
        else:
            row[f"return_low@{k}"], row[f"return_high@{k}"] = mean_interval(sums, outcomes.trials)
    return Scores({f"eval/{name}": value for name, value in row.items()}, outcomes)


def summarise(attempts: Attempts, trials_per_task: int) -> dict[str, float | None]:
    """Returns how often mistakes and attempts are repeated, and how diverse first attempts are.

    The trials of one task must be neighbours in `attempts`. A mean over nothing is None.
    """
    played = attempts.path != 0
    earlier = np.tri(played.shape[1], k=-1, dtype=bool)

    def seen_before(hashes: np.ndarray) -> np.ndarray:
        """Returns bool[trials, attempts]: whether an earlier attempt of the trial has that hash."""
        return (hashes != 0) & ((hashes[..., None] == hashes[:, None]) & earlier).any(-1)

    def share(events: np.ndarray, among: np.ndarray) -> float | None:
        return float(events[among].mean()) if among.any() else None

    after_mistake = played & ((attempts.mistake != 0)[:, None] & earlier).any(-1)
    figures = {
        "repeated_mistakes": share(seen_before(attempts.mistake), after_mistake),
        "repeated_attempts": share(seen_before(attempts.path), played & earlier.any(-1)),
    }
    counts = played[:, 0].reshape(-1, trials_per_task).sum(-1)
    if trials_per_task > 1:
        by_task = attempts.path[:, 0].reshape(-1, trials_per_task)
        entropies = np.array([_entropy(paths[paths != 0]) for paths in by_task])
        figures["diversity"] = share(entropies, counts > 0)
    return figures


def _entropy(values: np.ndarray) -> float:
    """Returns the entropy of the values' frequencies, in bits."""
    _, counts = np.unique(values, return_counts=True)
    shares = counts / max(len(values), 1)
    return float((shares * np.log2(1 / shares)).sum())
