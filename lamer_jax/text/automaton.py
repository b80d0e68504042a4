"""A reply as an automaton over bytes, and its lifting to tokens. Runs once, on the host.

Tags split and merge with their neighbours (` <`, `action`, `>(`), so no fixed ids can find them.
"""

import string
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from lamer_jax.text.game import INVALID, Syntax

RUNNING = -2  # the outcome of a state in which the reply goes on
FAILED = 0  # the state of a reply that has ended without an action
THINK, THINK_END = "<think>", "</think>"


class Tagged(NamedTuple):
    """A kind of reply: free text, then `<tag>`, a body in `syntax`, and `</tag>`."""

    tag: str
    syntax: Syntax


class Names:
    """A `Syntax` of some texts. A state is what has been read."""

    start = ""

    def __init__(self, texts: Sequence[str]) -> None:
        self._actions = {text: i for i, text in enumerate(texts)}
        self._prefixes = {text[: n + 1] for text in texts for n in range(len(text))}
        self.alphabet = "".join(sorted(set("".join(texts))))

    def feed(self, state: str, char: str) -> str | None:
        return state + char if state + char in self._prefixes else None

    def action(self, state: str) -> int | None:
        return self._actions.get(state)


class Verbatim(Names):
    """Unlike with any other syntax, case and spaces count."""


class State(NamedTuple):
    outcome: int  # RUNNING, INVALID or the action
    kind: int = 0  # which `Tagged`
    pending: str = ""  # the latest characters, if they may be the start of a tag
    body: Hashable | None = None  # the syntax's state, or None outside a well-formed body
    thinking: bool = False  # within a block that the model has opened by itself


def byte_automaton(
    kinds: Sequence[Tagged], strict: bool, reasoning: bool, opened: bool = False
) -> tuple[list[State], np.ndarray]:
    """Returns the states and int[states, 256] transitions. Kind k starts in state k + 1.

    A reply ends at its first closing tag, and the last opening tag before that counts. If
    `strict`, the first opening tag must be the one, and without `reasoning` it must come first.
    If that tag is `opened` by the prompt, the reply also ends at an action that cannot go on.

    Outside a body, tags between `<think>` and `</think>` are only weighed, and do not count.
    """
    failed, may_think = State(INVALID), reasoning or not strict

    def advance(state: State, char: str) -> State:
        if state.outcome != RUNNING and state.body is not None:  # "red" is no part of "redo".
            return State(state.outcome) if char in f"<{string.whitespace}" else failed
        if state.outcome != RUNNING:
            return state
        tag, syntax = kinds[state.kind]
        text, body = state.pending + char, state.body
        if state.thinking:
            if text == THINK_END:
                return state._replace(pending="", thinking=False)
            return state._replace(pending=text if THINK_END.startswith(text) else _restart(char))
        if may_think and body is None and THINK.startswith(text) and len(text) > 1:
            opens = text == THINK
            return state._replace(pending="" if opens else text, thinking=opens)
        if text == f"<{tag}>":
            reopened = strict and body is not None
            return failed if reopened else state._replace(pending="", body=syntax.start)
        if text == f"</{tag}>":
            action = None if body is None else syntax.action(body)
            return failed if action is None else State(action)
        if f"<{tag}>".startswith(text) or f"</{tag}>".startswith(text):
            pending, plain = text, ""
        else:
            pending, plain = ("<", state.pending) if char == "<" else ("", text)
        body = _feed(syntax, body, plain)
        if pending and body is not None and syntax.action(body) is None:
            # No closing tag can follow yet. Giving up early keeps the automaton small.
            body = body if _feed(syntax, body, "<") is not None else None
        if strict and body is None and (state.body is not None or (plain and not reasoning)):
            return failed
        if opened and body is not None and _complete(syntax, body):
            return State(cast(int, syntax.action(body)), body=True)
        return state._replace(pending=pending, body=body)

    known = "".join(f"</{tag}>{syntax.alphabet}{syntax.alphabet.upper()}" for tag, syntax in kinds)
    chars = sorted({*known, *THINK_END, *string.whitespace, "\0"})
    bodies = [syntax.start if opened else None for _, syntax in kinds]
    states = [failed, *(State(RUNNING, kind, body=body) for kind, body in enumerate(bodies))]
    numbers = {state: i for i, state in enumerate(states)}
    rows = []
    for state in states:  # grows until no new state turns up
        row = [advance(state, char) for char in chars]
        for following in row:
            if numbers.setdefault(following, len(states)) == len(states):
                states.append(following)
        rows.append([numbers[following] for following in row])
    columns = [chars.index(chr(b)) if chr(b) in chars else 0 for b in range(256)]
    return states, np.array(rows, np.int32)[:, columns]


def _restart(char: str) -> str:
    return char if char == "<" else ""


def _complete(syntax: Syntax, body: Any) -> bool:
    ends = all(syntax.feed(body, char) is None for char in f"{syntax.alphabet}\0")
    return ends and syntax.action(body) is not None


def _feed(syntax: Syntax, body: Any, text: str) -> Any:
    verbatim = isinstance(syntax, Verbatim)
    for char in text if verbatim else text.lower():
        if body is not None and (verbatim or char not in string.whitespace):
            body = syntax.feed(body, char if char in syntax.alphabet else "\0")
    return body


def lift(transitions: np.ndarray, spellings: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each token's class, and int[states, classes] transitions.

    Tokens that move every state alike share a class, which makes the table some hundred times
    smaller than one with a column for each token.
    """
    moves = [np.arange(len(transitions), dtype=np.int32)]
    numbers = {moves[0].tobytes(): 0}
    extended: dict[tuple[int, int], int] = {}
    classes = []
    for spelling in spellings:
        current = 0
        for byte in spelling:
            if (current, byte) not in extended:
                move = transitions[moves[current], byte]
                extended[current, byte] = numbers.setdefault(move.tobytes(), len(moves))
                if extended[current, byte] == len(moves):
                    moves.append(move)
            current = extended[current, byte]
        classes.append(current)
    used, token_class = np.unique(classes, return_inverse=True)
    return token_class.astype(np.int32), np.stack([moves[c] for c in used], axis=1)
