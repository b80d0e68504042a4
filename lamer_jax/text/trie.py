"""The legal-action mask for actions that are known only at run time: a trie of tokens."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.host import ANY_TEXT
from lamer_jax.config import ReplyConfig
from lamer_jax.errors import LamerError
from lamer_jax.text.automaton import FAILED, RUNNING, State
from lamer_jax.text.grammar import ACTION_TAG, Grammar
from lamer_jax.text.vocabulary import Vocabulary

MOST_EDGES = 2**16
_ANY = -1  # on an edge: any token of plain text
_FREE_TOKENS = 8  # reasoning leaves time for this many in place of ANY_TEXT
_OPEN, _CLOSE = f"<{ACTION_TAG}>", f"</{ACTION_TAG}>"
_TURN = 1  # the state in which a turn's reply starts


class FreeSyntax:
    """Any text is the action 0. The state says whether there has been some."""

    alphabet = ""
    start = False

    def feed(self, state: bool, char: str) -> bool:
        return True

    def action(self, state: bool) -> int:
        return 0


class TrieGrammar(Grammar):
    """Each step adds states of its own to the automaton, by `legal`, which is int[edges, 4].

    A row is an edge: from which state, by which token, to which state, and how many tokens must
    be left after it. Row 0 is no edge: it ends with the tokens that reasoning must leave.
    """

    def __init__(self, vocabulary: Vocabulary, config: ReplyConfig, edges: int) -> None:
        super().__init__(FreeSyntax(), 1, vocabulary, config)
        self._vocabulary, self._edges = vocabulary, edges
        self._end = self.states.index(State(0))
        self._outside = np.array(
            [s.outcome == RUNNING and s.kind == 0 and s.body is None for s in self.states]
        )
        self._plain = np.array(
            [
                bool(spelling) and set(spelling).isdisjoint(b"<>[]\r\n")
                for spelling in vocabulary.spellings
            ]
        )
        self._plain[list(vocabulary.control | vocabulary.end)] = False
        # Without reasoning the trie spells the whole reply, and with it what follows the tag.
        opened = State(RUNNING, body=FreeSyntax.start)
        if config.reasoning and opened not in self.states:
            raise LamerError("This model has no token for <action>. Turn reply.reasoning off.")
        self._root = self.states.index(opened) if config.reasoning else _TURN
        self._to_root = np.where(np.arange(len(self.states)) == self._root, 0, 2**30)
        for _ in self.states if config.reasoning else ():
            onward = self._to_root[self._table].min(-1) + 1
            self._to_root = np.where(self._outside, np.minimum(onward, 2**30), self._to_root)

    def build(self, actions: Iterable[str]) -> tuple[np.ndarray, int]:
        """`legal` for these actions, and how many had to be left out. Runs on the host."""
        edges: dict[tuple[int, int], tuple[int, int]] = {}
        time = self.config.max_tokens - self._to_root[_TURN]
        longest = left_out = 0
        for action in dict.fromkeys(actions):
            path = self._path(action)
            if not 0 < len(path) <= time or len(edges) + len(path) + 2 > self._edges:
                left_out += 1
                continue
            longest = max(longest, len(path) + (_FREE_TOKENS - 1) * (_ANY in path))
            state = self._root
            for left, token in zip(range(len(path) - 1, -1, -1), path, strict=True):
                new = len(self.states) + len(edges) if left else self._end
                target, least = edges.get((state, token), (new, left))
                edges[state, token] = target, min(least, left)
                state = target
                if token == _ANY:
                    edges[state, _ANY] = edges.get((state, _ANY), (state, left))
        legal = np.zeros((self._edges, 4), np.int32)
        rows = [(FAILED, 0, FAILED, min(longest, time)), *((*k, *v) for k, v in edges.items())]
        legal[: len(rows)] = rows
        return legal, left_out

    def edges_needed(self, actions: Iterable[str]) -> int:
        """Returns a number of edges with which `build` has room for all of these actions."""
        return 2 + sum(len(self._path(action)) + 1 for action in set(actions))

    def _path(self, action: str) -> Sequence[int]:
        """Empty if no reply would be read as this action."""
        if _OPEN in action or _CLOSE in action or action.count(ANY_TEXT) > 1:
            return []
        text = action + _CLOSE if self.config.reasoning else self.spell(ACTION_TAG, action)
        parts = text.split(ANY_TEXT)
        first, *rest = encoded = [self._vocabulary.encode(part) for part in parts]
        if list(map(self._vocabulary.decode, encoded)) != parts:  # A tokenizer may normalise.
            return []
        return [*first, _ANY, *rest[0]] if rest else first

    def _in_trie(self, state: jax.Array) -> jax.Array:
        return (state == self._root) | (state >= len(self.states))

    def _static(self, state: jax.Array) -> jax.Array:
        return jnp.where(state < len(self.states), state, _TURN)

    def _advance(self, state: jax.Array, token: jax.Array, legal: jax.Array | None) -> jax.Array:
        assert legal is not None
        source, label, target, _ = legal.T
        match = (source == state) * (2 * (label == token) + (label == _ANY))
        static = super()._advance(self._static(state), token, legal)
        return jnp.where(self._in_trie(state), target[match.argmax()], static)

    def _allowed(self, state: jax.Array, legal: jax.Array, remaining: jax.Array) -> jax.Array:
        source, label, _, need = legal.T
        size, static = len(self._plain), self._static(state)
        here, in_time = source == state, remaining > need
        # A token with an edge of its own takes that edge, so only that edge can allow it.
        by_trie = self._plain & (here & in_time & (label == _ANY)).any()
        by_trie = by_trie.at[jnp.where(here & (label != _ANY), label, size)].set(
            in_time, mode="drop"
        )
        onward = jnp.asarray(self._to_root)[jnp.asarray(self._table)[static]]
        reasoning = (remaining > onward + need[0])[self._token_class]
        reflecting = super()._allowed(static, jnp.ones(1, bool), remaining)
        by_table = jnp.where(jnp.asarray(self._outside)[static], reasoning, reflecting)
        return jnp.where(self._in_trie(state), by_trie, by_table)
