"""GiGPO, GRPO, RLOO and PPO. A group is every step of every trial of one task, as [steps]."""

import functools

import chex
import jax
import jax.numpy as jnp

from lamer_jax.config import CreditConfig
from lamer_jax.learn.returns import improvements, lambda_returns, returns, scores
from lamer_jax.rollout.trials import Trials

_STD_EPSILON = 1e-6
# The same rewards summed in another order differ by this much in float32. Divided by their own
# standard deviation, such differences would become advantages of order 1.
ROUNDING = 2e-6


@jax.named_scope("advantages")
def advantages(trials: Trials, config: CreditConfig) -> jax.Array:
    """The advantage of each step, float[tasks, trials, steps]; 0 for unused steps."""
    chex.assert_rank(trials.reward, 3)
    if config.estimator == "ppo":
        target = value_targets(trials, config) - config.invalid_penalty * ~trials.valid
        whitened = ppo(*(x.ravel() for x in (target, trials.value, trials.live)))
        return whitened.reshape(trials.live.shape)

    def of_group(group: Trials) -> jax.Array:
        score, value = (
            jax.vmap(functools.partial(credit, config=config))(
                group.reward, group.attempt, group.reflection
            )
            for credit in (scores, returns)
        )
        penalty = config.invalid_penalty * ~group.valid
        score, live = (score - penalty).ravel(), group.live.ravel()
        if config.estimator == "grpo":
            return grpo(score, live)
        if config.estimator == "rloo":
            return rloo(score, live)
        value = value - penalty if config.rule == "paper" else value
        return gigpo(score, value.ravel(), group.anchor.reshape(len(live), -1), live, config)

    return jax.vmap(of_group)(_rewarded(trials, config)).reshape(trials.live.shape)


def step_returns(trials: Trials, config: CreditConfig) -> jax.Array:
    """The return G of each step, float[tasks, trials, steps], without penalty; 0 if unused."""
    trials = _rewarded(trials, config)
    each = jax.vmap(jax.vmap(functools.partial(returns, config=config)))
    return jnp.where(trials.live, each(trials.reward, trials.attempt, trials.reflection), 0)


def value_targets(trials: Trials, config: CreditConfig) -> jax.Array:
    """What PPO's value head is to predict for each step, float[tasks, trials, steps]."""
    trials = _rewarded(trials, config)
    each = jax.vmap(jax.vmap(functools.partial(lambda_returns, config=config)))
    return each(trials.reward, trials.attempt, trials.reflection, trials.value)


def ppo(target: jax.Array, value: jax.Array, live: jax.Array) -> jax.Array:
    """target - value, whitened over the whole batch"""
    return _centre(target - value, live, divide_by_std=True)


def grpo(score: jax.Array, live: jax.Array) -> jax.Array:
    """(score - mean) / std"""
    return _centre(score, live, divide_by_std=True)


def rloo(score: jax.Array, live: jax.Array) -> jax.Array:
    """k / (k - 1) * (score - mean), for a group of k steps"""
    count = live.sum()
    return _centre(score, live) * count / jnp.maximum(count - 1, 1)


def gigpo(
    score: jax.Array, value: jax.Array, anchor: jax.Array, live: jax.Array, config: CreditConfig
) -> jax.Array:
    """(score - mean) + w * (value - mean over the steps with the same anchor [steps, words])"""
    _, peers = jnp.unique(anchor, axis=0, size=len(anchor), return_inverse=True)
    episode_term = _centre(score, live, divide_by_std=config.divide_by_std)
    step_term = _centre(value, live, peers.ravel(), config.divide_by_std)
    return episode_term + config.step_weight * step_term


def _rewarded(trials: Trials, config: CreditConfig) -> Trials:
    if config.attempt_reward == "own":
        return trials
    return trials._replace(reward=jax.vmap(jax.vmap(improvements))(trials.reward, trials.attempt))


def _centre(
    x: jax.Array, live: jax.Array, peers: jax.Array | None = None, divide_by_std: bool = False
) -> jax.Array:
    """Subtracts the mean over the live steps with the same `peers`. Ties give exactly 0."""
    chex.assert_shape([x, live], (len(x),))
    ids = jnp.zeros(len(x), jnp.int32) if peers is None else peers

    def total(y: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(jnp.where(live, y, 0), ids, len(x))[ids]

    def largest(y: jax.Array) -> jax.Array:
        return jax.ops.segment_max(jnp.where(live, y, -jnp.inf), ids, len(x))[ids]

    count = total(jnp.ones_like(x))
    below = x - largest(x)
    deviation = below - total(below) / count
    if divide_by_std:
        deviation /= jnp.sqrt(total(deviation**2) / jnp.maximum(count - 1, 1)) + _STD_EPSILON
    tied = largest(-below) <= ROUNDING * jnp.maximum(largest(jnp.abs(x)), 1)
    return jnp.where(live & ~tied, deviation, 0)
