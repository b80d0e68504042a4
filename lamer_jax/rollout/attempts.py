"""Summarises each whole attempt of a batch of trials, on the host."""

from typing import NamedTuple

import jax
import numpy as np

from lamer_jax.rollout.trials import Trials
from lamer_jax.text.ids import fingerprint


class Attempts(NamedTuple):
    """The outcome of each attempt. Every field is [trials, attempts], and 0 if not played."""

    won: np.ndarray
    path: np.ndarray  # uint32: a hash of all its observations and actions
    mistake: np.ndarray  # uint32: see `Trials`
    reward: np.ndarray

    @classmethod
    def of(cls, trials: Trials, attempts: int) -> "Attempts":
        """Returns the attempts of [tasks, trials, steps], with the first two axes merged."""
        steps = jax.tree.map(lambda x: np.reshape(x, (-1, *x.shape[2:])), trials)
        is_turn = (steps.live & ~steps.reflection)[:, None]
        # bool[trials, attempts, steps]
        in_attempt = is_turn & (steps.attempt[:, None] == np.arange(attempts)[:, None])
        turn_hashes = fingerprint(np.dstack([steps.anchor, steps.action]))
        won = steps.won[:, None] * in_attempt
        seen = turn_hashes[:, None] * in_attempt
        mistake = steps.mistake[:, None] * in_attempt
        reward = (steps.reward[:, None] * in_attempt).sum(-1, dtype=np.float64)
        return cls(won.any(-1), path(seen, in_attempt), mistake.max(-1), reward)


def path(seen: np.ndarray, played: np.ndarray) -> np.ndarray:
    """Returns a hash, uint32[...], of the turns that were `played`, in their order.

    `seen` is uint32[..., turns], with a hash of each turn. The result is 0 if none was played.
    """
    numbered = fingerprint(np.stack([seen, played.cumsum(-1)], -1))
    return ((numbered >> 1) * played).sum(-1, dtype=np.uint32) | played.any(-1)
