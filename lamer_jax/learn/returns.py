"""Credit within and across the attempts of one trial. Every array is [steps], in order of play.

A reflection has reward 0 and belongs to the attempt that follows it. Unused steps, at the end,
have reward 0 and get results that mean nothing.
"""

import chex
import jax
import jax.numpy as jnp

from lamer_jax.config import CreditConfig


def improvements(reward: jax.Array, attempt: jax.Array) -> jax.Array:
    """Returns MAGE's rewards (arXiv 2603.03680), which measure improvement between attempts.

    The total reward of the previous attempt is subtracted at each attempt's last turn.
    """
    before = jnp.where(attempt == attempt[:, None] - 1, reward, 0).sum(-1)
    return reward - jnp.where(_last_turn(attempt), before, 0)


def returns(
    reward: jax.Array, attempt: jax.Array, reflection: jax.Array, config: CreditConfig
) -> jax.Array:
    """Computes the return G of each step.

    With g_t the discounted reward of the attempt from turn t on:

    paper:    G_t^(n) = g_t^(n) + gamma_traj G_0^(n+1)
    release:  G_t^(n) = g_t^(n) + gamma_step^(last - t) gamma_traj G_0^(n+1)

    A reflection gets G_0 of the attempt that follows it.
    """
    chex.assert_equal_shape([reward, attempt, reflection])
    across_discount = config.gamma_step if config.rule == "release" else 1.0

    def backward(carry: tuple, step: tuple) -> tuple[tuple, jax.Array]:
        within, across = carry
        reward, last_turn, reflection = step
        turn_within = reward + jnp.where(last_turn, 0, config.gamma_step * within)
        turn_across = jnp.where(
            last_turn, config.gamma_traj * (within + across), across_discount * across
        )
        within = jnp.where(reflection, within, turn_within)
        across = jnp.where(reflection, across, turn_across)
        return (within, across), within + across

    steps = (reward, _last_turn(attempt), reflection)
    return jax.lax.scan(backward, (jnp.float32(0), jnp.float32(0)), steps, reverse=True)[1]


def lambda_returns(
    reward: jax.Array,
    attempt: jax.Array,
    reflection: jax.Array,
    value: jax.Array,
    config: CreditConfig,
) -> jax.Array:
    """Returns GAE's target: G, with each later G in it replaced by M = lambda G + (1 - lambda) V.

    With X = gamma_traj M_0^(n+1), an attempt's last turn gets r + X, a reflection M_(t+1), and

    paper:    r_t + gamma_step M_(t+1) + (1 - gamma_step) X
    release:  r_t + gamma_step M_(t+1)

    The value V of an unused step must be 0. At lambda = 1 these are the `returns`.
    """
    chex.assert_equal_shape([reward, attempt, reflection, value])
    restored = 1 - config.gamma_step if config.rule == "paper" else 0.0

    def backward(carry: tuple, step: tuple) -> tuple[tuple, jax.Array]:
        following, across = carry
        reward, last_turn, reflection, value = step
        across = jnp.where(last_turn, config.gamma_traj * following, across)
        later = jnp.where(last_turn, across, config.gamma_step * following + restored * across)
        target = jnp.where(reflection, following, reward + later)
        return (config.gae_lambda * target + (1 - config.gae_lambda) * value, across), target

    steps = (reward, _last_turn(attempt), reflection, value)
    return jax.lax.scan(backward, (jnp.float32(0), jnp.float32(0)), steps, reverse=True)[1]


def scores(
    reward: jax.Array, attempt: jax.Array, reflection: jax.Array, config: CreditConfig
) -> jax.Array:
    """Returns the score of each step before its penalty.

    With R^(n) the sum of attempt n's rewards:

    paper:    R^(n) + sum over m > n of gamma_traj^(m - n) R^(m)
    release:  R^(n) for a turn, and 0 for a reflection
    """
    chex.assert_equal_shape([reward, attempt, reflection])
    ahead = attempt - attempt[:, None]
    if config.rule == "release":
        return jnp.where((ahead == 0) & ~reflection[:, None], reward, 0).sum(-1)
    return jnp.where(ahead >= 0, config.gamma_traj ** jnp.abs(ahead) * reward, 0).sum(-1)


def _last_turn(attempt: jax.Array) -> jax.Array:
    """Returns whether each step is the last of its attempt."""
    return attempt != jnp.append(attempt[1:], -1)
