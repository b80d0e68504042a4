"""One guess among five doors, as a game in JAX and as the config of a text environment."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from lamer_jax import load_config
from tests.helpers.text_envs import DOORS


class State(NamedTuple):
    task: jax.Array
    done: jax.Array
    won: jax.Array


class OneGuess:
    """`Doors` in JAX. Stepped after its end, it gives another guess."""

    num_actions, marks = 5, "ab"

    def reset(self, key, split):
        task = jax.random.randint(key, (), 0, 500) + 500 * (split != "train")
        return State(task, jnp.array(False), jnp.array(False))

    def step(self, state, action):
        won = state.won | (action == state.task % 5)
        return State(state.task, jnp.array(True), won), 10.0 * won

    def observe(self, state):
        return state.done.astype(jnp.int8)[None]

    def legal_actions(self, state):
        return jnp.ones(5, bool)


def doors(more=None, **arguments):
    return load_config("minesweeper_tiny", DOORS | {"env.args": arguments} | (more or {}))
