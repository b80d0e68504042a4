"""95% intervals in which the task is the unit, because the trials of one task are correlated."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special

_Z = 1.959964  # the 97.5% quantile of the normal distribution


class Outcomes(NamedTuple):
    """An evaluation's trials and wins for each distinct task, without the trials that failed."""

    tasks: np.ndarray  # uint64[tasks], in order
    trials: np.ndarray  # int[tasks]
    wins: np.ndarray  # int[tasks, attempts]: within the first 1, 2, ... attempts
    returns: np.ndarray | None = None  # float[tasks, attempts], if the environment has no wins

    @classmethod
    def of(
        cls, tasks: np.ndarray, won: np.ndarray, rewards: np.ndarray | None = None
    ) -> "Outcomes":
        """Returns the outcomes of trials, from their tasks and the attempts that they won.

        `tasks` is uint64[trials]. `won` and any `rewards` are [trials, attempts].
        """
        wins = np.logical_or.accumulate(won, -1).astype(int)
        return cls(tasks, np.ones(len(tasks), int), wins, rewards).merged()

    def merged(self) -> "Outcomes":
        """Returns the outcomes with one entry for each distinct task, in order."""
        distinct, task_index = np.unique(self.tasks, return_inverse=True)

        def sum_by_task(values: np.ndarray) -> np.ndarray:
            sums = np.zeros((len(distinct), *values.shape[1:]), values.dtype)
            np.add.at(sums, task_index, values)
            return sums

        returns = None if self.returns is None else sum_by_task(self.returns)
        return Outcomes(distinct, sum_by_task(self.trials), sum_by_task(self.wins), returns)

    @property
    def sums(self) -> np.ndarray:
        """What the headline is a mean of, [tasks, attempts]: any returns, or else the wins."""
        return self.wins if self.returns is None else self.returns

    def as_json(self) -> dict[str, Any]:
        """Returns the outcomes for JSON. Ids are strings, since many readers would round them."""
        ids = [f"{task:016x}" for task in self.tasks.tolist()]
        stored = {"tasks": ids, "trials": self.trials.tolist(), "wins": self.wins.tolist()}
        if self.returns is not None:
            stored["returns"] = self.returns.tolist()
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Outcomes":
        """Returns the outcomes that `as_json` has stored."""
        ids = np.array([int(task, 16) for task in stored["tasks"]], np.uint64)
        returns = np.array(stored["returns"]) if "returns" in stored else None
        return cls(ids, np.array(stored["trials"]), np.array(stored["wins"]), returns)


def mean_interval(sums: np.ndarray, trials: np.ndarray) -> tuple[float | None, float | None]:
    """Returns Student's interval for the mean of a number, from its sums and counts by task.

    Both ends are None for a single task.
    """
    if len(trials) < 2:
        return None, None
    mean, half_width = paired((sums / trials)[None], trials)
    return mean - half_width, mean + half_width


def interval(wins: np.ndarray, trials: np.ndarray) -> tuple[float, float]:
    """Returns Wilson's interval for the share of wins. Both arguments are int[tasks].

    The effective sample size is the number of independent trials that would give the variance of a
    resampling of tasks. It is smaller where few tasks leave that variance in doubt (Korn and
    Graubard). It is at least what it would be if a task's trials all ended alike, and at most the
    number of trials.
    """
    total = trials.sum()
    tasks = len(trials)
    share = wins.sum() / total
    least_size = total**2 / (trials**2).sum()
    effective_size = least_size
    if tasks > 1:
        variance = _variance(wins / trials, trials) * (_t_quantile(tasks - 1) / _Z) ** 2
        effective_size = np.clip(share * (1 - share) / max(variance, 1e-300), least_size, total)
    shrinkage = _Z**2 / effective_size
    centre = share + shrinkage / 2
    half_width = np.sqrt(shrinkage * (share * (1 - share) + shrinkage / 4))
    low = (centre - half_width) / (1 + shrinkage)
    high = (centre + half_width) / (1 + shrinkage)
    # However alike these tasks are, the sample may have missed a share of tasks that differ.
    missed = _Z**2 / (least_size + _Z**2)
    low = min(low, 1 - missed)
    high = max(high, missed)
    return float(np.clip(low, 0, share)), float(np.clip(high, share, 1))


def difference(
    ours: Sequence[Outcomes], theirs: Sequence[Outcomes], k: int
) -> tuple[float, float, float] | None:
    """Returns our pass@k or return@k minus theirs, and its interval over new tasks and seeds.

    Both sides have the same seeds, or one side has a single seed. Only tasks that all have played
    count. With a single seed the interval is over tasks alone. The result is None if fewer than two
    tasks are shared.
    """
    shared = ours[0].tasks
    for outcomes in (*ours, *theirs):
        shared = np.intersect1d(shared, outcomes.tasks)
    if len(shared) < 2:
        return None

    def rates_and_trials(side: Sequence[Outcomes]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the means, float[seeds, tasks], and the mean trials, float[tasks]."""
        rates, trials = [], []
        for seed in side:
            index = np.searchsorted(seed.tasks, shared)
            rates.append(seed.sums[index, k - 1] / seed.trials[index])
            trials.append(seed.trials[index])
        return np.array(rates), np.mean(trials, 0)

    our_rates, our_trials = rates_and_trials(ours)
    their_rates, their_trials = rates_and_trials(theirs)
    mean, half_width = paired(our_rates - their_rates, our_trials + their_trials)
    if ours[0].returns is not None:
        return mean, mean - half_width, mean + half_width
    if not half_width:  # All tasks show the same difference, so the rule of three applies.
        half_width = 3 / len(shared)
    return mean, max(mean - half_width, -1), min(mean + half_width, 1)


def ratio_by_task(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns a value for each task, whose plain mean is sum(sums) / sum(counts).

    The mean also varies between samples of tasks as that ratio does. All arrays are [tasks].
    """
    ratio = sums.sum() / counts.sum()
    return ratio + (sums - ratio * counts) / counts.mean()


def paired(gaps: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Returns the mean of paired differences, and half of its interval over tasks and seeds.

    `gaps` is float[seeds, tasks], and `weights` is [tasks]. The interval's width is 0 if all
    differences agree.
    """
    seeds = len(gaps)
    by_seed = np.average(gaps, 1, weights)
    task_variance = _variance(gaps.mean(0), weights)
    variance = task_variance
    components = [task_variance]
    degrees_of_freedom = [len(weights) - 1]
    if seeds > 1:
        seed_variance = by_seed.var(ddof=1) / seeds
        components.append(seed_variance)
        degrees_of_freedom.append(seeds - 1)
        # Both variances hold the noise of single trials, which has to count only once.
        noise = sum(_variance(row, weights) for row in gaps - gaps.mean(0)) / seeds / (seeds - 1)
        variance = max(task_variance + seed_variance - noise, task_variance, seed_variance)
    mean = float(by_seed.mean())
    if variance < 1e-20:
        return mean, 0
    # This is Banerjee's weighting of t, which unlike Satterthwaite's holds up with two seeds.
    t = np.sqrt(np.average([_t_quantile(n) ** 2 for n in degrees_of_freedom], weights=components))
    return mean, float(t * np.sqrt(variance))


def _variance(values: np.ndarray, weights: np.ndarray) -> float:
    """Returns the jackknife's variance of the weighted mean, under a resampling of tasks."""
    leave_one_out = ((values * weights).sum() - values * weights) / (weights.sum() - weights)
    return float((len(values) - 1) * leave_one_out.var())


def _t_quantile(degrees_of_freedom: int) -> float:
    """Returns the 97.5% quantile of Student's t distribution."""
    return float(scipy.special.stdtrit(degrees_of_freedom, 0.975))
