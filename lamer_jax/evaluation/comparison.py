"""Paired differences between two agents, from the tables of their trials."""

import functools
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
    ours: Sequence[pa.Table], theirs: Sequence[pa.Table], attempts: int
) -> Iterator[dict[str, Any]]:
    """Of one environment. Each side has a table for each seed. Only tasks that all have count."""
    ids = (set(table["task_id"].unique().to_pylist()) for table in (*ours, *theirs))
    if len(shared := sorted(functools.reduce(set.intersection, ids))) < 2:
        raise LamerError(
            f"They have {len(shared)} task(s) in common, and a comparison needs 2. Evaluate both "
            "with the same env, eval.split and eval.task_seed."
        )
    sides = [[_ratios(table, shared, attempts) for table in side] for side in (ours, theirs)]
    for name in sides[0][0]:
        if all(name in seed and seed[name][1].any() for side in sides for seed in side):
            a, b = ([seed[name] for seed in side] for side in sides)
            figures = _of_wins(a, b) if name.startswith("pass@") else _of_means(a, b, name)
            found = dict(zip(("a", "b", "difference", "low", "high"), figures, strict=True))
            yield {"metric": name} | found | {"tasks": len(shared)}


def _of_wins(ours: list[Ratio], theirs: list[Ratio]) -> tuple[float, ...]:
    """As a study's table has it."""
    sides = [
        [Outcomes(np.arange(len(wins)), trials, wins[:, None]) for wins, trials in side]
        for side in (ours, theirs)
    ]
    weights = sum(np.mean([trials for _, trials in side], 0) for side in (ours, theirs))
    means = (np.mean([np.average(x / n, 0, weights) for x, n in side]) for side in (ours, theirs))
    return *map(float, means), *(difference(sides[0], sides[1], 1) or ())


def _of_means(ours: list[Ratio], theirs: list[Ratio], name: str) -> tuple[float, ...]:
    a, b = (np.array([ratio_by_task(*seed) for seed in side]) for side in (ours, theirs))
    mean, half = paired(a - b, np.ones(a.shape[1]))
    if name.startswith("repeated_actions@"):
        half = half or 3 / a.shape[1]  # the rule of three
    return float(a.mean()), float(b.mean()), mean, mean - half, mean + half


def _ratios(table: pa.Table, tasks: list[str], attempts: int) -> dict[str, Ratio]:
    """Under the names of the metrics that they add up to."""
    table = table.filter(pc.is_in(table["task_id"], pa.array(tasks)))
    place = pc.index_in(table["task_id"], pa.array(tasks)).to_numpy()

    def column(name: str) -> np.ndarray:
        """NaN for null."""
        return table[name].cast(pa.float64()).to_numpy()

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(place, np.nan_to_num(values), len(tasks))

    def mean(name: str, among: Any = True) -> Ratio:
        return total(column(name) * among), total(~np.isnan(column(name)) & among)

    attempt, turn, ks = column("attempt"), column("turn"), range(1, attempts + 1)
    turns = {k: (attempt == k) & (turn > 0) for k in ks}
    played = {k: total(turns[k] & (turn == 1)) for k in ks}
    return {
        **{f"pass@{k}": (total(column("won") * (attempt <= k)), played[1]) for k in ks},
        **{f"reward@{k}": (total(column("reward") * turns[k]), played[k]) for k in ks},
        **{f"turns@{k}": (total(turns[k]), played[k]) for k in ks},
        **{f"entropy@{k}": mean("entropy", turns[k]) for k in ks},
        **{f"repeated_actions@{k}": mean("repeated", turns[k]) for k in ks[1:]},
        **{name: mean(name) for name in table.column_names if name.startswith(OWN)},
    }
