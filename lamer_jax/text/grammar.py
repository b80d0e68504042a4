"""Parses replies and masks tokens on the device, with one table for both."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.config import ReplyConfig
from lamer_jax.errors import LamerError
from lamer_jax.fusion import unfused
from lamer_jax.text.automaton import FAILED, RUNNING, Tagged, byte_automaton, lift
from lamer_jax.text.game import Syntax
from lamer_jax.text.vocabulary import Vocabulary

ACTION_TAG = "action"
REMARK_TAG = "remark"
TURN_START = 1  # the state in which a turn's answer starts
_REFLECTION_START = 2  # the state in which a reflection's answer starts
_NEVER = 2**30  # the distance to an outcome that cannot be reached


@dataclasses.dataclass(frozen=True)
class _AnyText:
    """The syntax of a remark: every text leads to `outcome`."""

    outcome: int
    alphabet: str = ""
    start: int = 0

    def feed(self, state: int, char: str) -> int:
        return state

    def action(self, state: int) -> int:
        return self.outcome


class Grammar:
    """The automaton that parses and masks the replies of turns and reflections.

    Its methods are unbatched. A finished reply's outcome is INVALID, an action, or a remark, which
    is numbered one past the last action. While a model thinks, its state is the negative of the
    state in which its answer will start.
    """

    def __init__(
        self, syntax: Syntax, actions: int, vocabulary: Vocabulary, config: ReplyConfig
    ) -> None:
        self.config = config
        self._thought_end = vocabulary.thought_end
        # The most tokens of thinking, including the one that closes the block.
        self._thinking = 0 if self._thought_end is None else config.thinking_tokens + 1
        self.longest = config.longest + self._thinking
        self.turn_limit = config.max_tokens + self._thinking
        remark = actions
        masked = config.mask != "none"
        kinds = [Tagged(ACTION_TAG, syntax), Tagged(REMARK_TAG, _AnyText(remark))]
        states, by_byte = byte_automaton(kinds, masked, config.reasoning, config.force_tags)
        token_class, table = lift(by_byte, vocabulary.spellings)

        self._exists = np.array([bool(spelling) for spelling in vocabulary.spellings])
        # Tokens that end a reply without an action get class -1, an added last column of FAILED.
        failing = (vocabulary.end | vocabulary.control) if masked else vocabulary.end
        token_class[list(failing)] = -1
        token_class[~self._exists] = -1
        self._goes_on = token_class >= 0
        table = np.column_stack([table, np.full(len(table), FAILED)])
        used, self._token_class = np.unique(token_class, return_inverse=True)
        kept, self._table = _reachable(table[:, used], first=1 + len(kinds))
        self.states = [states[i] for i in kept]

        self._outcome = np.array([state.outcome for state in self.states], np.int32)
        if masked:
            self._distance = self._distances(remark)

    def forced(self, tag: str) -> str:
        """Returns the start of a reply that the prompt supplies: the opening tag, or nothing."""
        return f"<{tag}>" if self.config.force_tags else ""

    def spell(self, tag: str, body: str) -> str:
        """Returns the text that a model writes to reply with `body` between the tags.

        The automaton may end the reply before the closing tag is complete.
        """
        # After a space a word is the token that it is in the prompt, and more often a single one.
        space = " " if self.config.force_tags and tag == ACTION_TAG else ""
        return f"<{tag}>{space}{body}</{tag}>".removeprefix(self.forced(tag))

    def answer(self, tokens: Sequence[int]) -> list[int]:
        """Returns the tokens that follow a reply's thinking. Runs on the host."""
        tokens = list(tokens)
        end = self._thought_end
        if end is None:
            return tokens
        return tokens[tokens.index(end) + 1 :] if end in tokens else []

    def read(self, reflection: bool, tokens: Sequence[int]) -> list[int]:
        """Returns an answer's tokens, through the one that ends it. Runs on the host."""
        state = _REFLECTION_START if reflection else TURN_START
        for count, token in enumerate(tokens, 1):
            state = self._table[state, self._token_class[token]]
            if self._outcome[state] != RUNNING:
                return list(tokens[:count])
        return list(tokens)

    def start(self, reflection: jax.Array) -> jax.Array:
        """Returns the state before the first token of a turn or a reflection."""
        sign = -1 if self._thinking else 1
        return jnp.where(reflection, _REFLECTION_START, TURN_START) * sign

    def limit(self, reflection: jax.Array) -> jax.Array:
        """Returns the most tokens that a reply may have, including its thinking."""
        answer = jnp.where(reflection, self.config.reflection_tokens, self.config.max_tokens)
        return answer + self._thinking

    def reached_limit(self, length: jax.Array, limit: jax.Array, states: jax.Array) -> jax.Array:
        """Returns whether a reply, or its thinking, has used all of its tokens.

        `states` is int[max_reply], the state before each token. A limit of one token is for actions
        that are one symbol, and cuts nothing.
        """
        reached = (length >= limit) & (limit > 1)
        if self._thinking > 1:
            reached |= states[self.config.thinking_tokens] < 0
        return reached

    def advance(
        self, state: jax.Array, token: jax.Array, legal: jax.Array | None = None
    ) -> jax.Array:
        """Returns the state after `token`. Only a `TrieGrammar` needs `legal`."""
        if not self._thinking:
            return self._advance(state, token, legal)
        thinking = jnp.where(jnp.asarray(self._goes_on)[token], state, FAILED)
        thinking = jnp.where(token == self._thought_end, -state, thinking)
        return jnp.where(state < 0, thinking, self._advance(abs(state), token, legal))

    def outcome(self, state: jax.Array) -> jax.Array:
        """Returns the outcome of a reply in `state`, which is RUNNING while the reply goes on."""
        return jnp.asarray(self._outcome)[self._table_row(abs(state))]

    def allowed(self, state: jax.Array, legal: jax.Array, remaining: jax.Array) -> jax.Array:
        """Returns bool[vocab]: the tokens that may be sampled in `state`.

        With a mask, those are the tokens after which a well-formed reply can still end in time.
        `legal` is bool[actions], and `remaining` includes the token that is to be sampled. With or
        without a mask, thinking is closed once its budget is spent.
        """
        if not self._thinking:
            return self._allowed(state, legal, remaining)
        spent = self.limit(state == -_REFLECTION_START) - remaining
        within_budget = spent < self.config.thinking_tokens
        thinking = within_budget & (self._exists if self.config.mask == "none" else self._goes_on)
        thinking |= jnp.arange(len(self._exists)) == self._thought_end
        return jnp.where(state < 0, thinking, self._allowed(abs(state), legal, remaining))

    def _table_row(self, state: jax.Array) -> jax.Array:
        """Returns the row of the tables that stands for a state."""
        return state

    def _advance(self, state: jax.Array, token: jax.Array, legal: jax.Array | None) -> jax.Array:
        """Returns the state after `token`, for a reply that is not thinking."""
        return jnp.asarray(self._table)[state, jnp.asarray(self._token_class)[token]]

    def _allowed(self, state: jax.Array, legal: jax.Array, remaining: jax.Array) -> jax.Array:
        """Returns bool[vocab]: the allowed tokens, for a reply that is not thinking."""
        if self.config.mask == "none":
            return jnp.asarray(self._exists)
        # The last outcome is the remark, which is always wanted.
        wanted = jnp.append(legal | (self.config.mask == "grammar"), True)
        in_time = jnp.any((remaining > self._distance) & wanted, axis=-1)
        return unfused(in_time[jnp.asarray(self._table)[state]])[self._token_class]

    def _distances(self, remark: int) -> np.ndarray:
        """Returns int[states, outcomes]: the tokens that a reply must have left for each outcome.

        Raises LamerError if a well-formed reply cannot be spelled within the configured limits.
        """
        distance = np.where(self._outcome[:, None] == np.arange(remark + 1), 0, _NEVER)
        running = np.flatnonzero(self._outcome == RUNNING)[::-1]
        successors = [np.unique(self._table[state]) for state in running]
        while True:
            before = distance.copy()
            for state, following in zip(running, successors, strict=True):
                distance[state] = np.minimum(distance[following].min(0) + 1, _NEVER)
            if (distance == before).all():
                break
        turn = distance[TURN_START, :remark]
        reflection = distance[_REFLECTION_START, remark]
        for key, needed in (("max_tokens", turn.max()), ("reflection_tokens", reflection)):
            if needed == _NEVER:
                raise LamerError(
                    "This tokenizer cannot spell the tags of a reply, such as <action>. Use "
                    "another model."
                )
            if needed > getattr(self.config, key):
                raise LamerError(
                    f"reply.{key} is {getattr(self.config, key)}, but a well-formed reply can need "
                    f"{needed} tokens. Raise reply.{key} to at least {needed}."
                )
        # Reasoning ends while there is time for every action, not only for the shortest ones.
        outside = [state.outcome == RUNNING and state.body is None for state in self.states]
        distance[outside, :remark] += turn.max() - turn
        return distance.astype(np.int32)


def _reachable(table: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first `first` states and all that they lead to, and their renumbered table."""
    kept = np.arange(first)
    while True:
        grown = np.union1d(kept, table[kept])
        if len(grown) == len(kept):
            break
        kept = grown
    return kept, np.searchsorted(kept, table[kept]).astype(np.int32)
