"""The gradient of an objective over a minibatch, accumulated over its packed microbatches."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from lamer_jax.learn.loss import ReplyTokens
from lamer_jax.learn.microbatch import (
    Chunks,
    Heads,
    Setup,
    hidden_states,
    predictions,
    reply_log_probs,
    take_rows,
)
from lamer_jax.learn.objective import (
    LossFunction,
    Objective,
    OldPolicy,
    Predictions,
    blank_tokens,
    needs_whole_replies,
    token_loss,
    token_weights,
)
from lamer_jax.learn.packing import Microbatch, pack, read_microbatch
from lamer_jax.model import sharding
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.kinds import alignment
from lamer_jax.rollout.trials import Trials

Stats = dict[str, jax.Array]  # the loss, and the means of the metrics


class Batch(NamedTuple):
    """What is trained on. Arrays begin with [tasks, trials, steps], or in a minibatch [steps]."""

    trials: Trials
    advantage: jax.Array  # one for each step, or float[..., max_reply]: one for each token
    value_target: jax.Array | None = None  # for a model with a value head
    old_log_probs: jax.Array | None = None  # float[..., max_reply], in place of the sampler's


def gradient(
    model: Decoder,
    minibatch: Batch,
    reference: Decoder | None,
    setup: Setup,
    on_policy: jax.Array | bool = False,
) -> tuple[Decoder, Stats, jax.Array]:
    """Differentiates the loss of a minibatch.

    `reference` holds the trained weights of the KL term's policy. `on_policy` says that `model`
    itself has sampled the minibatch, so that every ratio is exactly 1.

    Returns the gradient, shaped like `model.trained()`, the statistics, and the number of tokens
    that went through the model.
    """
    chex.assert_rank(minibatch.trials.tokens, 2)
    chex.assert_equal_shape_prefix([minibatch.trials.reward, minibatch.advantage], 1)
    hardware = setup.hardware
    return hardware.on_each(
        functools.partial(_device_gradient, setup),
        in_specs=(hardware.specs(model), jax.P(), hardware.specs(reference), jax.P()),
        out_specs=(hardware.specs(model.trained()), jax.P(), jax.P()),
    )(model, minibatch, reference, jnp.asarray(on_policy))


def no_stats(objective: Objective, reference: Decoder | None, batch: Batch) -> Stats:
    """Returns a zero for each of the statistics that `gradient` returns."""
    logits = jnp.zeros((1, 1))
    tokens = blank_tokens(1)
    reference_logits = None if reference is None else logits
    blank = Predictions(logits, reference_logits, logits == 0, tokens.reply, tokens.mask)
    names = list(jax.eval_shape(functools.partial(token_loss, objective=objective), blank, tokens))
    if objective.values is not None and batch.value_target is not None:
        names.append("value_loss")
    return dict.fromkeys(names, jnp.float32(0))


def _device_gradient(
    setup: Setup, model: Decoder, minibatch: Batch, reference: Decoder | None, on_policy: jax.Array
) -> tuple[Decoder, Stats, jax.Array]:
    """Computes `gradient` on one device's shards.

    Every device packs the whole minibatch alike, and the replicas take the microbatches in turn.
    """
    steps, replicas = minibatch.trials, setup.hardware.replicas
    length = setup.microbatching.tokens
    packing = pack(steps, length, replicas, alignment(model.arch))
    came_stacked = model.stack is not None
    model = model.stacked(setup.hardware.kernels)
    if reference is not None:
        reference = reference.stacked(setup.hardware.kernels)

    @jax.named_scope("microbatch")
    def add(turn: jax.Array, totals: tuple[Decoder, Stats]) -> tuple[Decoder, Stats]:
        # A replica with none left reads an empty one: the others need its shards of the weights.
        packed = read_microbatch(steps, packing, turn * replicas + sharding.replica(), length)
        contribution = _microbatch_gradient(setup, model, minibatch, reference, packed, on_policy)
        return _add(totals, contribution)

    zeros = _zeros(model.trained()), no_stats(setup.objective, reference, minibatch)
    turns = -(-packing.microbatches // replicas)
    grads, stats = jax.lax.fori_loop(0, turns, add, zeros)
    tokens = (packing.end - packing.shared).sum()
    if not came_stacked:
        grads = grads.unstacked()
    return sharding.total_gradient(grads), sharding.total(stats), tokens


def _microbatch_gradient(
    setup: Setup,
    model: Decoder,
    minibatch: Batch,
    reference: Decoder | None,
    packed: Microbatch,
    on_policy: jax.Array,
) -> tuple[Decoder, Stats]:
    """Returns what one microbatch adds to the gradient and to the statistics.

    The number of reply tokens varies, and a loop of varying length has no reverse mode. So each
    chunk of them is differentiated on the spot, and the sum goes back through the trunk.
    """
    steps, objective = minibatch.trials, setup.objective

    def trunk(trained: Decoder) -> tuple[jax.Array, Heads]:
        return hidden_states(setup, model.updated(trained), steps, packed)

    reference_output = None if reference is None else trunk(reference)
    (hidden, heads), backward = jax.vjp(trunk, model.trained())
    chunks = Chunks.of(packed, setup.hardware.platform)
    tokens, old = _reply_tokens(minibatch, packed, on_policy)

    tangent = None
    if needs_whole_replies(objective.function):  # A reply may span chunks, so read all first.
        log_prob = reply_log_probs(setup, steps, heads, hidden, packed)
        tangent = _Tangent.of(objective.function, old.applied(tokens._replace(log_prob=log_prob)))

    @jax.named_scope("logits")
    def add_chunk(chunk: jax.Array, carry: tuple) -> tuple:
        d_hidden, d_heads, stats = carry
        rows = chunks.rows(chunk)
        chunk_objective = objective
        if tangent is not None:
            chunk_objective = objective._replace(function=take_rows(tangent, rows))
        loss = functools.partial(_chunk_loss, setup._replace(objective=chunk_objective), minibatch)
        reference_logits = None
        if reference_output is not None:
            reference_hidden, reference_heads = reference_output
            reference_logits = reference_heads.tokens.logits(take_rows(reference_hidden, rows))
        (chunk_d_heads, chunk_d_hidden), chunk_stats = jax.grad(loss, (0, 1), has_aux=True)(
            heads, *take_rows((hidden, packed, tokens, old), rows), reference_logits
        )
        d_heads, stats = _add((d_heads, stats), (chunk_d_heads, chunk_stats))
        return d_hidden.at[rows].set(chunk_d_hidden, mode="drop"), d_heads, stats

    zeros = _zeros(hidden), _zeros(heads), no_stats(objective, reference, minibatch)
    d_hidden, d_heads, stats = jax.lax.fori_loop(0, chunks.number, add_chunk, zeros)
    (grads,) = backward((d_hidden, d_heads))
    return grads, stats


class _Tangent(NamedTuple):
    """A loss function's tangent: it has the same value and gradient, but token by token."""

    loss: jax.Array
    metrics: Stats
    slope: jax.Array

    @classmethod
    def of(cls, function: LossFunction, tokens: ReplyTokens) -> "_Tangent":
        """Returns the tangent of `function` at `tokens.log_prob`.

        A reply's tokens all have the same weight in the loss, so the weights can be applied
        afterwards.
        """

        def total(log_prob: jax.Array) -> tuple[jax.Array, Any]:
            loss, metrics = function(tokens._replace(log_prob=log_prob))
            return loss.sum(where=tokens.mask), (loss, metrics)

        slope, (loss, metrics) = jax.grad(total, has_aux=True)(tokens.log_prob)
        return cls(loss, metrics, slope)

    def __call__(self, tokens: ReplyTokens) -> tuple[jax.Array, Stats]:
        change = tokens.log_prob - jax.lax.stop_gradient(tokens.log_prob)
        return self.loss + self.slope * change, self.metrics


def _reply_tokens(
    minibatch: Batch, packed: Microbatch, on_policy: jax.Array
) -> tuple[ReplyTokens, OldPolicy]:
    """Returns a microbatch's reply tokens and their old policy, with arrays of [length].

    The new log-probabilities are still 0. No reply spans two microbatches.
    """
    step, index, mask = packed.step, packed.reply_index, packed.trained
    sampled = jnp.where(mask, minibatch.trials.log_probs[step, index], 0)
    old = sampled
    if minibatch.old_log_probs is not None:
        old = jnp.where(mask, minibatch.old_log_probs[step, index], 0)
    is_by_token = minibatch.advantage.ndim == 2
    advantage = minibatch.advantage[step, index] if is_by_token else minibatch.advantage[step]
    advantage = jnp.where(mask, advantage, 0)
    reply = jnp.maximum(jnp.cumsum(mask & (index == 0)) - 1, 0)
    tokens = ReplyTokens(jnp.zeros_like(sampled), sampled, advantage, mask, reply)
    return tokens, OldPolicy(old, jnp.broadcast_to(on_policy, mask.shape))


def _chunk_loss(
    setup: Setup,
    minibatch: Batch,
    heads: Heads,
    hidden: jax.Array,
    chunk: Microbatch,
    tokens: ReplyTokens,
    old: OldPolicy,
    reference_logits: jax.Array | None,
) -> tuple[jax.Array, Stats]:
    """Returns what the tokens of `hidden`, [tokens, width], add to the loss and the statistics."""
    steps, step, objective = minibatch.trials, chunk.step, setup.objective
    predicted = predictions(setup, steps, heads, hidden, chunk, reference_logits)
    # The devices of a replica all compute its loss, so each counts a part of it.
    part = setup.hardware.replicas / setup.hardware.mesh.size

    def total(x: jax.Array, aggregation: str) -> jax.Array:
        weights = part * token_weights(steps, aggregation)[step]
        return (jnp.where(chunk.trained, x, 0) * weights).sum()

    stats = {
        name: total(x, objective.aggregation if name == "loss" else "token")
        for name, x in token_loss(predicted, tokens, objective, old).items()
    }
    if heads.value and objective.values and minibatch.value_target is not None:
        values = heads.value.estimate(hidden), steps.value[step], minibatch.value_target[step]
        first = chunk.trained & (chunk.reply_index == 0)
        error = jnp.where(first, objective.values(*values), 0).sum()
        stats["value_loss"] = error * (part / jnp.maximum(steps.live.sum(), 1))
        stats["loss"] += objective.value_weight * stats["value_loss"]
    return stats["loss"], stats


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)
