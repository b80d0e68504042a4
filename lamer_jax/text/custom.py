"""Words for any game, made from its `marks`, `action_names` and `rules`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.splits import mix
from lamer_jax.text.automaton import Names
from lamer_jax.text.game import INVALID
from lamer_jax.text.wording import Phrasing

MAX_ACTIONS = 1024
MAX_WORDS = 2**16  # the most cells x marks


class NameSyntax(Names):
    """A `Syntax` whose actions are names, which may be written in any case and with any spaces."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(["".join(name.lower().split()) for name in names])
        text = "".join(self._actions)
        plain = text.isascii() and text.isprintable() and not {"<", ">"} & set(text)
        has_duplicates = len(self._actions) < len(names)
        if has_duplicates or "" in self._actions or not plain:
            raise ValueError(
                "action_names must be in ASCII without < and >, and differ in more than case "
                "and spaces"
            )


class CustomText:
    """The `TextGame` of any game that has no wording of its own.

    In symbols, a cell is one word that names both its place and its value.
    """

    def __init__(self, game: Any, shape: tuple[int, int], phrasing: Phrasing) -> None:
        self.game = game
        count = game.num_actions
        marks = list(game.marks)
        if not 1 <= count <= MAX_ACTIONS or not 1 <= np.prod(shape) * len(marks) <= MAX_WORDS:
            raise ValueError(
                f"a game must have 1 to {MAX_ACTIONS:,} actions, and its number of cells times its "
                f"number of marks must be 1 to {MAX_WORDS:,}"
            )
        self.spellings = list(getattr(game, "action_names", map(str, range(1, count + 1))))
        if not all(isinstance(word, str) for word in [*marks, *self.spellings]):
            raise ValueError("marks and action_names must be strings")
        if len(self.spellings) != count:
            raise ValueError(f"there must be {count} action_names, one for each action")
        self.syntax = NameSyntax(self.spellings)
        self.wording = phrasing.around_rules(
            getattr(game, "rules", ""),
            "named actions",
            getattr(game, "has_wins", True),
            names=", ".join(self.spellings),
            first_name=self.spellings[0],
        )
        if phrasing.symbolic:
            self.observation_slots = [
                [f" {row + 1},{col + 1}={mark}" for mark in marks] for row, col in np.ndindex(shape)
            ]
            self.action_slots = [[*(f" {name}" for name in self.spellings), " <invalid>"]]
        else:
            self.observation_slots = []
            for _, col in np.ndindex(shape):
                line_end = "\n" if col == shape[1] - 1 else ""
                self.observation_slots.append([f" {mark}{line_end}" for mark in marks])
            self.action_slots = [[f" {name}\n" for name in [*self.spellings, "no valid action"]]]

    def observe(self, state: Any) -> jax.Array:
        return jnp.ravel(self.game.observe(state)).astype(jnp.int32)

    def describe(self, action: jax.Array, state: Any) -> jax.Array:
        return jnp.where(action == INVALID, len(self.spellings), action)[None]

    def legal(self, state: Any) -> jax.Array:
        legal = jnp.asarray(self.game.legal_actions(state))
        return legal | ~legal.any()

    def layout(self, start: Any) -> jax.Array:
        """Returns codes for the game's `task_features`, or else for its state without random keys.

        A key that the state keeps for chance in later steps would make every reset a new task.
        """
        if hasattr(self.game, "task_features"):
            leaves = jax.tree.leaves(self.game.task_features(start))
        else:
            leaves = [leaf for leaf in jax.tree.leaves(start) if not is_key(leaf)]
        words = jnp.concatenate([as_uint32(leaf).ravel() for leaf in leaves])
        return mix(words) + mix(jnp.arange(1, len(words) + 1, dtype=jnp.uint32) * 0x9E37)

    def mistake(self, state: Any) -> jax.Array:
        """Returns bool[cells * marks]: the one-hot observation of a lost game, else all false."""
        seen = self.observe(state)[:, None] == np.arange(len(self.game.marks))
        return seen.ravel() & state.done & ~state.won

    def act(self, state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
        """Plays one turn. An invalid action changes nothing and pays 0.

        The game itself is never given an invalid action.
        """
        valid = action != INVALID
        after, reward = self.game.step(state, jnp.maximum(action, 0))
        after = jax.tree.map(lambda new, old: jnp.where(valid, new, old), after, state)
        return after, jnp.where(valid, reward, 0).astype(jnp.float32)


def is_key(leaf: Any) -> bool:
    """Returns whether a pytree's leaf is a typed random key."""
    return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def as_uint32(leaf: Any) -> jax.Array:
    """Returns a leaf as uint32: the data of a key, the bits of a float32, or else its value."""
    leaf = jnp.asarray(leaf)
    if is_key(leaf):
        return jax.random.key_data(leaf)
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf.astype(jnp.float32).view(jnp.uint32)
    return leaf.astype(jnp.uint32)
