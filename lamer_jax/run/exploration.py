"""Evaluation's statistics of whole attempts: intervals, diversity and repetition. On the host."""

from typing import NamedTuple

import jax
import numpy as np

from lamer_jax.rollout.trials import Trials
from lamer_jax.text.ids import fingerprint

_Z = 1.959964  # for 95%


class Attempts(NamedTuple):
    """Of a learned or a scripted player. Every field is [trials, attempts], and 0 if not played."""

    won: np.ndarray
    path: np.ndarray  # uint32: a hash of all its observations and actions
    mistake: np.ndarray  # uint32: see `Trials`

    @classmethod
    def of(cls, trials: Trials, attempts: int) -> "Attempts":
        steps = jax.tree.map(lambda x: np.reshape(x, (-1, *x.shape[2:])), trials)
        turn = (steps.live & ~steps.reflection)[:, None]
        turn = turn & (steps.attempt[:, None] == np.arange(attempts)[:, None])
        seen = fingerprint(np.dstack([steps.anchor, steps.action]))
        won, seen, mistake = (x[:, None] * turn for x in (steps.won, seen, steps.mistake))
        return cls(won.any(-1), path(seen, turn), mistake.max(-1))


def path(seen: np.ndarray, played: np.ndarray) -> np.ndarray:
    """Hashes the `played` ones of uint32[..., turns], in their order; 0 if there is none."""
    numbered = fingerprint(np.stack([seen, played.cumsum(-1)], -1))
    return ((numbered >> 1) * played).sum(-1, dtype=np.uint32) | played.any(-1)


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
    for k, won in enumerate(np.logical_or.accumulate(attempts.won, -1).T, 1):
        wins = won.reshape(-1, trials_per_task).sum(-1)
        bounds = interval(wins[counts > 0], counts[counts > 0]) if counts.any() else (None, None)
        figures[f"pass_low@{k}"], figures[f"pass_high@{k}"] = bounds
    if trials_per_task > 1:
        by_task = attempts.path[:, 0].reshape(-1, trials_per_task)
        entropies = np.array([_entropy(paths[paths != 0]) for paths in by_task])
        figures["diversity"] = share(entropies, counts > 0)
    return figures


def interval(wins: np.ndarray, trials: np.ndarray) -> tuple[float, float]:
    """Wilson's 95% interval for the share of wins, from each task's counts.

    Trials of one task are alike, so they count as many independent ones as would give the variance
    that the tasks show: at least one a task, and at most all.
    """
    total = trials.sum()
    share = wins.sum() / total
    variance = ((wins - share * trials) ** 2).sum() / total**2
    count = np.clip(share * (1 - share) / max(variance, 1e-300), len(trials), total)
    pull = _Z**2 / count
    centre, half = share + pull / 2, np.sqrt(pull * (share * (1 - share) + pull / 4))
    low, high = (centre - half) / (1 + pull), (centre + half) / (1 + pull)
    return float(np.clip(low, 0, share)), float(np.clip(high, share, 1))


def _entropy(values: np.ndarray) -> float:
    """In bits."""
    shares = np.unique(values, return_counts=True)[1] / max(len(values), 1)
    return float((shares * np.log2(1 / shares)).sum())
