"""What an update minimises: functions of arrays, to hold against the paper."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from lamer_jax.config import LossConfig, SamplingConfig
from lamer_jax.learn.loss import Metrics, ReplyTokens, clipped_value_loss, kl_divergence
from lamer_jax.rollout.policy import entropy, log_policy
from lamer_jax.rollout.trials import Trials

LossFunction = Callable[[ReplyTokens], tuple[jax.Array, Metrics]]


class Predictions(NamedTuple):
    """Reply tokens, each with the distribution that predicts it."""

    logits: jax.Array  # float[tokens, vocab]
    reference_logits: jax.Array | None  # the same of the KL term's policy
    allowed: jax.Array  # bool[tokens, vocab]: the mask that it was sampled under
    sampled: jax.Array  # int[tokens]
    reflection: jax.Array  # bool[tokens]: it is a reflection's, and not a turn's


class Objective(NamedTuple):
    """`token_loss`, weighted by `token_weights`, plus the mean of `values` over steps."""

    # -> each token's log-probability, its terms of the whole distribution, and their metrics
    read: Callable[[Predictions], tuple[jax.Array, jax.Array, Metrics]]
    function: LossFunction
    aggregation: str = "token"
    values: Callable[..., jax.Array] | None = None  # (value, the sampler's, target) -> loss
    value_weight: float = 0


class OldPolicy(NamedTuple):
    """What the ratio of each token is taken against. Both arrays are [tokens]."""

    log_prob: jax.Array
    is_current: jax.Array  # bool: no weight has moved, so the new log-probability is the old one

    def applied(self, tokens: ReplyTokens) -> ReplyTokens:
        """Returns `tokens` with this policy's `old_log_prob`."""
        new = jax.lax.stop_gradient(tokens.log_prob)
        return tokens._replace(old_log_prob=jnp.where(self.is_current, new, self.log_prob))


def token_loss(
    predictions: Predictions,
    tokens: ReplyTokens,
    objective: Objective,
    old: OldPolicy | None = None,
) -> Metrics:
    """Returns each token's `loss`, and its metrics. With `clip` the loss is

    -min(r A, clip(r) A) - entropy_bonus H(pi) + kl_weight KL(pi || reference)

    `tokens.log_prob` is replaced. `tokens.old_log_prob` is the sampler's, which `logprob_gap` is
    measured against. The ratio r is taken against it too, unless `old` is given.
    """
    chex.assert_rank(predictions.logits, 2)
    chex.assert_equal_shape([predictions.logits, predictions.allowed])
    chex.assert_shape([predictions.sampled, *tokens], predictions.logits.shape[:1])
    log_prob, regulariser, measured = objective.read(predictions)
    tokens = tokens._replace(log_prob=jnp.where(tokens.mask, log_prob, 0))
    gap = jnp.abs(tokens.log_prob - tokens.old_log_prob)
    loss, own = objective.function(tokens if old is None else old.applied(tokens))
    return own | measured | {"loss": loss + regulariser, "logprob_gap": gap}


def token_weights(steps: Trials, aggregation: str) -> jax.Array:
    """float[steps]: what the loss of each of a step's reply tokens counts in the minibatch's.

    token:     1 / reply tokens
    reply:     1 / (its reply's length x replies)
    constant:  1 / (the longest reply allowed x replies)
    """
    length, replies = steps.reply_length, steps.live.sum().astype(jnp.float32)
    count = {
        "token": length.sum(),
        "reply": length * replies,
        "constant": steps.log_probs.shape[-1] * replies,
    }[aggregation]
    return jnp.broadcast_to(1 / jnp.maximum(count, 1), length.shape)


def read_policy(
    predictions: Predictions, config: LossConfig, sampling: SamplingConfig
) -> tuple[jax.Array, jax.Array, Metrics]:
    """log pi(token), and -entropy_bonus H(pi) + kl_weight KL(pi || reference)"""
    logits, reference, allowed, sampled, reflection = predictions
    policy = jax.vmap(log_policy, (0, 0, None, 0))
    log_probs = policy(logits, allowed, sampling, sampled)
    metrics = {"entropy": entropy(log_probs)}
    bonus: float | jax.Array = config.entropy_bonus
    if config.reflection_entropy_bonus is not None:
        bonus = jnp.where(reflection, config.reflection_entropy_bonus, bonus)
    regulariser = -bonus * metrics["entropy"]
    if reference is not None:
        # Without top-k and top-p, under which the two policies would have different supports.
        whole = SamplingConfig(temperature=sampling.temperature)
        both = (policy(each, allowed, whole, None) for each in (logits, reference))
        metrics["kl"] = kl_divergence(*both)
        regulariser += config.kl_weight * metrics["kl"]
    return _of_sampled(log_probs, sampled), regulariser, metrics


def reinforcement(
    function: LossFunction, config: LossConfig, sampling: SamplingConfig
) -> Objective:
    return Objective(
        functools.partial(read_policy, config=config, sampling=sampling),
        function,
        config.aggregation,
        functools.partial(clipped_value_loss, config=config),
        config.value_weight,
    )


def _read_unmasked(predictions: Predictions) -> tuple[jax.Array, jax.Array, Metrics]:
    log_prob = _of_sampled(jax.nn.log_softmax(predictions.logits), predictions.sampled)
    return log_prob, jnp.zeros_like(log_prob), {}


# -log pi(token), over the whole vocabulary
IMITATION = Objective(_read_unmasked, lambda tokens: (-tokens.log_prob, {}))


def blank_tokens(count: int) -> ReplyTokens:
    kinds = (*[jnp.float32] * 3, jnp.bool, jnp.int32)
    return ReplyTokens(*(jnp.zeros(count, kind) for kind in kinds))


def needs_whole_replies(function: LossFunction) -> bool:
    """One that never reads `reply` cannot tell a reply's other tokens, so it needs none of them."""
    jaxpr = jax.make_jaxpr(lambda tokens: function(tokens))(blank_tokens(8)).jaxpr
    read = [*jaxpr.outvars, *(var for equation in jaxpr.eqns for var in equation.invars)]
    return any(var is jaxpr.invars[ReplyTokens._fields.index("reply")] for var in read)


def _of_sampled(log_probs: jax.Array, sampled: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, token: row[token])(log_probs, sampled)
