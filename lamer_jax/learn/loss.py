"""The terms of the loss. `clip`, `gspo` and `cispo` are the built-in values of `loss.function`."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from lamer_jax.config import LossConfig
from lamer_jax.fusion import unfused

_MAX_LOG_RATIO = 20.0  # far inside the clipped region; keeps exp, and so the gradient, finite

Metrics = dict[str, jax.Array]  # each [tokens]


class ReplyTokens(NamedTuple):
    """The tokens of several whole replies, which are passed to a `loss.function`.

    The replies are laid end to end, and every field has the shape [tokens]. Where `mask` is false,
    `log_prob`, `old_log_prob` and `advantage` are 0.

    Attributes:
        log_prob: The token's log-probability under the current weights.
        old_log_prob: The token's log-probability under the weights that sampled it.
        advantage: The advantage of the token's reply, or the token's own if it was given one.
        mask: Whether the entry is a token of a reply.
        reply: The index of the token's reply, counted from 0.
    """

    log_prob: jax.Array
    old_log_prob: jax.Array
    advantage: jax.Array
    mask: jax.Array
    reply: jax.Array

    def reply_sum(self, x: jax.Array) -> jax.Array:
        """Returns, for each token, the sum of `x` over that token's reply. `x` is [tokens]."""
        return jax.ops.segment_sum(jnp.where(self.mask, x, 0), self.reply, len(x))[self.reply]

    def reply_mean(self, x: jax.Array) -> jax.Array:
        """Returns, for each token, the mean of `x` over that token's reply. `x` is [tokens]."""
        return self.reply_sum(x) / jnp.maximum(self.reply_sum(jnp.ones_like(x)), 1)


def clip(tokens: ReplyTokens, config: LossConfig) -> tuple[jax.Array, Metrics]:
    """Returns PPO's clipped loss, which the paper uses, and its metrics, each [tokens].

    Each token has its own ratio r of new to old probability.
    """
    return clipped_policy_loss(tokens.log_prob - tokens.old_log_prob, tokens.advantage, config)


def gspo(tokens: ReplyTokens, config: LossConfig) -> tuple[jax.Array, Metrics]:
    """Returns GSPO's loss (arXiv 2507.18071) and its metrics, each [tokens].

    A reply's tokens share one ratio, exp(mean of log r). This is that paper's token-level form. It
    has the same gradient while a reply's tokens have one advantage, and otherwise gives each token
    its own.
    """
    shared = jax.lax.stop_gradient(tokens.reply_mean(tokens.log_prob - tokens.old_log_prob))
    log_ratio = shared + (tokens.log_prob - jax.lax.stop_gradient(tokens.log_prob))
    return clipped_policy_loss(log_ratio, tokens.advantage, config)


def cispo(tokens: ReplyTokens, config: LossConfig) -> tuple[jax.Array, Metrics]:
    """Returns CISPO's loss (arXiv 2506.13585) and its metrics, each [tokens].

    The loss is -stop_gradient(clip(r, 1 - clip_low, 1 + clip_high)) A log p.
    """
    ratio = jax.lax.stop_gradient(_ratio(tokens.log_prob - tokens.old_log_prob))
    weight = jnp.clip(ratio, 1 - config.clip_low, 1 + config.clip_high)
    return -weight * tokens.advantage * tokens.log_prob, {"clip_fraction": weight != ratio}


def clipped_policy_loss(
    log_ratio: jax.Array, advantage: jax.Array, config: LossConfig
) -> tuple[jax.Array, Metrics]:
    """Returns the clipped policy loss of each element, and whether it was clipped.

    The loss is max(-A r, -A clip(r, 1 - clip_low, 1 + clip_high)). Where A < 0, it is at most -A
    dual_clip.
    """
    ratio = _ratio(log_ratio)
    plain = -advantage * ratio
    bounded = -advantage * jnp.clip(ratio, 1 - config.clip_low, 1 + config.clip_high)
    clipped = bounded > plain
    loss = jnp.where(clipped, bounded, plain)
    dual_clipped = jnp.zeros_like(clipped)
    if config.dual_clip is not None:
        dual_clipped = (advantage < 0) & (ratio > config.dual_clip)
        loss = jnp.where(dual_clipped, -advantage * config.dual_clip, loss)
    return loss, {"clip_fraction": clipped, "dual_clip_fraction": dual_clipped}


def clipped_value_loss(
    value: jax.Array, old_value: jax.Array, target: jax.Array, config: LossConfig
) -> jax.Array:
    """Returns the clipped value loss of each element.

    The loss is max((V - G)^2, (V' - G)^2) / 2, where V' is V clipped to the old V +- value_clip.
    """
    chex.assert_equal_shape([value, old_value, target])
    bounded = old_value + jnp.clip(value - old_value, -config.value_clip, config.value_clip)
    return jnp.maximum((value - target) ** 2, (bounded - target) ** 2) / 2


def kl_divergence(log_probs: jax.Array, reference: jax.Array) -> jax.Array:
    """Returns the exact KL divergence, sum(p (log p - log q)), over the last axis."""
    chex.assert_equal_shape([log_probs, reference])
    return unfused(jnp.exp(log_probs) * (log_probs - reference)).sum(-1)


def _ratio(log_ratio: jax.Array) -> jax.Array:
    return jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO))
