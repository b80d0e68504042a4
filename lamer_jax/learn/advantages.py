"""GiGPO, GRPO, RLOO and PPO. A group is every step of every trial of one task, as [steps]."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

from lamer_jax.config import CreditConfig
from lamer_jax.learn import signalling
from lamer_jax.learn.returns import improvements, lambda_returns, returns, scores
from lamer_jax.rollout.trials import Trials

_STD_EPSILON = 1e-6
# The same rewards summed in another order differ by this much in float32. Divided by their own
# standard deviation, such differences would become advantages of order 1.
ROUNDING = 2e-6
_NUMBERS = [name for name, field in CreditConfig.model_fields.items() if field.annotation is float]
_NUMBERS.append("signalling_bonus")  # which may also be None
# The fields of `Trials` that are read.
_RETURN_FIELDS = ("reward", "attempt", "reflection", "reply_length")
_ADVANTAGE_FIELDS = (*_RETURN_FIELDS, "shared", "valid", "value", "anchor")


def advantages(trials: Trials, config: CreditConfig) -> jax.Array:
    """Returns the advantage of each step, float[tasks, trials, steps].

    `config` is the `credit` section of a config. This function always uses the built-in estimator
    that `credit.estimator` names, even if `credit.advantage_function` is set. If
    `credit.signalling_bonus` is set, reflections also get that bonus. Unused steps get 0.
    """
    if config.signalling_bonus is None:
        return _with_numbers_as_data(_advantages, trials.only(*_ADVANTAGE_FIELDS), config)
    read = trials.only(*_ADVANTAGE_FIELDS, *signalling.FIELDS)
    return _with_numbers_as_data(_with_signalling, read, config)


def step_returns(trials: Trials, config: CreditConfig) -> jax.Array:
    """Returns the return G of each step, float[tasks, trials, steps].

    `config` is the `credit` section of a config. The return does not include the penalty for an
    invalid reply. Unused steps get 0.
    """
    return _with_numbers_as_data(_step_returns, trials.only(*_RETURN_FIELDS), config)


def _with_numbers_as_data(function: Callable, trials: Trials, config: CreditConfig) -> jax.Array:
    """Calls a function of (trials, config) in a program that serves all discounts and weights."""
    numbers = {name: getattr(config, name) for name in _NUMBERS}
    without_numbers = config.model_copy(update=dict.fromkeys(numbers))
    return _compiled(function, without_numbers, trials, numbers)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(function: Callable, rest: CreditConfig, trials: Trials, numbers: dict) -> jax.Array:
    """Calls `function` with the config put together from its static `rest` and its `numbers`."""
    return function(trials, rest.model_copy(update=numbers))


@jax.named_scope("advantages")
def _advantages(trials: Trials, config: CreditConfig) -> jax.Array:
    """A first attempt that a task's trials share has no other to be compared with in its group.

    Its steps get their means over the branches, and are compared with the other tasks' first
    attempts. The steps of the branches are compared with each other alone.
    """
    chex.assert_rank(trials.reward, 3)
    shape, once = trials.live.shape, trials.live & ~trials.is_copy
    if config.estimator == "ppo":
        target = value_targets(trials, config) - config.invalid_penalty * ~trials.valid
        whitened = ppo(target.ravel(), trials.value.ravel(), once.ravel()).reshape(shape)
        return _in_every_copy(whitened, trials)

    rewarded = _with_attempt_reward(trials, config)
    penalty = config.invalid_penalty * ~trials.valid
    score = _per_trial(scores, rewarded, config) - penalty
    value = _per_trial(returns, rewarded, config)
    if config.rule == "paper":
        value = value - penalty

    def of_group(score: jax.Array, value: jax.Array, anchor: jax.Array, live: jax.Array) -> Any:
        """Compares the `live` ones of [trials, steps]."""
        if config.estimator == "grpo":
            advantage = grpo(score.ravel(), live.ravel())
        elif config.estimator == "rloo":
            advantage = rloo(score.ravel(), live.ravel())
        else:
            anchor = anchor.reshape(live.size, -1)
            advantage = gigpo(score.ravel(), value.ravel(), anchor, live.ravel(), config)
        return advantage.reshape(live.shape)

    def of_first_attempts() -> jax.Array:
        first = trials.shared & once
        anchor = jnp.where(first[..., None], trials.anchor, 0).sum(1, dtype=trials.anchor.dtype)
        mean_score = mean_over_copies(score, trials).sum(1, where=first)
        mean_value = mean_over_copies(value, trials).sum(1, where=first)
        advantage = of_group(mean_score, mean_value, anchor, first.any(1))
        return jnp.where(trials.shared, advantage[:, None], 0)

    own = jax.vmap(of_group)(score, value, trials.anchor, trials.live & ~trials.shared)
    return own + jax.lax.cond(trials.shared.any(), of_first_attempts, lambda: jnp.zeros(shape))


def _with_signalling(trials: Trials, config: CreditConfig) -> jax.Array:
    assert config.signalling_bonus is not None
    bonus = signalling.signalling(trials, config.signalling_entropy)
    return _advantages(trials, config) + config.signalling_bonus * bonus


def _step_returns(trials: Trials, config: CreditConfig) -> jax.Array:
    value = _per_trial(returns, _with_attempt_reward(trials, config), config)
    return jnp.where(trials.live, value, 0)


def _per_trial(function: Callable, trials: Trials, config: CreditConfig) -> jax.Array:
    """Applies `returns` or `scores` to each trial."""
    each = jax.vmap(jax.vmap(functools.partial(function, config=config)))
    return each(trials.reward, trials.attempt, trials.reflection)


def mean_over_copies(x: jax.Array, trials: Trials) -> jax.Array:
    """Returns `x` with each `shared` step's mean over its task's trials.

    `x` is float[tasks, trials, steps], or has one more axis for tokens.
    """
    shared = jnp.expand_dims(trials.shared, range(3, x.ndim))
    total = jnp.where(shared, x, 0).sum(1, keepdims=True)
    return jnp.where(shared, total / jnp.maximum(shared.sum(1, keepdims=True), 1), x)


def _in_every_copy(x: jax.Array, trials: Trials) -> jax.Array:
    """Returns float[tasks, trials, steps], with the value of each shared step in its copies too."""
    original = jnp.where(trials.shared & ~trials.is_copy, x, 0).sum(1, keepdims=True)
    return jnp.where(trials.shared, original, x)


def value_targets(trials: Trials, config: CreditConfig) -> jax.Array:
    """Returns what PPO's value head should predict for each step, float[tasks, trials, steps]."""
    trials = _with_attempt_reward(trials, config)
    per_trial = jax.vmap(jax.vmap(functools.partial(lambda_returns, config=config)))
    targets = per_trial(trials.reward, trials.attempt, trials.reflection, trials.value)
    return mean_over_copies(targets, trials)


def ppo(target: jax.Array, value: jax.Array, live: jax.Array) -> jax.Array:
    """Returns target - value, whitened over the whole batch. All arrays are [steps]."""
    return _centre(target - value, live, divide_by_std=True)


def grpo(score: jax.Array, live: jax.Array) -> jax.Array:
    """Returns (score - mean) / std over a group's live steps. All arrays are [steps]."""
    return _centre(score, live, divide_by_std=True)


def rloo(score: jax.Array, live: jax.Array) -> jax.Array:
    """Returns k / (k - 1) * (score - mean) for a group of k live steps. All arrays are [steps]."""
    count = live.sum()
    return _centre(score, live) * count / jnp.maximum(count - 1, 1)


def gigpo(
    score: jax.Array, value: jax.Array, anchor: jax.Array, live: jax.Array, config: CreditConfig
) -> jax.Array:
    """Returns (score - mean) + w * (value - mean over the steps with the same anchor).

    w is `config.step_weight`. `anchor` is [steps, words], and all other arrays are [steps].
    """
    _, peers = jnp.unique(anchor, axis=0, size=len(anchor), return_inverse=True)
    episode_term = _centre(score, live, divide_by_std=config.divide_by_std)
    step_term = _centre(value, live, peers.ravel(), config.divide_by_std)
    return episode_term + config.step_weight * step_term


def _with_attempt_reward(trials: Trials, config: CreditConfig) -> Trials:
    """Returns the trials with the rewards that `config.attempt_reward` asks for."""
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
