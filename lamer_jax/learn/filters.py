"""Which groups of a batch train. These are the built-in values of `train.filter`."""

import math

import chex
import jax
import jax.numpy as jnp

from lamer_jax.config import TrainConfig
from lamer_jax.learn.advantages import ROUNDING
from lamer_jax.rollout.trials import Trials


def reward_variance(trials: Trials) -> jax.Array:
    """float[tasks]: the variance of each attempt's reward over a group's trials, summed.

    Not that of their totals: a win at once and a win at the third attempt are not alike.
    """
    chex.assert_rank(trials.reward, 3)
    most = trials.attempt.shape[-1]  # An attempt has at least one step.
    each = jax.vmap(jax.vmap(lambda r, a: jax.ops.segment_sum(r, a, most)))
    rewards, played = each(trials.reward, trials.attempt), trials.live[..., :1]
    high = rewards.max(1, where=played, initial=-jnp.inf)
    low = rewards.min(1, where=played, initial=jnp.inf)
    differ = high - low > ROUNDING * jnp.maximum(jnp.abs(rewards).max(1), 1)
    return jnp.where(differ, rewards.var(1, where=played), 0).sum(-1)


def varied(trials: Trials, config: TrainConfig) -> jax.Array:
    """bool[tasks]: the groups whose rewards are not all alike, as in DAPO (arXiv 2503.14476)."""
    return reward_variance(trials) > 0


def top_variance(trials: Trials, config: TrainConfig) -> jax.Array:
    """bool[tasks]: the `filter_share` with the highest variance, as in RAGEN (arXiv 2504.20073)."""
    variance = reward_variance(trials)
    count = max(math.ceil(round(config.filter_share * len(variance), 9)), 1)
    return jnp.argsort(jnp.argsort(-variance, stable=True)) < count


FUNCTIONS = {"varied": varied, "top_variance": top_variance}
