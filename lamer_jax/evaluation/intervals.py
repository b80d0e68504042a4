"""95% intervals in which the task is the unit: trials of one task tell much the same."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special

_Z = 1.959964


class Outcomes(NamedTuple):
    """An evaluation by distinct task, without the trials that failed."""

    tasks: np.ndarray  # uint64[tasks], in order
    trials: np.ndarray  # int[tasks]
    wins: np.ndarray  # int[tasks, attempts]: within the first 1, 2, ... attempts

    @classmethod
    def of(cls, tasks: np.ndarray, won: np.ndarray) -> "Outcomes":
        """From each trial's task, and bool[trials, attempts]."""
        distinct, which, trials = np.unique(tasks, return_inverse=True, return_counts=True)
        wins = np.zeros((len(distinct), won.shape[1]), int)
        np.add.at(wins, which, np.logical_or.accumulate(won, -1))
        return cls(distinct, trials, wins)

    def as_json(self) -> dict[str, Any]:
        """Ids are strings, since many readers of JSON would round them."""
        ids = [f"{task:016x}" for task in self.tasks.tolist()]
        return {"tasks": ids, "trials": self.trials.tolist(), "wins": self.wins.tolist()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Outcomes":
        ids = np.array([int(task, 16) for task in stored["tasks"]], np.uint64)
        return cls(ids, np.array(stored["trials"]), np.array(stored["wins"]))


def interval(wins: np.ndarray, trials: np.ndarray) -> tuple[float, float]:
    """Wilson's interval for the share of wins, from each task's counts.

    The trials count as so many independent ones as would give the variance of a resampling of
    tasks, and as fewer where few tasks leave that variance in doubt (Korn and Graubard). They count
    at least as they would if a task's trials all ended alike, and at most as themselves.
    """
    total, tasks = trials.sum(), len(trials)
    share = wins.sum() / total
    count = least = total**2 / (trials**2).sum()
    if tasks > 1:
        variance = _variance(wins / trials, trials) * (_t(tasks - 1) / _Z) ** 2
        count = np.clip(share * (1 - share) / max(variance, 1e-300), least, total)
    pull = _Z**2 / count
    centre, half = share + pull / 2, np.sqrt(pull * (share * (1 - share) + pull / 4))
    low, high = (centre - half) / (1 + pull), (centre + half) / (1 + pull)
    # However alike these tasks are, a share of others that they have all missed may be unlike them.
    missed = _Z**2 / (least + _Z**2)
    low, high = min(low, 1 - missed), max(high, missed)
    return float(np.clip(low, 0, share)), float(np.clip(high, share, 1))


def difference(
    ours: Sequence[Outcomes], theirs: Sequence[Outcomes], k: int
) -> tuple[float, float, float] | None:
    """Our pass@k less theirs, with its interval over new tasks and new seeds.

    Each side has the same seeds, or one has a single one. Only tasks that all have played count.
    With a single seed the interval is over tasks alone. None if under two tasks are shared.
    """
    shared = ours[0].tasks
    for each in (*ours, *theirs):
        shared = np.intersect1d(shared, each.tasks)
    if len(shared) < 2:
        return None

    def table(side: Sequence[Outcomes]) -> tuple[np.ndarray, np.ndarray]:
        """The rates [seeds, tasks], and the trials of each task."""
        picked = [(one, np.searchsorted(one.tasks, shared)) for one in side]
        rates = np.array([one.wins[at, k - 1] / one.trials[at] for one, at in picked])
        return rates, np.mean([one.trials[at] for one, at in picked], 0)

    (a, weights), (b, more) = table(ours), table(theirs)
    mean, half = paired(a - b, weights + more)
    half = half or 3 / len(shared)  # No task shows a difference: the rule of three.
    return mean, max(mean - half, -1), min(mean + half, 1)


def ratio_by_task(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A value for each task, whose plain mean is sum(sums) / sum(counts), and varies as that."""
    ratio = sums.sum() / counts.sum()
    return ratio + (sums - ratio * counts) / counts.mean()


def paired(gaps: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The mean of differences [seeds, tasks], and half its interval over both: 0 if all agree."""
    by_seed, seeds = np.average(gaps, 1, weights), len(gaps)
    parts = [(_variance(gaps.mean(0), weights), len(weights) - 1)]
    variance = parts[0][0]
    if seeds > 1:
        parts.append((by_seed.var(ddof=1) / seeds, seeds - 1))
        # Both hold the noise of single trials, which has to count once.
        noise = sum(_variance(row, weights) for row in gaps - gaps.mean(0)) / seeds / (seeds - 1)
        variance = max(parts[0][0] + parts[1][0] - noise, parts[0][0], parts[1][0])
    mean = float(by_seed.mean())
    if variance < 1e-20:
        return mean, 0
    # Banerjee's weighting of t, which unlike Satterthwaite's holds up with two seeds
    t = np.sqrt(np.average([_t(n) ** 2 for _, n in parts], weights=[v for v, _ in parts]))
    return mean, float(t * np.sqrt(variance))


def _variance(values: np.ndarray, weights: np.ndarray) -> float:
    """Of the weighted mean, were tasks drawn again with replacement: the jackknife's."""
    others = ((values * weights).sum() - values * weights) / (weights.sum() - weights)
    return float((len(values) - 1) * others.var())


def _t(freedom: int) -> float:
    return float(scipy.special.stdtrit(freedom, 0.975))
