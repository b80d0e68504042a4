"""Words for any game, made from its `marks`, `action_names` and `rules`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.splits import mix
from lamer_jax.text.automaton import Names
from lamer_jax.text.game import INVALID, SYMBOLS, around_rules

MAX_ACTIONS, MAX_WORDS = 1024, 2**16


class NameSyntax(Names):
    """One of some names, in any case and with any spaces."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(["".join(name.lower().split()) for name in names])
        text = "".join(self._actions)
        plain = text.isascii() and text.isprintable() and not {"<", ">"} & set(text)
        if len(self._actions) < len(names) or "" in self._actions or not plain:
            raise ValueError(
                "action_names must be in ASCII without < and >, and differ in more than case "
                "and spaces"
            )


class CustomText:
    """A `TextGame`. In symbols a cell is one word that names both its place and its value."""

    def __init__(self, game: Any, shape: tuple[int, int], reasoning: bool, symbolic: bool) -> None:
        self.game = game
        count, marks = game.num_actions, list(game.marks)
        if not 1 <= count <= MAX_ACTIONS or not 1 <= np.prod(shape) * len(marks) <= MAX_WORDS:
            raise ValueError(
                f"a game has 1 to {MAX_ACTIONS:,} actions, and 1 to {MAX_WORDS:,} cells x marks"
            )
        self.spellings = list(getattr(game, "action_names", map(str, range(1, count + 1))))
        if not all(isinstance(word, str) for word in [*marks, *self.spellings]):
            raise ValueError("marks and action_names must be strings")
        if len(self.spellings) != count:
            raise ValueError(f"there must be {count} action_names, one for each action")
        self.syntax = NameSyntax(self.spellings)
        if symbolic:
            self.wording = SYMBOLS
            self.observation_slots = [
                [f" {row + 1},{col + 1}={mark}" for mark in marks] for row, col in np.ndindex(shape)
            ]
            self.action_slots = [[*(f" {name}" for name in self.spellings), " <invalid>"]]
        else:
            action = f"one of {', '.join(self.spellings)}, as <action>{self.spellings[0]}</action>"
            self.wording = around_rules(getattr(game, "rules", ""), action, reasoning)
            self.observation_slots = [
                [f" {mark}" + "\n" * (col == shape[1] - 1) for mark in marks]
                for _, col in np.ndindex(shape)
            ]
            self.action_slots = [[f" {name}\n" for name in [*self.spellings, "no valid action"]]]

    def observe(self, state: Any) -> jax.Array:
        return jnp.ravel(self.game.observe(state)).astype(jnp.int32)

    def describe(self, action: jax.Array, state: Any) -> jax.Array:
        return jnp.where(action == INVALID, len(self.spellings), action)[None]

    def legal(self, state: Any) -> jax.Array:
        legal = jnp.asarray(self.game.legal_actions(state))
        return legal | ~legal.any()

    def layout(self, start: Any) -> jax.Array:
        """The game's `task_features`, or else the whole state but for its random keys.

        A key that is kept for the chance in later steps would make every reset a new task.
        """
        if hasattr(self.game, "task_features"):
            leaves = jax.tree.leaves(self.game.task_features(start))
        else:
            leaves = [leaf for leaf in jax.tree.leaves(start) if not is_key(leaf)]
        words = jnp.concatenate([_words(leaf).ravel() for leaf in leaves])
        return mix(words) + mix(jnp.arange(1, len(words) + 1, dtype=jnp.uint32) * 0x9E37)

    def mistake(self, state: Any) -> jax.Array:
        """What is seen at a loss."""
        seen = self.observe(state)[:, None] == np.arange(len(self.game.marks))
        return seen.ravel() & state.done & ~state.won

    def act(self, state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
        """The game never meets an invalid action: that changes nothing, and pays 0."""
        valid = action != INVALID
        after, reward = self.game.step(state, jnp.maximum(action, 0))
        after = jax.tree.map(lambda new, old: jnp.where(valid, new, old), after, state)
        return after, jnp.where(valid, reward, 0).astype(jnp.float32)


def is_key(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def _words(leaf: Any) -> jax.Array:
    if is_key(leaf := jnp.asarray(leaf)):
        return jax.random.key_data(leaf)
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf.astype(jnp.float32).view(jnp.uint32)
    return leaf.astype(jnp.uint32)
