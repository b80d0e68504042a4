"""What the method makes of trials that are shown or kept, and not trained on."""

import functools

import jax
import numpy as np

from lamer_jax.config import RL_METHODS, Config, CreditConfig
from lamer_jax.learn.advantages import step_returns
from lamer_jax.rollout.trials import Trials


def credit_of(config: Config) -> CreditConfig:
    """An RL baseline is evaluated on several attempts, and credits each alone."""
    alone = {"gamma_traj": 0.0, "attempt_reward": "own"}
    return config.credit.model_copy(update=alone if config.method in RL_METHODS else {})


def returns(trials: Trials, credit: CreditConfig) -> tuple[np.ndarray, np.ndarray]:
    """float[tasks, trials, steps]: each step's return, and the part of it from later attempts."""
    discounts = np.array([credit.gamma_step, credit.gamma_traj], np.float32)
    needed = {name: getattr(trials, name) for name in _NEEDED}
    whole, own = jax.device_get(_returns(needed, discounts, credit.rule, credit.attempt_reward))
    return whole, np.where(trials.reflection, whole, whole - own)


_NEEDED = ("reward", "attempt", "reflection", "reply_length")


@functools.partial(jax.jit, static_argnums=(2, 3))
def _returns(fields: dict, discounts: jax.Array, rule: str, attempt_reward: str) -> tuple:
    trials = Trials(**dict.fromkeys(Trials._fields) | fields)  # type: ignore[arg-type]
    settings = {"gamma_step": discounts[0], "rule": rule, "attempt_reward": attempt_reward}
    return tuple(
        step_returns(trials, CreditConfig().model_copy(update=settings | {"gamma_traj": across}))
        for across in (discounts[1], 0.0)
    )
