"""The record of whole attempts, on the host. A model and a scripted player both leave one."""

from typing import NamedTuple

import jax
import numpy as np

from lamer_jax.rollout.trials import Trials
from lamer_jax.text.ids import fingerprint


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
