"""The model's side of a rollout: contexts in lanes, and decoding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from lamer_jax.config import SamplingConfig
from lamer_jax.model.attention import Kernels
from lamer_jax.model.cache import Cache, Reuse
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.layout import InLanes, SharedPrefix
from lamer_jax.rollout.policy import draw, entropy, log_policy
from lamer_jax.rollout.progress import select
from lamer_jax.text.automaton import RUNNING
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.grammar import Grammar
from lamer_jax.text.ids import Ids, common_prefix


class Context(NamedTuple):
    """A prompt and the reply so far. Fields have the leading axis [lanes]."""

    tokens: jax.Array  # int[max_context]
    prompt_length: jax.Array
    reply: Ids
    log_probs: jax.Array  # float[max_reply]
    grammar_states: jax.Array  # int[max_reply]: before each token of the reply
    grammar_state: jax.Array  # after the last
    limit: jax.Array
    legal: jax.Array  # see `Grammar.allowed`
    key: jax.Array
    filled: jax.Array  # how many of `tokens` are in the cache
    reused: jax.Array  # how many of them this step did not have to compute
    dropped: jax.Array  # how many tokens of history did not fit into the prompt
    lane_passes: jax.Array  # see `Trials`
    value: jax.Array
    entropy: jax.Array


def open_context(
    dialogue: Dialogue,
    prompt: Ids,
    dropped: jax.Array,
    reflection: jax.Array,
    legal: jax.Array,
    limit: jax.Array,
    key: jax.Array,
) -> Context:
    """Starts one lane's next step, with nothing in the cache."""
    size = dialogue.max_reply
    return Context(
        tokens=jnp.pad(prompt.tokens, (0, size)),
        prompt_length=prompt.length,
        reply=Ids.empty(size),
        log_probs=jnp.zeros(size),
        grammar_states=jnp.zeros(size, jnp.int32),
        grammar_state=dialogue.grammar.start(reflection),
        limit=limit,
        legal=legal,
        key=key,
        filled=jnp.int32(0),
        reused=jnp.int32(0),
        dropped=dropped,
        lane_passes=jnp.float32(0),
        value=jnp.float32(0),
        entropy=jnp.float32(0),
    )


def in_cache(context: Context, reuse: Reuse) -> Ids:
    """Returns the tokens of a context that the next one in its lane may share."""
    return Ids(context.tokens, reuse.offered(context.filled, context.prompt_length - 1))


def reusing(context: Context, old: Ids, reuse: Reuse) -> Context:
    """Returns one lane's new context, keeping the cache as far as it agrees with the `old` one.

    The prompt's last token always goes through the model, because it gives the first logits.
    """
    common = jnp.minimum(old.length, common_prefix(context.tokens, old.tokens))
    kept = reuse.taken(common, context.prompt_length - 1)
    return context._replace(filled=kept, reused=kept)


def finished(grammar: Grammar, context: Context) -> jax.Array:
    """Returns whether each lane's reply has ended or reached its limit, bool[lanes]."""
    ended = grammar.outcome(context.grammar_state) != RUNNING
    return ended | (context.reply.length >= context.limit)


def shared_prefix(context: Context, active: jax.Array, group: int) -> SharedPrefix:
    """Finds how far the active lanes agree in their caches, within each `group` neighbours."""
    first_active = active.reshape(-1, group).argmax(-1)
    leaders = first_active + group * jnp.arange(len(first_active))
    leader = leaders.repeat(group)
    common = jnp.minimum(common_prefix(context.tokens, context.tokens[leader]), context.filled)
    # A leader counts too, so no lane reads past what its leader has filled.
    longest = context.filled.max()
    return SharedPrefix(leaders, jnp.where(active, common, longest).min())


def decode(
    model: Decoder,
    grammar: Grammar,
    sampling: SamplingConfig,
    kernels: Kernels,
    context: Context,
    cache: Cache,
    active: jax.Array,
    quorum: int = 1,
    given: jax.Array | None = None,
    group: int = 1,
) -> tuple[Context, Cache]:
    """Samples a token in every lane, again and again, until `quorum` active ones have replied.

    A reply that is `given`, int[max_reply], is taken in place of the samples, and so scored.
    Each `group` neighbouring lanes are likely to start with the same tokens.
    """
    shared = shared_prefix(context, active, group) if group > 1 else None

    def sample(lane: Context, lane_logits: jax.Array) -> Context:
        """Appends one token to a lane's reply, from its [vocab] logits."""
        index, state = lane.reply.length, lane.grammar_state
        allowed = grammar.allowed(state, lane.legal, lane.limit - index)
        log_probs = log_policy(lane_logits, allowed, sampling)
        key = jax.random.fold_in(lane.key, index)
        token = draw(key, log_probs) if given is None else given[index]
        return lane._replace(
            tokens=lane.tokens.at[lane.filled + 1].set(token),
            reply=Ids(lane.reply.tokens.at[index].set(token), index + 1),
            log_probs=lane.log_probs.at[index].set(log_probs[token]),
            grammar_states=lane.grammar_states.at[index].set(state),
            grammar_state=grammar.advance(state, token, lane.legal),
            filled=lane.filled + 1,
            entropy=lane.entropy + entropy(log_probs),
        )

    @jax.named_scope("decode")
    def one_token(carry: tuple[Context, Cache]) -> tuple[Context, Cache]:
        context, cache = carry
        # Idle lanes run along; nothing reads what they sample.
        busy = active if quorum == 1 else active & ~finished(grammar, context)
        positions = jnp.where(busy, context.filled, 0)[:, None]
        tokens = jnp.take_along_axis(context.tokens, positions, axis=1)
        layout = InLanes(kernels, busy[:, None], shared=shared)
        hidden, cache = model(tokens, positions, layout, cache)
        counted = context._replace(lane_passes=context.lane_passes + len(busy) / busy.sum())
        if model.value_head is not None:
            first = context.reply.length == 0
            value = model.value_head.estimate(hidden[:, 0])
            counted = counted._replace(value=jnp.where(first, value, context.value))
        sampled = jax.vmap(sample)(counted, model.head.logits(hidden[:, 0]))
        if quorum == 1:
            return sampled, cache
        return select(busy, sampled, context), cache

    def unfinished(carry: tuple[Context, Cache]) -> jax.Array:
        context, _ = carry
        replies = (active & finished(grammar, context)).sum()
        return replies < jnp.minimum(quorum, active.sum())

    return jax.lax.while_loop(unfinished, one_token, (context, cache))
