"""The loss and gradient of a minibatch, accumulated over its logs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lamer_jax.config import Config
from lamer_jax.learn.loss import clipped_policy_loss, entropy
from lamer_jax.learn.packing import Log, pack, read_log
from lamer_jax.model.attention import block_size, shared_log
from lamer_jax.model.decoder import Decoder, logits
from lamer_jax.model.layers import Linear
from lamer_jax.rollout.policy import log_policy
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.grammar import Grammar

_LOGIT_ROWS = 64  # logits exist for this many reply tokens at a time


class Stats(NamedTuple):
    """Means over a minibatch's reply tokens."""

    loss: jax.Array
    entropy: jax.Array
    logprob_gap: jax.Array  # |log-probability now - the sampler's|
    clip_fraction: jax.Array
    dual_clip_fraction: jax.Array


def log_length(config: Config, max_context: int) -> int:
    """`train.microbatch_tokens`, but enough for any one step and no more than a minibatch fills."""
    most = config.train.minibatch_trials * config.trial.max_steps * max_context
    length = min(max(config.train.microbatch_tokens, max_context), most)
    return length + -length % block_size(max_context)


def gradient(
    model: Decoder, steps: Trials, advantage: jax.Array, grammar: Grammar, config: Config
) -> tuple[Decoder, Stats, jax.Array]:
    """Differentiates the mean loss over the reply tokens of a flat minibatch of [steps].

    Returns the gradient, the statistics, and the number of tokens that went through the model.
    """
    depth = steps.tokens.shape[-1]
    length = log_length(config, depth)
    packing = pack(steps, length)
    share = 1 / jnp.maximum(steps.reply_length.sum(), 1)

    def token_stats(token_logits: jax.Array, step: jax.Array, index: jax.Array) -> Stats:
        token = steps.tokens[step, steps.prompt_length[step] + index]
        remaining = grammar.limit(steps.reflection[step]) - index
        allowed = grammar.allowed(steps.grammar_states[step, index], steps.legal[step], remaining)
        log_probs = log_policy(token_logits, allowed, config.sampling, sampled=token)
        new, old, spread = log_probs[token], steps.log_probs[step, index], entropy(log_probs)
        loss, *clips = clipped_policy_loss(new, old, advantage[step], config.loss)
        return Stats(loss - config.loss.entropy_bonus * spread, spread, jnp.abs(new - old), *clips)

    def chunk_loss(head: Linear, hidden: jax.Array, chunk: Log) -> tuple[jax.Array, Stats]:
        stats = jax.vmap(token_stats)(logits(head, hidden), chunk.step, chunk.reply_index)
        stats = jax.tree.map(lambda x: jnp.where(chunk.trained, x, 0).sum() * share, stats)
        return stats.loss, stats

    def add_log(number: jax.Array, totals: tuple[Decoder, Stats]) -> tuple[Decoder, Stats]:
        log = read_log(steps, packing, number, length)
        attend = shared_log(log.positions, depth)

        def trunk(model: Decoder) -> tuple[jax.Array, Linear]:
            hidden, _ = model(
                log.tokens[None], log.positions[None], attend, remat=config.train.remat
            )
            return hidden[0], model.head

        # The number of reply tokens varies, and a loop of varying length has no reverse mode.
        # So each chunk is differentiated on the spot, and the sum goes back through the trunk.
        (hidden, head), backward = jax.vjp(trunk, model)
        (replies,) = jnp.nonzero(log.trained, size=length + _LOGIT_ROWS, fill_value=length)

        def add_chunk(chunk: jax.Array, carry: tuple) -> tuple:
            d_hidden, d_head, stats = carry
            rows = jax.lax.dynamic_slice_in_dim(replies, chunk * _LOGIT_ROWS, _LOGIT_ROWS)
            picked = jax.tree.map(
                lambda x: x.at[rows].get(mode="fill", fill_value=0), (hidden, log)
            )
            (g_head, g_hidden), more = jax.grad(chunk_loss, (0, 1), has_aux=True)(head, *picked)
            d_hidden = d_hidden.at[rows].set(g_hidden, mode="drop")
            return d_hidden, _add(d_head, g_head), _add(stats, more)

        chunks = -(-log.trained.sum() // _LOGIT_ROWS)
        carry = (*_zeros((hidden, head)), totals[1])
        d_hidden, d_head, stats = jax.lax.fori_loop(0, chunks, add_chunk, carry)
        return _add(totals[0], backward((d_hidden, d_head))[0]), stats

    nothing = (_zeros(model), Stats(*jnp.zeros(len(Stats._fields))))
    grads, stats = jax.lax.fori_loop(0, packing.logs, add_log, nothing)
    return grads, stats, (packing.end - packing.shared).sum()


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)
