"""Which groups of a batch train. These are the built-in values of `train.filter`."""

import math

import chex
import jax
import jax.numpy as jnp

from lamer_jax.config import TrainConfig
from lamer_jax.learn.advantages import ROUNDING
from lamer_jax.rollout.trials import Trials


def reward_variance(trials: Trials) -> jax.Array:
    """Returns the variance of each attempt's reward over a group's trials, summed, float[tasks].

    This is not the variance of the trials' totals, because a win at once and a win at the third
    attempt are not alike.
    """
    chex.assert_rank(trials.reward, 3)
    max_attempts = trials.attempt.shape[-1]  # An attempt has at least one step.

    def sum_by_attempt(reward: jax.Array, attempt: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(reward, attempt, max_attempts)

    rewards = jax.vmap(jax.vmap(sum_by_attempt))(trials.reward, trials.attempt)
    played = trials.live[..., :1]
    high = rewards.max(1, where=played, initial=-jnp.inf)
    low = rewards.min(1, where=played, initial=jnp.inf)
    differ = high - low > ROUNDING * jnp.maximum(jnp.abs(rewards).max(1), 1)
    return jnp.where(differ, rewards.var(1, where=played), 0).sum(-1)


def varied(trials: Trials, config: TrainConfig) -> jax.Array:
    """Keeps the groups whose rewards are not all alike, as in DAPO (arXiv 2503.14476).

    Returns bool[tasks].
    """
    return reward_variance(trials) > 0


def top_variance(trials: Trials, config: TrainConfig) -> jax.Array:
    """Keeps the `filter_share` of groups with the highest variance, as in RAGEN.

    Returns bool[tasks]. RAGEN is arXiv 2504.20073.
    """
    variance = reward_variance(trials)
    count = max(math.ceil(round(config.filter_share * len(variance), 9)), 1)
    rank = jnp.argsort(jnp.argsort(-variance, stable=True))
    return rank < count
