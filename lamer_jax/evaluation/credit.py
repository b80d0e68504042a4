"""Credit assignment for trials that are shown or kept, and not trained on."""

from typing import Any

import numpy as np

from lamer_jax.config import RL_METHODS, Config, CreditConfig
from lamer_jax.learn.advantages import step_returns
from lamer_jax.rollout.trials import Trials


def credit_of(config: Config) -> CreditConfig:
    """Returns the credit settings for trials that are shown or kept.

    An RL baseline is evaluated on several attempts, and credits each attempt alone. The signalling
    bonus is left out, because it would depend on the size of the evaluation's batches.
    """
    changes: dict[str, Any] = {"signalling_bonus": None}
    if config.method in RL_METHODS:
        changes |= {"gamma_traj": 0.0, "attempt_reward": "own"}
    return config.credit.model_copy(update=changes)


def returns(trials: Trials, credit: CreditConfig) -> tuple[np.ndarray, np.ndarray]:
    """Returns each step's return, and the part of it that comes from later attempts.

    Both are float[tasks, trials, steps].
    """
    total = np.asarray(step_returns(trials, credit))
    within_attempt = np.asarray(step_returns(trials, credit.model_copy(update={"gamma_traj": 0.0})))
    return total, np.where(trials.reflection, total, total - within_attempt)
