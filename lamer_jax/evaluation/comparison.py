"""Paired differences between two agents, from the tables of their trials."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lamer_jax.errors import LamerError
from lamer_jax.evaluation.intervals import Outcomes, difference, paired, ratio_by_task
from lamer_jax.rollout.metrics import OWN

Ratio = tuple[np.ndarray, np.ndarray]  # each task's sum, and what that is a mean over


def differences(
    ours: Sequence[pa.Table], theirs: Sequence[pa.Table], attempts: int, has_wins: bool = True
) -> Iterator[dict[str, Any]]:
    """Yields a row for each metric, with both sides' means, their difference and its interval.

    Each side has one table of trials for each seed, all of one environment. Only the tasks that
    are in every table count.
    """
    task_ids = [set(table["task_id"].unique().to_pylist()) for table in (*ours, *theirs)]
    shared = sorted(set.intersection(*task_ids))
    if len(shared) < 2:
        raise LamerError(
            f"The two sides have {len(shared)} task(s) in common, but a comparison needs at least "
            "2. Evaluate both with the same env, eval.split and eval.task_seed."
        )
    our_seeds = [_ratios(table, shared, attempts, has_wins) for table in ours]
    their_seeds = [_ratios(table, shared, attempts, has_wins) for table in theirs]
    for name in our_seeds[0]:
        if not all(_has_values(seed, name) for seed in (*our_seeds, *their_seeds)):
            continue
        a = [seed[name] for seed in our_seeds]
        b = [seed[name] for seed in their_seeds]
        is_rate = name.startswith(("pass@", "success@"))
        figures = _compare_wins(a, b) if is_rate else _compare_means(a, b, name)
        columns = dict(zip(("a", "b", "difference", "low", "high"), figures, strict=True))
        yield {"metric": name} | columns | {"tasks": len(shared)}


def _has_values(ratios: dict[str, Ratio], name: str) -> bool:
    if name not in ratios:
        return False
    _, counts = ratios[name]
    return bool(counts.any())


def _compare_wins(ours: list[Ratio], theirs: list[Ratio]) -> tuple[float, ...]:
    """Returns both pass rates, their difference and its interval, as a study's table has them."""
    weights = sum(np.mean([trials for _, trials in side], 0) for side in (ours, theirs))

    def pass_rate(side: list[Ratio]) -> float:
        return float(np.mean([np.average(wins / trials, 0, weights) for wins, trials in side]))

    def outcomes(side: list[Ratio]) -> list[Outcomes]:
        return [Outcomes(np.arange(len(wins)), trials, wins[:, None]) for wins, trials in side]

    gap = difference(outcomes(ours), outcomes(theirs), 1) or ()
    return pass_rate(ours), pass_rate(theirs), *gap


def _compare_means(ours: list[Ratio], theirs: list[Ratio], name: str) -> tuple[float, ...]:
    """Returns both means of a metric, their difference, and the two ends of its interval."""
    a = np.array([ratio_by_task(*seed) for seed in ours])
    b = np.array([ratio_by_task(*seed) for seed in theirs])
    tasks = a.shape[1]
    mean, half_width = paired(a - b, np.ones(tasks))
    if name.startswith("repeated_actions@") and not half_width:
        half_width = 3 / tasks  # the rule of three
    return float(a.mean()), float(b.mean()), mean, mean - half_width, mean + half_width


def _ratios(table: pa.Table, tasks: list[str], attempts: int, has_wins: bool) -> dict[str, Ratio]:
    """Returns each metric's sums and counts by task, both float[tasks], under its name."""
    table = table.filter(pc.is_in(table["task_id"], pa.array(tasks)))
    task_index = pc.index_in(table["task_id"], pa.array(tasks)).to_numpy()

    def column(name: str) -> np.ndarray:
        """Returns a column as floats, with NaN for null."""
        return table[name].cast(pa.float64()).to_numpy()

    def sum_by_task(values: np.ndarray) -> np.ndarray:
        return np.bincount(task_index, np.nan_to_num(values), len(tasks))

    def mean(name: str, among: Any = True) -> Ratio:
        return sum_by_task(column(name) * among), sum_by_task(~np.isnan(column(name)) & among)

    attempt, turn = column("attempt"), column("turn")
    ks = range(1, attempts + 1)
    turns = {k: (attempt == k) & (turn > 0) for k in ks}
    played = {k: sum_by_task(turns[k] & (turn == 1)) for k in ks}
    won = column("won")
    if has_wins:
        wins = np.flatnonzero(won)
        _, first_wins = np.unique(column("trial")[wins], return_index=True)  # Rows are in order.
        first_win = np.isin(np.arange(len(won)), wins[first_wins])
        headline = {f"pass@{k}": first_win * (attempt <= k) for k in ks}
        headline |= {f"success@{k}": won * (attempt == k) for k in ks}
    else:
        headline = {f"return@{k}": column("reward") * turns[k] for k in ks}
    return {
        **{name: (sum_by_task(values), played[1]) for name, values in headline.items()},
        **{f"reward@{k}": (sum_by_task(column("reward") * turns[k]), played[k]) for k in ks},
        **{f"turns@{k}": (sum_by_task(turns[k]), played[k]) for k in ks},
        **{f"entropy@{k}": mean("entropy", turns[k]) for k in ks},
        **{f"repeated_actions@{k}": mean("repeated", turns[k]) for k in ks[1:]},
        **{name: mean(name) for name in table.column_names if name.startswith(OWN)},
    }
