"""Formats a text environment's observation for prompts."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from envs_jax.host import ANY_TEXT, Observation
from lamer_jax.text.grammar import ACTION_TAG
from lamer_jax.text.vocabulary import Vocabulary


class Texts(NamedTuple):
    """The parts of an observation, as prompts show them."""

    page: str
    summary: str
    menu: str
    action: str  # the one that led here
    feedback: str


def offered(actions: Sequence[str]) -> list[str]:
    """Returns legal actions as they are shown, with dots for free text."""
    return [action.replace(ANY_TEXT, "...") for action in actions]


def texts(seen: Observation, action: str, words: Vocabulary, symbolic: bool) -> Texts:
    """Returns the texts that prompts show for an observation and the `action` that led to it."""

    def line(text: str, indent: str = "") -> str:
        return text if symbolic else indent + text.rstrip("\n") + "\n"

    if seen.echo is not None:
        echo = seen.echo
    elif symbolic:
        echo = _spelled(action, words)
    else:
        echo = action or "no valid action"
    menu = "\n".join(["Possible actions:", *offered(seen.actions), ""]) if seen.actions else ""
    return Texts(
        page=line(seen.text),
        summary=line(seen.text if seen.summary is None else seen.summary),
        menu=menu,
        action=line(echo, " "),
        feedback=line(seen.feedback) if seen.feedback else "",
    )


def encodable(text: str) -> str:
    """Replaces the halves of surrogate pairs, which a tokenizer refuses, by U+FFFD."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def _spelled(action: str, words: Vocabulary) -> str:
    """Returns an action in a form that the symbols can spell, or an empty string.

    An action may have a token only together with its tags, so that form is tried first.
    """
    for text in (f"<{ACTION_TAG}>{action}</{ACTION_TAG}>", action):
        try:
            words.encode(text)
        except ValueError:
            continue
        return text
    return ""
