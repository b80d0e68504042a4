"""The gradient of an objective over a minibatch, accumulated over its packed microbatches."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from lamer_jax.config import TrainConfig
from lamer_jax.learn.objective import Objective, Stats, Tokens
from lamer_jax.learn.packing import Microbatch, pack, read_microbatch
from lamer_jax.model import sharding
from lamer_jax.model.blockwise_attention import block_size
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.layers import Embedding, ValueHead
from lamer_jax.model.sharding import Hardware
from lamer_jax.model.tree_attention import tree_attention
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.grammar import Grammar

# Logits exist for this many reply tokens at a time.
LOGIT_ROWS = {"cpu": 256, "gpu": 1024, "tpu": 256}


class Batch(NamedTuple):
    """What is trained on. Arrays begin with [tasks, trials, steps], or in a minibatch [steps]."""

    trials: Trials
    advantage: jax.Array
    value_target: jax.Array | None = None  # for a model with a value head


class Setup(NamedTuple):
    """What stays the same for every minibatch."""

    objective: Objective
    grammar: Grammar
    train: TrainConfig
    hardware: Hardware


class _Heads(NamedTuple):
    tokens: Embedding
    value: ValueHead | None


def microbatch_length(config: TrainConfig, steps: int, max_context: int) -> int:
    """`train.microbatch_tokens`, but enough for any one step and no more than `steps` fill."""
    length = min(max(config.microbatch_tokens, max_context), steps * max_context)
    return length + -length % block_size(max_context)


def gradient(
    model: Decoder, minibatch: Batch, reference: Decoder | None, setup: Setup
) -> tuple[Decoder, Stats, jax.Array]:
    """`reference` holds the trained weights of the KL term's policy.

    Returns the gradient, shaped like `model.trained()`, the statistics, and the number of tokens
    that went through the model.
    """
    chex.assert_rank(minibatch.trials.tokens, 2)
    chex.assert_equal_shape([minibatch.trials.reward, minibatch.advantage])
    hardware = setup.hardware
    return hardware.on_each(
        functools.partial(_device_gradient, setup),
        in_specs=(hardware.specs(model), jax.P(), hardware.specs(reference)),
        out_specs=(hardware.specs(model.trained()), jax.P(), jax.P()),
    )(model, minibatch, reference)


def _device_gradient(
    setup: Setup, model: Decoder, minibatch: Batch, reference: Decoder | None
) -> tuple[Decoder, Stats, jax.Array]:
    """Every device packs the whole minibatch alike, and replicas take the microbatches in turn."""
    steps, replicas = minibatch.trials, setup.hardware.replicas
    length = microbatch_length(setup.train, *steps.tokens.shape)
    packing = pack(steps, length)

    @jax.named_scope("microbatch")
    def add(turn: jax.Array, totals: tuple[Decoder, Stats]) -> tuple[Decoder, Stats]:
        # A replica with none left reads an empty one: the others need its shards of the weights.
        packed = read_microbatch(steps, packing, turn * replicas + sharding.replica(), length)
        return _add(totals, _microbatch_gradient(setup, model, minibatch, reference, packed))

    nothing = _zeros(model.trained()), _no_stats()
    grads, stats = jax.lax.fori_loop(0, -(-packing.microbatches // replicas), add, nothing)
    tokens = (packing.end - packing.shared).sum()
    return sharding.total_gradient(grads), sharding.total(stats), tokens


def _microbatch_gradient(
    setup: Setup, model: Decoder, minibatch: Batch, reference: Decoder | None, packed: Microbatch
) -> tuple[Decoder, Stats]:
    """The number of reply tokens varies, and a loop of varying length has no reverse mode.

    So each chunk of them is differentiated on the spot, and the sum goes back through the trunk.
    """
    length, depth = len(packed.tokens), minibatch.trials.tokens.shape[-1]
    at_once = min(LOGIT_ROWS[setup.hardware.platform], length // 8)
    attend = tree_attention(packed.positions, depth, setup.hardware.kernels)

    def trunk(trained: Decoder) -> tuple[jax.Array, _Heads]:
        whole, inputs = model.updated(trained), (packed.tokens[None], packed.positions[None])
        hidden, _ = whole(*inputs, attend, remat=setup.train.remat)
        heads = _Heads(whole.head, whole.value_head)
        return hidden[0], sharding.map_weights(sharding.gather, heads)

    anchor = None if reference is None else trunk(reference)
    (hidden, heads), backward = jax.vjp(trunk, model.trained())
    (replies,) = jnp.nonzero(packed.trained, size=length + at_once, fill_value=length)
    differentiate = jax.grad(functools.partial(_chunk_loss, setup, minibatch), (0, 1), has_aux=True)

    @jax.named_scope("logits")
    def add_chunk(chunk: jax.Array, carry: tuple) -> tuple:
        d_hidden, d_heads, stats = carry
        rows = jax.lax.dynamic_slice_in_dim(replies, chunk * at_once, at_once)

        def pick(x: jax.Array) -> jax.Array:
            return x.at[rows].get(mode="fill", fill_value=0)

        anchored = None if anchor is None else anchor[1].tokens.logits(pick(anchor[0]))
        picked = jax.tree.map(pick, (hidden, packed))
        (g_heads, g_hidden), more = differentiate(heads, *picked, anchored)
        return d_hidden.at[rows].set(g_hidden, mode="drop"), *_add(
            (d_heads, stats), (g_heads, more)
        )

    chunks, nothing = -(-packed.trained.sum() // at_once), (*_zeros((hidden, heads)), _no_stats())
    d_hidden, d_heads, stats = jax.lax.fori_loop(0, chunks, add_chunk, nothing)
    return backward((d_hidden, d_heads))[0], stats


def _chunk_loss(
    setup: Setup,
    minibatch: Batch,
    heads: _Heads,
    hidden: jax.Array,
    chunk: Microbatch,
    reference_logits: jax.Array | None,
) -> tuple[jax.Array, Stats]:
    """What the tokens of `hidden`, [tokens, width], add to the minibatch's means."""
    steps, step, index, objective = minibatch.trials, chunk.step, chunk.reply_index, setup.objective
    masks = steps.grammar_states[step, index], steps.legal[step], steps.limit[step] - index
    tokens = Tokens(
        logits=heads.tokens.logits(hidden),
        reference_logits=reference_logits,
        allowed=jax.vmap(setup.grammar.allowed)(*masks),
        sampled=steps.tokens[step, steps.prompt_length[step] + index],
        old_log_prob=steps.log_probs[step, index],
        advantage=minibatch.advantage[step],
    )
    # The devices of a replica all compute its loss, so each counts a part of it.
    part = setup.hardware.replicas / setup.hardware.mesh.size
    share = part / jnp.maximum(steps.reply_length.sum(), 1)
    stats = objective.tokens(tokens)
    stats = jax.tree.map(lambda x: jnp.where(chunk.trained, x, 0).sum() * share, stats)
    if heads.value and objective.values and minibatch.value_target is not None:
        values = heads.value.estimate(hidden), steps.value[step], minibatch.value_target[step]
        error = jnp.where(chunk.trained & (index == 0), objective.values(*values), 0).sum()
        error *= part / jnp.maximum(steps.live.sum(), 1)
        stats = stats._replace(loss=stats.loss + objective.value_weight * error, value_loss=error)
    return stats.loss, stats


def _no_stats() -> Stats:
    return Stats(*jnp.zeros(len(Stats._fields)))


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)
