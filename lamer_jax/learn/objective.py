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
    """What an update minimises.

    That is `token_loss`, weighted by `token_weights`, plus `value_weight` times the mean of
    `values` over steps.
    """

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
    log_prob, regulariser, policy_metrics = objective.read(predictions)
    tokens = tokens._replace(log_prob=jnp.where(tokens.mask, log_prob, 0))
    gap = jnp.abs(tokens.log_prob - tokens.old_log_prob)
    loss, loss_metrics = objective.function(tokens if old is None else old.applied(tokens))
    return loss_metrics | policy_metrics | {"loss": loss + regulariser, "logprob_gap": gap}


def token_weights(steps: Trials, aggregation: str) -> jax.Array:
    """Returns the weight of each step's reply tokens in the minibatch's loss, float[steps].

    token:     1 / reply tokens
    reply:     1 / (its reply's length x replies)
    constant:  1 / (the longest reply allowed x replies)
    sum:       1
    """
    length, replies = steps.reply_length, steps.live.sum().astype(jnp.float32)
    count = {
        "token": length.sum(),
        "reply": length * replies,
        "constant": steps.log_probs.shape[-1] * replies,
        "sum": jnp.float32(1),
    }[aggregation]
    return jnp.broadcast_to(1 / jnp.maximum(count, 1), length.shape)


def read_policy(
    predictions: Predictions, config: LossConfig, sampling: SamplingConfig
) -> tuple[jax.Array, jax.Array, Metrics]:
    """Returns each token's log-probability, its regulariser and their metrics, each [tokens].

    The regulariser is -entropy_bonus H(pi) + kl_weight KL(pi || reference).
    """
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
        untruncated = SamplingConfig(temperature=sampling.temperature)
        metrics["kl"] = kl_divergence(
            policy(logits, allowed, untruncated, None),
            policy(reference, allowed, untruncated, None),
        )
        regulariser += config.kl_weight * metrics["kl"]
    return _of_sampled(log_probs, sampled), regulariser, metrics


def reinforcement(
    function: LossFunction, config: LossConfig, sampling: SamplingConfig
) -> Objective:
    """Returns the objective of reinforcement learning, with `function` as its policy loss."""
    return Objective(
        functools.partial(read_policy, config=config, sampling=sampling),
        function,
        config.aggregation,
        functools.partial(clipped_value_loss, config=config),
        config.value_weight,
    )


def likelihood(sampling: SamplingConfig) -> Objective:
    """Returns the objective sum(advantage log pi(token)), with the policy of the sampler."""

    def read(predictions: Predictions) -> tuple[jax.Array, jax.Array, Metrics]:
        policy = jax.vmap(log_policy, (0, 0, None, 0))
        log_probs = policy(predictions.logits, predictions.allowed, sampling, predictions.sampled)
        log_prob = _of_sampled(log_probs, predictions.sampled)
        return log_prob, jnp.zeros_like(log_prob), {}

    return Objective(read, lambda tokens: (tokens.advantage * tokens.log_prob, {}), "sum")


def _read_unmasked(predictions: Predictions) -> tuple[jax.Array, jax.Array, Metrics]:
    """Returns log-probabilities over the whole vocabulary, with no regulariser and no metrics."""
    log_prob = _of_sampled(jax.nn.log_softmax(predictions.logits), predictions.sampled)
    return log_prob, jnp.zeros_like(log_prob), {}


# -log pi(token), over the whole vocabulary
IMITATION = Objective(_read_unmasked, lambda tokens: (-tokens.log_prob, {}))


def blank_tokens(count: int) -> ReplyTokens:
    """Returns `count` reply tokens whose fields are all 0, for tracing a loss function."""
    return ReplyTokens(
        log_prob=jnp.zeros(count, jnp.float32),
        old_log_prob=jnp.zeros(count, jnp.float32),
        advantage=jnp.zeros(count, jnp.float32),
        mask=jnp.zeros(count, jnp.bool),
        reply=jnp.zeros(count, jnp.int32),
    )


def needs_whole_replies(function: LossFunction) -> bool:
    """Returns whether a loss function reads `ReplyTokens.reply`.

    A function that never reads it cannot tell which tokens share a reply, so it needs no whole
    replies.
    """
    jaxpr = jax.make_jaxpr(lambda tokens: function(tokens))(blank_tokens(8)).jaxpr
    reply = jaxpr.invars[ReplyTokens._fields.index("reply")]
    used = list(jaxpr.outvars)
    for equation in jaxpr.eqns:
        used.extend(equation.invars)
    return any(var is reply for var in used)


def _of_sampled(log_probs: jax.Array, sampled: jax.Array) -> jax.Array:
    """Picks each sampled token's entry from [tokens, vocab], which gives [tokens]."""
    return jax.vmap(lambda row, token: row[token])(log_probs, sampled)
