"""What a game must add to its rules so that a language model can play it."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import jax

from envs_jax import MarkedGame
from lamer_jax.text.wording import Wording

INVALID = -1  # the action of a reply that holds none


class Syntax(Protocol):
    """A finite automaton for the text between the tags, read in lower case and without spaces."""

    @property
    def alphabet(self) -> str:
        """The ASCII characters that the syntax tells apart. Any other arrives as NUL."""

    @property
    def start(self) -> Hashable:
        """The state before the first character."""

    def feed(self, state: Any, char: str) -> Hashable | None:
        """Returns the state after `char`, or None if no action continues in this way."""

    def action(self, state: Any) -> int | None:
        """Returns the action that has been spelled, or None if it is not complete."""


class TextGame(Protocol):
    """A game with its words. Each function of a state is pure and unbatched.

    Text is made of slots, each with a list of choices; a function picks one for every slot.
    """

    wording: Wording

    @property
    def game(self) -> MarkedGame:
        """The game's rules."""

    @property
    def syntax(self) -> Syntax:
        """The automaton that reads an action from a reply."""

    @property
    def spellings(self) -> Sequence[str]:
        """One way to write each action of the syntax, in order."""

    @property
    def observation_slots(self) -> Sequence[Sequence[str]]:
        """The texts that each slot of an observation can show."""

    @property
    def action_slots(self) -> Sequence[Sequence[str]]:
        """The texts that each slot of a past action can show."""

    def observe(self, state: Any) -> jax.Array:
        """Returns int[observation slots]: the choice for each slot."""

    def describe(self, action: jax.Array, state: Any) -> jax.Array:
        """Returns int[action slots]: the choice for each, given the state that `action` led to."""

    def legal(self, state: Any) -> jax.Array:
        """Returns bool[len(spellings)]: what the legal-action mask allows, never all false."""

    def layout(self, start: Any) -> jax.Array:
        """Returns uint32[N]: a code for each feature that defines the task, in any order, or 0."""

    def mistake(self, state: Any) -> jax.Array:
        """Returns bool[N]: what has lost the game, or all false if nothing has.

        The result does not depend on how the loss was reached.
        """

    def act(self, state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
        """Plays an action of the syntax, or INVALID, and returns the next state and the reward."""
