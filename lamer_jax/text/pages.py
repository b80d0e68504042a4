"""A text environment's observation, in the words that prompts have for it."""

import re
from typing import NamedTuple

from envs_jax.host import ANY_TEXT, Observation
from lamer_jax.text.grammar import ACTION_TAG
from lamer_jax.text.vocabulary import Vocabulary


class Texts(NamedTuple):
    page: str
    summary: str
    menu: str
    action: str  # the one that led here
    feedback: str


def offered(seen: Observation) -> list[str]:
    return [action.replace(ANY_TEXT, "...") for action in seen.actions]


def texts(seen: Observation, action: str, words: Vocabulary, symbolic: bool) -> Texts:
    def line(text: str, indent: str = "") -> str:
        return text if symbolic else indent + text.rstrip("\n") + "\n"

    if (echo := seen.echo) is None:
        echo = _spelled(action, words) if symbolic else action or "no valid action"
    return Texts(
        page=line(seen.text),
        summary=line(seen.text if seen.summary is None else seen.summary),
        menu="\n".join(["Possible actions:", *offered(seen), ""]) * bool(seen.actions),
        action=line(echo, " "),
        feedback=line(seen.feedback) if seen.feedback else "",
    )


def encodable(text: str) -> str:
    """Without the halves of surrogate pairs, which a tokenizer refuses."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def _spelled(action: str, words: Vocabulary) -> str:
    """In symbols an action may have a token only together with its tags."""
    for text in (f"<{ACTION_TAG}>{action}</{ACTION_TAG}>", action):
        try:
            words.encode(text)
        except ValueError:
            continue
        return text
    return ""
