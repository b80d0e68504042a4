"""The terms of the loss. `clip`, `gspo` and `cispo` are the built-in values of `loss.function`."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from lamer_jax.config import LossConfig
from lamer_jax.fusion import settled

_MAX_LOG_RATIO = 20.0  # far inside the clipped region; keeps exp, and so the gradient, finite

Metrics = dict[str, jax.Array]  # each [tokens]


class ReplyTokens(NamedTuple):
    """What a loss function sees: some whole replies, laid end to end. Every field is [tokens]."""

    log_prob: jax.Array  # of the sampled token, under the weights as they are
    old_log_prob: jax.Array  # the same under the weights that sampled it
    advantage: jax.Array  # that of its reply
    mask: jax.Array  # bool: it is a reply's token. Elsewhere the three above are 0.
    reply: jax.Array  # int: which reply it belongs to, from 0

    def reply_sum(self, x: jax.Array) -> jax.Array:
        """Gives each token the sum of x, [tokens], over its reply."""
        return jax.ops.segment_sum(jnp.where(self.mask, x, 0), self.reply, len(x))[self.reply]

    def reply_mean(self, x: jax.Array) -> jax.Array:
        """Gives each token the mean of x, [tokens], over its reply."""
        return self.reply_sum(x) / jnp.maximum(self.reply_sum(jnp.ones_like(x)), 1)


def clip(tokens: ReplyTokens, config: LossConfig) -> tuple[jax.Array, Metrics]:
    """PPO's, and the paper's: each token has its own ratio r of new to old probability."""
    return clipped_policy_loss(tokens.log_prob - tokens.old_log_prob, tokens.advantage, config)


def gspo(tokens: ReplyTokens, config: LossConfig) -> tuple[jax.Array, Metrics]:
    """arXiv 2507.18071: a reply's tokens share one ratio, exp(mean of log r)."""
    log_ratio = tokens.reply_mean(tokens.log_prob - tokens.old_log_prob)
    return clipped_policy_loss(log_ratio, tokens.advantage, config)


def cispo(tokens: ReplyTokens, config: LossConfig) -> tuple[jax.Array, Metrics]:
    """arXiv 2506.13585: -stop_gradient(clip(r, 1 - clip_low, 1 + clip_high)) A log p"""
    ratio = jax.lax.stop_gradient(_ratio(tokens.log_prob - tokens.old_log_prob))
    weight = jnp.clip(ratio, 1 - config.clip_low, 1 + config.clip_high)
    return -weight * tokens.advantage * tokens.log_prob, {"clip_fraction": weight != ratio}


FUNCTIONS = {"clip": clip, "gspo": gspo, "cispo": cispo}


def clipped_policy_loss(
    log_ratio: jax.Array, advantage: jax.Array, config: LossConfig
) -> tuple[jax.Array, Metrics]:
    """Elementwise:

    max(-A r, -A clip(r, 1 - clip_low, 1 + clip_high)), and where A < 0 at most -A dual_clip.
    """
    ratio = _ratio(log_ratio)
    plain = -advantage * ratio
    bounded = -advantage * jnp.clip(ratio, 1 - config.clip_low, 1 + config.clip_high)
    clipped = bounded > plain
    loss, dual_clipped = jnp.where(clipped, bounded, plain), jnp.zeros_like(clipped)
    if config.dual_clip is not None:
        dual_clipped = (advantage < 0) & (ratio > config.dual_clip)
        loss = jnp.where(dual_clipped, -advantage * config.dual_clip, loss)
    return loss, {"clip_fraction": clipped, "dual_clip_fraction": dual_clipped}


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


def _ratio(log_ratio: jax.Array) -> jax.Array:
    return jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO))
