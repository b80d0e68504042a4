"""What a game must add to its rules so that a language model can play it."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import jax

from envs_jax import MarkedGame

INVALID = -1  # the action of a reply that holds none


@dataclasses.dataclass(frozen=True)
class Wording:
    """The fixed texts of a prompt. `{n}` is the number of an attempt or a turn, from 1.

    Each text is tokenized by itself. If it ends where the tokenizer would cut anyway, after one
    newline or before a space, the joined ids are the tokenizer's own.
    """

    rules: str  # followed by the initial observation
    earlier_attempt: str
    remark: str
    remark_end: str
    this_attempt: str
    no_turns: str
    turn: str  # followed by the action and perhaps the observation
    act: str
    reflect: str
    feedback: str = ""  # followed by an environment's, on attempt {n}


SYMBOLS = Wording(  # for a model trained from scratch, in any game
    rules="start:",
    earlier_attempt="\nearlier:",
    remark="\nremark:",
    remark_end="",
    this_attempt="\nnow:",
    no_turns="",
    turn="",
    act="\nact:",
    reflect="\nreflect:",
)


def english(rules: str, action: str, reasoning: bool) -> Wording:
    """The wording around a game's rules. `action` says what a reply must hold, and how."""
    act = "Think step by step, then end with" if reasoning else "Reply only with"
    reflect = "Work out what went wrong, then end with" if reasoning else "Reply only with"
    return Wording(
        rules=rules,
        earlier_attempt="Attempt {n}, which failed:\n",
        remark="Your remark after attempt {n}:\n",
        remark_end="\n",
        this_attempt="This attempt, from the board at the start:\n",
        no_turns="No turns yet.\n",
        turn="Turn {n}:",
        act=f"{act} {action}",
        reflect=f"This attempt failed. {reflect} a short new plan, as <remark>plan</remark>",
    )


def around_rules(rules: str, action: str, reasoning: bool) -> Wording:
    """`english`, for an environment that may have no board."""
    wording = english(f"{rules.strip()}\n\nThe start:\n".lstrip(), action, reasoning)
    own = {
        "this_attempt": "This attempt, from the start:\n",
        "feedback": "Feedback on attempt {n}:\n",
    }
    return dataclasses.replace(wording, **own)


def reworded(wording: Wording, texts: dict[str, str]) -> Wording:
    """With a user's `texts`, in which `{default}` stands for the one that they replace."""
    filled = {k: text.replace("{default}", getattr(wording, k)) for k, text in texts.items()}
    return dataclasses.replace(wording, **filled)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


class Syntax(Protocol):
    """A finite automaton for what stands between the tags, in lower case and without spaces."""

    @property
    def alphabet(self) -> str:
        """The ASCII characters that it tells apart. Any other arrives as NUL."""

    @property
    def start(self) -> Hashable: ...

    def feed(self, state: Any, char: str) -> Hashable | None:
        """The next state, or None if no action goes on like this."""

    def action(self, state: Any) -> int | None:
        """The action that has been spelled, or None if it is not complete."""


class TextGame(Protocol):
    """A game with its words. Each function of a state is pure and unbatched.

    Text is made of slots, each with a list of choices; a function picks one for every slot.
    """

    wording: Wording

    @property
    def game(self) -> MarkedGame: ...

    @property
    def syntax(self) -> Syntax: ...

    @property
    def spellings(self) -> Sequence[str]:
        """One way to write each action of the syntax, in order."""

    @property
    def observation_slots(self) -> Sequence[Sequence[str]]: ...

    @property
    def action_slots(self) -> Sequence[Sequence[str]]: ...

    def observe(self, state: Any) -> jax.Array:
        """The choice for each observation slot."""

    def describe(self, action: jax.Array, state: Any) -> jax.Array:
        """The choice for each action slot, given the state that the action led to."""

    def legal(self, state: Any) -> jax.Array:
        """bool[len(spellings)]: what the legal-action mask lets through. Never all false."""

    def layout(self, start: Any) -> jax.Array:
        """uint32[N]: a code for each feature that makes the task what it is, in any order, or 0."""

    def mistake(self, state: Any) -> jax.Array:
        """bool[N]: what has lost the game, the same however it was reached. Else all false."""

    def act(self, state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
        """Plays one turn, with an action of the syntax or INVALID. Returns state and reward."""
