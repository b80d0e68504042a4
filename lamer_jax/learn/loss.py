"""The terms of the loss."""

import chex
import jax
import jax.numpy as jnp

from lamer_jax.config import LossConfig
from lamer_jax.fusion import settled

_MAX_LOG_RATIO = 20.0  # far inside the clipped region; keeps exp, and so the gradient, finite


def clipped_policy_loss(
    log_prob: jax.Array, old_log_prob: jax.Array, advantage: jax.Array, config: LossConfig
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Elementwise, with r the ratio of new to old probability:

    max(-A r, -A clip(r, 1 - clip_low, 1 + clip_high)), and where A < 0 at most -A dual_clip.

    Returns the loss, where the clip acted, and where the dual clip did.
    """
    ratio = jnp.exp(jnp.minimum(log_prob - old_log_prob, _MAX_LOG_RATIO))
    plain = -advantage * ratio
    bounded = -advantage * jnp.clip(ratio, 1 - config.clip_low, 1 + config.clip_high)
    clipped = bounded > plain
    dual_clipped = (advantage < 0) & (ratio > config.dual_clip)
    loss = jnp.where(clipped, bounded, plain)
    return jnp.where(dual_clipped, -advantage * config.dual_clip, loss), clipped, dual_clipped


def clipped_value_loss(
    value: jax.Array, old_value: jax.Array, target: jax.Array, config: LossConfig
) -> jax.Array:
    """Elementwise, max((V - G)^2, (V' - G)^2) / 2, with V' clipped to the old V +- value_clip."""
    chex.assert_equal_shape([value, old_value, target])
    bounded = old_value + jnp.clip(value - old_value, -config.value_clip, config.value_clip)
    return jnp.maximum((value - target) ** 2, (bounded - target) ** 2) / 2


def kl_divergence(log_probs: jax.Array, reference: jax.Array) -> jax.Array:
    """sum(p (log p - log q)) over the last axis: exact, as both distributions are at hand."""
    chex.assert_equal_shape([log_probs, reference])
    return settled(jnp.exp(log_probs) * (log_probs - reference)).sum(-1)


def entropy(log_probs: jax.Array) -> jax.Array:
    """-sum(p log p) over the last axis"""
    return -settled(jnp.exp(log_probs) * log_probs).sum(-1)
