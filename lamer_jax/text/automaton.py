"""Builds an automaton that reads a reply byte by byte, and lifts it to tokens.

Both steps run once, on the host. Tags split and merge with their neighbours (` <`, `action`, `>(`),
so no fixed ids can find them.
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
    """A `Syntax` in which each of a list of texts is an action. A state is the text read so far."""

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
    """A `Names` syntax in which case and spaces count, as they do in no other syntax."""


class State(NamedTuple):
    """A state of the automaton that reads a reply."""

    outcome: int  # RUNNING, INVALID or the action
    kind: int = 0  # which `Tagged`
    pending: str = ""  # the latest characters, if they may be the start of a tag
    body: Hashable | None = None  # the syntax's state, or None outside a well-formed body
    thinking: bool = False  # within a block that the model has opened by itself


def byte_automaton(
    kinds: Sequence[Tagged], strict: bool, reasoning: bool, opened: bool = False
) -> tuple[list[State], np.ndarray]:
    """Returns the states of the automaton over bytes, and its int[states, 256] transitions.

    A reply of kind k starts in state k + 1. It ends at its first closing tag, and the last opening
    tag before that counts. If `strict`, there may be only one opening tag, and without `reasoning`
    it must come first. If the prompt has `opened` the tag, the reply also ends at an action that no
    character can extend.

    Outside a body, tags between `<think>` and `</think>` are part of the thinking and do not count.
    """
    failed = State(INVALID)
    may_think = reasoning or not strict

    def advance(state: State, char: str) -> State:
        """Returns the state that follows `state` on one character."""
        if state.outcome != RUNNING and state.body is not None:
            # The action has ended without its closing tag. The rest of its last token must not
            # continue the word, or "redo" would be read as "red".
            return State(state.outcome) if char in f"<{string.whitespace}" else failed
        if state.outcome != RUNNING:
            return state
        tag, syntax = kinds[state.kind]
        text = state.pending + char
        body = state.body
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

        # Hold back the characters that may begin a tag. The others are plain text.
        if f"<{tag}>".startswith(text) or f"</{tag}>".startswith(text):
            pending, plain = text, ""
        elif char == "<":
            pending, plain = "<", state.pending
        else:
            pending, plain = "", text
        body = _feed(syntax, body, plain)
        if pending and body is not None and syntax.action(body) is None:
            # No closing tag can follow yet. Giving up early keeps the automaton small.
            body = body if _feed(syntax, body, "<") is not None else None
        if strict and body is None:
            body_is_malformed = state.body is not None
            if body_is_malformed or (plain and not reasoning):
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
            if following not in numbers:
                numbers[following] = len(states)
                states.append(following)
        rows.append([numbers[following] for following in row])
    # Every other byte acts like NUL, which is sorted first.
    columns = [chars.index(chr(byte)) if chr(byte) in chars else 0 for byte in range(256)]
    return states, np.array(rows, np.int32)[:, columns]


def _restart(char: str) -> str:
    """Returns the pending text after `char` has broken off a tag. Only "<" begins a new one."""
    return char if char == "<" else ""


def _complete(syntax: Syntax, body: Any) -> bool:
    """Returns whether the state `body` is an action that no character can extend."""
    ends = all(syntax.feed(body, char) is None for char in f"{syntax.alphabet}\0")
    return ends and syntax.action(body) is not None


def _feed(syntax: Syntax, body: Any, text: str) -> Any:
    """Returns the syntax's state after `text`, or None if the body is not well formed."""
    verbatim = isinstance(syntax, Verbatim)
    for char in text if verbatim else text.lower():
        if body is not None and (verbatim or char not in string.whitespace):
            body = syntax.feed(body, char if char in syntax.alphabet else "\0")
    return body


def lift(transitions: np.ndarray, spellings: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Lifts int[states, 256] transitions over bytes to transitions over classes of tokens.

    Returns each token's class, int[vocab], and the transitions, int[states, classes]. Tokens that
    move every state alike share a class, which makes the table some hundred times smaller than one
    with a column for each token.
    """
    # A move is int[states]: where some bytes take each state. Move 0 is that of no bytes.
    moves = [np.arange(len(transitions), dtype=np.int32)]
    numbers = {moves[0].tobytes(): 0}
    extended: dict[tuple[int, int], int] = {}  # (move, one more byte) -> move
    classes = []
    for spelling in spellings:
        current = 0
        for byte in spelling:
            if (current, byte) not in extended:
                move = transitions[moves[current], byte]
                key = move.tobytes()
                if key not in numbers:
                    numbers[key] = len(moves)
                    moves.append(move)
                extended[current, byte] = numbers[key]
            current = extended[current, byte]
        classes.append(current)
    used, token_class = np.unique(classes, return_inverse=True)
    return token_class.astype(np.int32), np.stack([moves[c] for c in used], axis=1)
