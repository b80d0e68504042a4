"""The forward pass over one packed microbatch, which the gradient and the old policy share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lamer_jax.config import TrainConfig
from lamer_jax.learn.objective import Objective, Predictions
from lamer_jax.learn.packing import Microbatch
from lamer_jax.model import sharding
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.kinds import alignment
from lamer_jax.model.layers import Embedding, ValueHead
from lamer_jax.model.layout import Packed
from lamer_jax.model.sharding import Hardware
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.grammar import Grammar

# Logits exist for at most this many reply tokens at a time.
LOGIT_ROWS = {"cpu": 256, "gpu": 1024, "tpu": 256}


class Microbatching(NamedTuple):
    """How an update cuts up its work. Each value is a compiled program of its own."""

    tokens: int  # in a microbatch; at least the longest prompt and reply of the batch
    remat: bool  # each layer is computed again in the backward pass

    def __str__(self) -> str:
        return f"microbatches of {self.tokens} tokens {'with' if self.remat else 'without'} remat"


class Setup(NamedTuple):
    """What stays the same for every minibatch."""

    objective: Objective
    grammar: Grammar
    train: TrainConfig
    hardware: Hardware
    microbatching: Microbatching


class Heads(NamedTuple):
    """The layers that read the decoder's hidden states."""

    tokens: Embedding
    value: ValueHead | None


class Chunks(NamedTuple):
    """The places of a microbatch's reply tokens, in chunks whose logits fit into memory."""

    places: jax.Array  # int[length + size]; past the last reply token they are out of bounds
    number: jax.Array  # int[]: how many chunks hold a reply token
    size: int

    @classmethod
    def of(cls, packed: Microbatch, platform: str) -> "Chunks":
        """Returns the chunks of a microbatch, in the size that suits the platform."""
        length = len(packed.tokens)
        size = logit_rows(length, platform)
        (places,) = jnp.nonzero(packed.trained, size=length + size, fill_value=length)
        return cls(places, -(-packed.trained.sum() // size), size)

    def rows(self, chunk: jax.Array) -> jax.Array:
        """Returns int[size]: the places in that chunk."""
        return jax.lax.dynamic_slice_in_dim(self.places, chunk * self.size, self.size)


def logit_rows(length: int, platform: str) -> int:
    """Returns how many reply tokens have logits at a time, in a microbatch of `length` tokens."""
    return min(LOGIT_ROWS[platform], length // 4)


def hidden_states(
    setup: Setup, model: Decoder, steps: Trials, packed: Microbatch
) -> tuple[jax.Array, Heads]:
    """Returns a microbatch's hidden states, float[length, width], and the heads that read them."""
    longest = steps.tokens.shape[-1]
    depth = min(longest + -longest % alignment(model.arch), len(packed.tokens))
    layout = Packed(setup.hardware.kernels, depth)
    tokens, positions = packed.tokens[None], packed.positions[None]
    hidden, _ = model(tokens, positions, layout, remat=setup.microbatching.remat)
    heads = Heads(model.head, model.value_head)
    return hidden[0], sharding.map_weights(sharding.gather, heads)


def predictions(
    setup: Setup,
    steps: Trials,
    heads: Heads,
    hidden: jax.Array,
    chunk: Microbatch,
    reference_logits: jax.Array | None = None,
) -> Predictions:
    """Returns the logits of `hidden`, [tokens, width], with the masks that the sampler had."""
    step, index = chunk.step, chunk.reply_index
    states = steps.grammar_states[step, index]
    legal = steps.legal[step]
    tokens_left = steps.limit[step] - index
    return Predictions(
        logits=heads.tokens.logits(hidden),
        reference_logits=reference_logits,
        allowed=jax.vmap(setup.grammar.allowed)(states, legal, tokens_left),
        sampled=steps.tokens[step, steps.prompt_length[step] + index],
        reflection=steps.reflection[step],
    )


def reply_log_probs(
    setup: Setup, steps: Trials, heads: Heads, hidden: jax.Array, packed: Microbatch
) -> jax.Array:
    """Returns float[length]: the log-probability of each reply token, and 0 elsewhere."""
    chunks = Chunks.of(packed, setup.hardware.platform)

    @jax.named_scope("logits")
    def read_chunk(chunk: jax.Array, log_prob: jax.Array) -> jax.Array:
        rows = chunks.rows(chunk)
        chunk_hidden, chunk_packed = take_rows((hidden, packed), rows)
        predicted = predictions(setup, steps, heads, chunk_hidden, chunk_packed)
        chunk_log_prob, _, _ = setup.objective.read(predicted)
        return log_prob.at[rows].set(chunk_log_prob, mode="drop")

    return jax.lax.fori_loop(0, chunks.number, read_chunk, jnp.zeros(len(hidden)))


def take_rows(tree: Any, rows: jax.Array) -> Any:
    """Indexes each array of `tree` by `rows`. A row that is out of bounds is 0."""
    return jax.tree.map(lambda x: x.at[rows].get(mode="fill", fill_value=0), tree)
