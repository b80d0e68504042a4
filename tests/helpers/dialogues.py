"""Builds a game's dialogue, and feeds scripted replies to its grammar."""

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.algorithm.build import assemble
from lamer_jax.text.automaton import RUNNING
from lamer_jax.text.game import INVALID
from lamer_jax.text.ids import Ids
from tests.helpers.algorithms import (
    only_env,
)
from tests.helpers.small_model import english_config

ROOM = 120
FREE = {"reply.mask": "none", "reply.max_tokens": ROOM, "reply.reflection_tokens": ROOM}


def dialogue_for(name, overrides):
    return only_env(assemble(english_config(name, overrides))).dialogue


def padded(tokens):
    return np.pad(tokens, (0, ROOM - len(tokens))).astype(np.int32)


def read(grammar, tokens, length, reflection):
    """Feeds tokens until the reply ends. Returns the reply, the states before each, the outcome."""

    def feed(state, item):
        running = (grammar.outcome(state) == RUNNING) & (item[1] < length)
        return jnp.where(running, grammar.advance(state, item[0]), state), (state, running)

    last, (states, fed) = jax.lax.scan(feed, grammar.start(reflection), (tokens, jnp.arange(ROOM)))
    return Ids(tokens * fed, fed.sum()), states * fed, jnp.maximum(grammar.outcome(last), INVALID)


def read_all(grammar, replies, reflection):
    each = jax.jit(jax.vmap(lambda tokens, length: read(grammar, tokens, length, reflection)))
    return each(np.array([padded(r) for r in replies]), np.array([len(r) for r in replies]))
