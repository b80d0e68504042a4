"""What an update minimises: functions of arrays, to hold against the paper."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from lamer_jax.config import LossConfig, SamplingConfig
from lamer_jax.learn.loss import clipped_policy_loss, clipped_value_loss, entropy, kl_divergence
from lamer_jax.rollout.policy import log_policy


class Tokens(NamedTuple):
    """Reply tokens, each with the distribution that predicts it."""

    logits: jax.Array  # float[tokens, vocab]
    reference_logits: jax.Array | None  # the same of the KL term's policy
    allowed: jax.Array  # bool[tokens, vocab]: the mask that it was sampled under
    sampled: jax.Array  # int[tokens]
    old_log_prob: jax.Array  # float[tokens]: the sampler's
    advantage: jax.Array  # float[tokens]: that of its step


class Stats(NamedTuple):
    """Of each token, or their means over a minibatch. A term that is not in the loss is 0."""

    loss: jax.Array
    entropy: Any = 0.0
    logprob_gap: Any = 0.0  # |log-probability now - the sampler's|
    clip_fraction: Any = 0.0
    dual_clip_fraction: Any = 0.0
    kl: Any = 0.0
    value_loss: Any = 0.0  # a mean over steps


def policy_loss(tokens: Tokens, config: LossConfig, sampling: SamplingConfig) -> Stats:
    """The paper's loss for each token, with r its probability now over the sampler's:

    -min(r A, clip(r) A) - entropy_bonus H(pi) + kl_weight KL(pi || reference)
    """
    chex.assert_rank(tokens.logits, 2)
    chex.assert_equal_shape([tokens.logits, tokens.allowed])
    chex.assert_shape(
        [tokens.sampled, tokens.old_log_prob, tokens.advantage], tokens.logits.shape[:1]
    )
    policy = jax.vmap(log_policy, (0, 0, None, 0))
    log_probs = policy(tokens.logits, tokens.allowed, sampling, tokens.sampled)
    new, old = _of_sampled(log_probs, tokens), tokens.old_log_prob
    loss, clipped, dual_clipped = clipped_policy_loss(new, old, tokens.advantage, config)
    spread = entropy(log_probs)
    loss -= config.entropy_bonus * spread
    stats = Stats(loss, spread, jnp.abs(new - old), clipped, dual_clipped)
    if tokens.reference_logits is None:
        return stats
    # Without top-k and top-p, under which the two policies would have different supports.
    whole = SamplingConfig(temperature=sampling.temperature)
    both = tokens.logits, tokens.reference_logits
    kl = kl_divergence(*(policy(logits, tokens.allowed, whole, None) for logits in both))
    return stats._replace(loss=loss + config.kl_weight * kl, kl=kl)


def imitation_loss(tokens: Tokens) -> Stats:
    """-log pi(token), over the whole vocabulary"""
    chex.assert_shape(tokens.sampled, tokens.logits.shape[:1])
    return Stats(-_of_sampled(jax.nn.log_softmax(tokens.logits), tokens))


class Objective(NamedTuple):
    """The mean of `tokens` over a minibatch's reply tokens, plus that of `values` over steps."""

    tokens: Callable[[Tokens], Stats]
    values: Callable[..., jax.Array] | None = None  # (value, the sampler's, target) -> loss
    value_weight: float = 0


IMITATION = Objective(imitation_loss)


def reinforcement(config: LossConfig, sampling: SamplingConfig) -> Objective:
    return Objective(
        functools.partial(policy_loss, config=config, sampling=sampling),
        functools.partial(clipped_value_loss, config=config),
        config.value_weight,
    )


def _of_sampled(log_probs: jax.Array, tokens: Tokens) -> jax.Array:
    return jax.vmap(lambda row, token: row[token])(log_probs, tokens.sampled)
