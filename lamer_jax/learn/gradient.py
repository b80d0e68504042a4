"""The loss and gradient of a minibatch, accumulated over its logs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lamer_jax.config import Config, SamplingConfig
from lamer_jax.learn.loss import clipped_policy_loss, clipped_value_loss, entropy, kl_divergence
from lamer_jax.learn.packing import Log, pack, read_log
from lamer_jax.model import sharding
from lamer_jax.model.blockwise_attention import block_size
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.layers import Embedding, ValueHead
from lamer_jax.model.sharding import Hardware
from lamer_jax.model.tree_attention import shared_log
from lamer_jax.rollout.policy import log_policy
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.grammar import Grammar

# Logits exist for this many reply tokens at a time.
LOGIT_ROWS = {"cpu": 256, "gpu": 1024, "tpu": 256}


class Stats(NamedTuple):
    """Means over a minibatch's reply tokens. A term that is not in the loss is 0."""

    loss: jax.Array
    entropy: jax.Array
    logprob_gap: jax.Array  # |log-probability now - the sampler's|
    clip_fraction: jax.Array
    dual_clip_fraction: jax.Array
    kl: Any = 0.0
    value_loss: Any = 0.0  # a mean over steps


class _Heads(NamedTuple):
    tokens: Embedding
    value: ValueHead | None


def log_length(config: Config, max_context: int) -> int:
    """`train.microbatch_tokens`, but enough for any one step and no more than a minibatch fills."""
    most = config.train.minibatch_trials * config.trial.max_steps * max_context
    length = min(max(config.train.microbatch_tokens, max_context), most)
    return length + -length % block_size(max_context)


def gradient(
    model: Decoder,
    steps: Trials,
    advantage: jax.Array | None,
    grammar: Grammar,
    config: Config,
    hardware: Hardware,
    target: jax.Array | None = None,
    reference: Decoder | None = None,
) -> tuple[Decoder, Stats, jax.Array]:
    """Differentiates the mean loss over the reply tokens of a flat minibatch of [steps].

    With no `advantage` the loss is the cross-entropy, over the whole vocabulary.
    `target` is the value head's, and `reference` holds the trained weights of the KL term's policy.
    Returns the gradient, shaped like `model.trained()`, the statistics, and the number of tokens
    that went through the model.
    """
    return hardware.on_each(
        functools.partial(_device_gradient, grammar, config, hardware),
        in_specs=(hardware.specs(model), jax.P(), jax.P(), jax.P(), hardware.specs(reference)),
        out_specs=(hardware.specs(model.trained()), jax.P(), jax.P()),
    )(model, steps, advantage, target, reference)


def _device_gradient(
    grammar: Grammar,
    config: Config,
    hardware: Hardware,
    model: Decoder,
    steps: Trials,
    advantage: jax.Array | None,
    target: jax.Array | None,
    reference: Decoder | None,
) -> tuple[Decoder, Stats, jax.Array]:
    """Every device packs the whole minibatch alike, and the replicas take the logs in turn."""
    depth = steps.tokens.shape[-1]
    length = log_length(config, depth)
    at_once = min(LOGIT_ROWS[hardware.platform], length // 8)
    packing = pack(steps, length)
    # The devices of a replica all compute its loss, so each counts a part of it.
    part = hardware.replicas / hardware.mesh.size
    share = part / jnp.maximum(steps.reply_length.sum(), 1)

    def token_stats(
        token_logits: jax.Array, anchored: jax.Array | None, step: jax.Array, index: jax.Array
    ) -> Stats:
        token = steps.tokens[step, steps.prompt_length[step] + index]
        if advantage is None:
            surprise = -jax.nn.log_softmax(token_logits)[token]
            return Stats(surprise, *jnp.zeros(4))
        remaining = steps.limit[step] - index
        allowed = grammar.allowed(steps.grammar_states[step, index], steps.legal[step], remaining)
        log_probs = log_policy(token_logits, allowed, config.sampling, sampled=token)
        new, old, spread = log_probs[token], steps.log_probs[step, index], entropy(log_probs)
        loss, *clips = clipped_policy_loss(new, old, advantage[step], config.loss)
        stats = Stats(loss - config.loss.entropy_bonus * spread, spread, jnp.abs(new - old), *clips)
        if anchored is None:
            return stats
        # Without top-k and top-p, under which the two policies would have different supports.
        whole = SamplingConfig(temperature=config.sampling.temperature)
        kl = kl_divergence(*(log_policy(x, allowed, whole) for x in (token_logits, anchored)))
        return stats._replace(loss=stats.loss + config.loss.kl_weight * kl, kl=kl)

    def chunk_loss(
        heads: _Heads, hidden: jax.Array, chunk: Log, anchored: jax.Array | None
    ) -> tuple[jax.Array, Stats]:
        logits = heads.tokens.logits(hidden)
        stats = jax.vmap(token_stats)(logits, anchored, chunk.step, chunk.reply_index)
        stats = jax.tree.map(lambda x: jnp.where(chunk.trained, x, 0).sum() * share, stats)
        if heads.value is not None and target is not None:
            old, wanted = steps.value[chunk.step], target[chunk.step]
            errors = clipped_value_loss(heads.value.estimate(hidden), old, wanted, config.loss)
            error = jnp.where(chunk.trained & (chunk.reply_index == 0), errors, 0).sum()
            error *= part / jnp.maximum(steps.live.sum(), 1)
            loss = stats.loss + config.loss.value_weight * error
            stats = stats._replace(loss=loss, value_loss=error)
        return stats.loss, stats

    @jax.named_scope("microbatch")
    def add_log(turn: jax.Array, totals: tuple[Decoder, Stats]) -> tuple[Decoder, Stats]:
        # A replica with no log left reads an empty one: the others need its shards of the weights.
        log = read_log(steps, packing, turn * hardware.replicas + sharding.replica(), length)
        attend = shared_log(log.positions, depth, hardware.kernels)

        def trunk(trained: Decoder) -> tuple[jax.Array, _Heads]:
            whole = model.updated(trained)
            hidden, _ = whole(
                log.tokens[None], log.positions[None], attend, remat=config.train.remat
            )
            heads = _Heads(whole.head, whole.value_head)
            return hidden[0], sharding.map_weights(sharding.gather, heads)

        anchor = None if reference is None else trunk(reference)
        # The number of reply tokens varies, and a loop of varying length has no reverse mode.
        # So each chunk is differentiated on the spot, and the sum goes back through the trunk.
        (hidden, head), backward = jax.vjp(trunk, model.trained())
        (replies,) = jnp.nonzero(log.trained, size=length + at_once, fill_value=length)

        @jax.named_scope("logits")
        def add_chunk(chunk: jax.Array, carry: tuple) -> tuple:
            d_hidden, d_head, stats = carry
            rows = jax.lax.dynamic_slice_in_dim(replies, chunk * at_once, at_once)

            def pick(x: jax.Array) -> jax.Array:
                return x.at[rows].get(mode="fill", fill_value=0)

            anchored = None if anchor is None else anchor[1].tokens.logits(pick(anchor[0]))
            picked = *jax.tree.map(pick, (hidden, log)), anchored
            (g_head, g_hidden), more = jax.grad(chunk_loss, (0, 1), has_aux=True)(head, *picked)
            d_hidden = d_hidden.at[rows].set(g_hidden, mode="drop")
            return d_hidden, _add(d_head, g_head), _add(stats, more)

        chunks = -(-log.trained.sum() // at_once)
        carry = (*_zeros((hidden, head)), totals[1])
        d_hidden, d_head, stats = jax.lax.fori_loop(0, chunks, add_chunk, carry)
        return _add(totals[0], backward((d_hidden, d_head))[0]), stats

    nothing = (_zeros(model.trained()), Stats(*jnp.zeros(len(Stats._fields))))
    grads, stats = jax.lax.fori_loop(0, -(-packing.logs // hardware.replicas), add_log, nothing)
    tokens = (packing.end - packing.shared).sum()
    return sharding.total_gradient(grads), sharding.total(stats), tokens


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)
