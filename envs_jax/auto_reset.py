"""A wrapper that starts a new task whenever a game ends."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from envs_jax import threefry
from envs_jax.batching import first_success, varying
from envs_jax.game import Game, compiled
from envs_jax.splits import Split

_LANES = 256  # games that are reset at once


class State(NamedTuple):
    """A game in progress, and what the last step led to."""

    game: Any  # the wrapped game's state, which is never a finished one
    key: jax.Array
    done: jax.Array  # bool[]: the last step ended a game, so `game` is a new one
    won: jax.Array  # bool[]: it won that game
    timed_out: jax.Array  # bool[]: a limit on moves ended that game
    last_observation: jax.Array  # after the last step, and before any reset


@dataclasses.dataclass(frozen=True, eq=False)
class AutoReset:
    """A wrapper that starts a new task of `split` in the same step in which a game ends.

    Under `vmap`, a reset is computed only for the games that have ended.
    """

    game: Game
    split: Split = "train"

    @property
    def num_actions(self) -> int:
        """The number of actions of the wrapped game."""
        return self.game.num_actions

    @compiled
    def reset(self, key: jax.Array) -> State:
        """Returns the state for a first task. The state also holds the key for later tasks."""
        key, task_key = jax.random.split(key)
        start = self.game.reset(task_key, self.split)
        return self._wrap(start, key, start)

    @compiled
    def step(self, state: State, action: jax.Array) -> tuple[State, jax.Array]:
        """Returns the next state and the reward. A game that ends is replaced by a new task."""
        after, reward = self.game.step(state.game, action)
        key, task_key = threefry.split(state.key)

        def reset(keys: jax.Array, _: jax.Array) -> tuple[Any, jax.Array]:
            starts = jax.vmap(lambda key: self.game.reset(key, self.split))(keys)
            return starts, jnp.ones(len(keys), bool)

        game = first_success(reset, task_key, after, tries=1, lanes=_LANES, wanted=after.done)
        return self._wrap(game, key, after), reward

    def observe(self, state: State) -> jax.Array:
        """Returns the observation of the game in progress."""
        return self.game.observe(state.game)

    def legal_actions(self, state: State) -> jax.Array:
        """Returns bool[num_actions]: the legal actions of the game in progress."""
        return self.game.legal_actions(state.game)

    def _wrap(self, game: Any, key: jax.Array, last: Any) -> State:
        """Returns the `State` that goes on with `game`. `last` is the state before any reset."""
        timed_out = getattr(last, "timed_out", jnp.zeros_like(last.done))
        state = State(game, key, last.done, last.won, timed_out, self.game.observe(last))
        return varying(state, like=state)
