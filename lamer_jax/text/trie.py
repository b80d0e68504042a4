"""The legal-action mask for actions that are known only at run time: a trie of tokens."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.host import ANY_TEXT
from lamer_jax.config import ReplyConfig
from lamer_jax.errors import LamerError
from lamer_jax.text.automaton import FAILED, RUNNING, State
from lamer_jax.text.grammar import ACTION_TAG, TURN_START, Grammar
from lamer_jax.text.vocabulary import Vocabulary

MOST_EDGES = 2**16
_ANY = -1  # on an edge: any token of plain text
_FREE_TOKENS = 8  # reasoning leaves time for this many in place of ANY_TEXT
_OPEN = f"<{ACTION_TAG}>"
_CLOSE = f"</{ACTION_TAG}>"
_NEVER = 2**30  # the distance from a state that cannot reach the trie's root


class FreeSyntax:
    """A `Syntax` in which any text is the action 0. The state is whether any text was read."""

    alphabet = ""
    start = False

    def feed(self, state: bool, char: str) -> bool:
        return True

    def action(self, state: bool) -> int:
        return 0


class TrieGrammar(Grammar):
    """A grammar that each step extends with a trie of its legal actions.

    The trie is passed as `legal`, int[edges, 4]. A row is an edge: its source state, its token, its
    target state, and how many tokens must be left after it. Row 0 is not an edge. Its last entry is
    the number of tokens that reasoning must leave for the action.
    """

    def __init__(self, vocabulary: Vocabulary, config: ReplyConfig, edges: int) -> None:
        super().__init__(FreeSyntax(), 1, vocabulary, config)
        self._vocabulary = vocabulary
        self._edges = edges
        self._end = self.states.index(State(0))
        # The states of a turn before its opening tag is complete.
        self._outside = np.array(
            [
                state.outcome == RUNNING and state.kind == 0 and state.body is None
                for state in self.states
            ]
        )
        # The tokens that may stand in place of ANY_TEXT.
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
            raise LamerError("This model has no token for <action>. Set reply.reasoning to false.")
        self._root = self.states.index(opened) if config.reasoning else TURN_START
        # The fewest tokens from each state to the root.
        self._to_root = np.where(np.arange(len(self.states)) == self._root, 0, _NEVER)
        if config.reasoning:
            for _ in range(len(self.states)):
                onward = self._to_root[self._table].min(-1) + 1
                self._to_root = np.where(self._outside, np.minimum(onward, _NEVER), self._to_root)

    def build(self, actions: Iterable[str]) -> tuple[np.ndarray, int]:
        """Returns the trie of `actions`, int[edges, 4], and how many had to be left out.

        Runs on the host.
        """
        # (source, token) -> (target, the fewest tokens that must follow)
        edges: dict[tuple[int, int], tuple[int, int]] = {}
        budget = self.config.max_tokens - self._to_root[TURN_START]
        longest = left_out = 0
        for action in dict.fromkeys(actions):
            path = self._path(action)
            rows_needed = len(edges) + len(path) + 2  # with row 0, and a loop for free text
            if not 0 < len(path) <= budget or rows_needed > self._edges:
                left_out += 1
                continue
            extra_free_tokens = _FREE_TOKENS - 1 if _ANY in path else 0
            longest = max(longest, len(path) + extra_free_tokens)
            state = self._root
            for count, token in enumerate(path, 1):
                left = len(path) - count
                new_state = len(self.states) + len(edges) if left else self._end
                target, least = edges.get((state, token), (new_state, left))
                edges[state, token] = target, min(least, left)
                state = target
                if token == _ANY:  # Free text may go on for more tokens.
                    edges.setdefault((state, _ANY), (state, left))
        rows = [(FAILED, 0, FAILED, min(longest, budget))]
        for (source, token), (target, least) in edges.items():
            rows.append((source, token, target, least))
        legal = np.zeros((self._edges, 4), np.int32)
        legal[: len(rows)] = rows
        return legal, left_out

    def edges_needed(self, actions: Iterable[str]) -> int:
        """Returns a number of edges with which `build` has room for all of these actions."""
        return 2 + sum(len(self._path(action)) + 1 for action in set(actions))

    def _path(self, action: str) -> Sequence[int]:
        """Returns the tokens from the trie's root to `action`, with `_ANY` for its free text.

        The result is empty if no reply would be read as this action.
        """
        if _OPEN in action or _CLOSE in action or action.count(ANY_TEXT) > 1:
            return []
        text = action + _CLOSE if self.config.reasoning else self.spell(ACTION_TAG, action)
        parts = text.split(ANY_TEXT)
        encoded = [self._vocabulary.encode(part) for part in parts]
        if list(map(self._vocabulary.decode, encoded)) != parts:  # A tokenizer may normalise.
            return []
        if len(encoded) == 1:
            return encoded[0]
        return [*encoded[0], _ANY, *encoded[1]]

    def _in_trie(self, state: jax.Array) -> jax.Array:
        """Returns whether the trie, and not the table, decides what follows `state`."""
        return (state == self._root) | (state >= len(self.states))

    def _table_row(self, state: jax.Array) -> jax.Array:
        return jnp.where(state < len(self.states), state, TURN_START)

    def _advance(self, state: jax.Array, token: jax.Array, legal: jax.Array | None) -> jax.Array:
        assert legal is not None
        source, label, target, _ = legal.T
        # The token's own edge wins over one for any text. With neither, row 0 leads to FAILED.
        match = (source == state) * (2 * (label == token) + (label == _ANY))
        by_table = super()._advance(self._table_row(state), token, legal)
        return jnp.where(self._in_trie(state), target[match.argmax()], by_table)

    def _allowed(self, state: jax.Array, legal: jax.Array, remaining: jax.Array) -> jax.Array:
        source, label, _, need = legal.T
        row = self._table_row(state)
        here = source == state
        in_time = remaining > need
        by_trie = self._plain & (here & in_time & (label == _ANY)).any()
        # A token with an edge of its own takes that edge, so only that edge can allow it.
        out_of_range = len(self._plain)
        edge_tokens = jnp.where(here & (label != _ANY), label, out_of_range)
        by_trie = by_trie.at[edge_tokens].set(in_time, mode="drop")
        onward = jnp.asarray(self._to_root)[jnp.asarray(self._table)[row]]
        reasoning = (remaining > onward + need[0])[self._token_class]
        reflecting = super()._allowed(row, jnp.ones(1, bool), remaining)
        by_table = jnp.where(jnp.asarray(self._outside)[row], reasoning, reflecting)
        return jnp.where(self._in_trie(state), by_trie, by_table)
