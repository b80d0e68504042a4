"""Parses replies and masks tokens on the device, with one table for both."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.config import ReplyConfig
from lamer_jax.errors import LamerError
from lamer_jax.fusion import settled
from lamer_jax.text.automaton import FAILED, RUNNING, Tagged, byte_automaton, lift
from lamer_jax.text.game import Syntax
from lamer_jax.text.vocabulary import Vocabulary

ACTION_TAG = "action"
REMARK_TAG = "remark"
_NEVER = 2**30  # the distance to an outcome that cannot be reached


@dataclasses.dataclass(frozen=True)
class _AnyText:
    """The syntax of a remark."""

    outcome: int
    alphabet: str = ""
    start: int = 0

    def feed(self, state: int, char: str) -> int:
        return state

    def action(self, state: int) -> int:
        return self.outcome


class Grammar:
    """The automaton of turns and reflections. Its methods are unbatched.

    A finished reply's outcome is INVALID, an action, or, one past the last action, a remark.
    While a model thinks, its state is minus the one in which its answer will start.
    """

    def __init__(
        self, syntax: Syntax, actions: int, vocabulary: Vocabulary, config: ReplyConfig
    ) -> None:
        self.config = config
        self._thought_end = vocabulary.thought_end
        self._thinking = 0 if self._thought_end is None else config.thinking_tokens + 1
        self.longest = config.longest + self._thinking
        self.turn_limit = config.max_tokens + self._thinking
        remark = actions
        masked = config.mask != "none"
        kinds = [Tagged(ACTION_TAG, syntax), Tagged(REMARK_TAG, _AnyText(remark))]
        states, by_byte = byte_automaton(kinds, masked, config.reasoning, config.force_tags)
        token_class, table = lift(by_byte, vocabulary.spellings)

        self._exists = np.array([bool(spelling) for spelling in vocabulary.spellings])
        token_class[list(vocabulary.end | (vocabulary.control if masked else set()))] = -1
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
        """What the prompt has already of a reply with that tag."""
        return f"<{tag}>" * self.config.force_tags

    def spell(self, tag: str, body: str) -> str:
        """The reply with that body. It may have ended before the closing tag has."""
        # After a space a word is the token that it is in the prompt, and more often a single one.
        space = " " * (self.config.force_tags and tag == ACTION_TAG)
        return f"<{tag}>{space}{body}</{tag}>".removeprefix(self.forced(tag))

    def answer(self, tokens: Sequence[int]) -> list[int]:
        """On the host: what follows a reply's thinking."""
        tokens, end = list(tokens), self._thought_end
        if end is None:
            return tokens
        return tokens[tokens.index(end) + 1 :] if end in tokens else []

    def read(self, reflection: bool, tokens: Sequence[int]) -> list[int]:
        """On the host: an answer's tokens, up to the one that ends it."""
        state = 1 + reflection
        for count, token in enumerate(tokens, 1):
            state = self._table[state, self._token_class[token]]
            if self._outcome[state] != RUNNING:
                return list(tokens[:count])
        return list(tokens)

    def start(self, reflection: jax.Array) -> jax.Array:
        return jnp.where(reflection, 2, 1) * (-1 if self._thinking else 1)

    def limit(self, reflection: jax.Array) -> jax.Array:
        """The most tokens that a reply may have, with its thinking."""
        answer = jnp.where(reflection, self.config.reflection_tokens, self.config.max_tokens)
        return answer + self._thinking

    def reached_limit(self, length: jax.Array, limit: jax.Array, states: jax.Array) -> jax.Array:
        """Returns whether a reply, or its thinking, has used all of its tokens.

        A limit of one token is for actions that are one symbol, and cuts nothing.
        """
        reached = (length >= limit) & (limit > 1)
        if self._thinking > 1:
            reached |= states[self.config.thinking_tokens] < 0
        return reached

    def advance(
        self, state: jax.Array, token: jax.Array, legal: jax.Array | None = None
    ) -> jax.Array:
        if not self._thinking:
            return self._advance(state, token, legal)
        thinking = jnp.where(jnp.asarray(self._goes_on)[token], state, FAILED)
        thinking = jnp.where(token == self._thought_end, -state, thinking)
        return jnp.where(state < 0, thinking, self._advance(abs(state), token, legal))

    def outcome(self, state: jax.Array) -> jax.Array:
        """RUNNING while the reply goes on."""
        return jnp.asarray(self._outcome)[self._static(abs(state))]

    def allowed(self, state: jax.Array, legal: jax.Array, remaining: jax.Array) -> jax.Array:
        """bool[vocab]: with a mask, the tokens after which the reply can still end well in time.

        `legal` is bool[actions], and `remaining` counts the token that is to be sampled. With or
        without a mask, thinking is closed once its budget is spent.
        """
        if not self._thinking:
            return self._allowed(state, legal, remaining)
        within_budget = self.limit(state == -2) - remaining < self.config.thinking_tokens
        thinking = within_budget & (self._exists if self.config.mask == "none" else self._goes_on)
        thinking |= jnp.arange(len(self._exists)) == self._thought_end
        return jnp.where(state < 0, thinking, self._allowed(abs(state), legal, remaining))

    def _static(self, state: jax.Array) -> jax.Array:
        """The row of the tables that stands for a state."""
        return state

    def _advance(self, state: jax.Array, token: jax.Array, legal: jax.Array | None) -> jax.Array:
        return jnp.asarray(self._table)[state, jnp.asarray(self._token_class)[token]]

    def _allowed(self, state: jax.Array, legal: jax.Array, remaining: jax.Array) -> jax.Array:
        if self.config.mask == "none":
            return jnp.asarray(self._exists)
        wanted = jnp.append(legal | (self.config.mask == "grammar"), True)
        in_time = jnp.any((remaining > self._distance) & wanted, axis=-1)
        return settled(in_time[jnp.asarray(self._table)[state]])[self._token_class]

    def _distances(self, remark: int) -> np.ndarray:
        """int[states, outcomes]: how many more tokens a reply must be left, to reach an outcome."""
        distance = np.where(self._outcome[:, None] == np.arange(remark + 1), 0, _NEVER)
        running = np.flatnonzero(self._outcome == RUNNING)[::-1]
        successors = [np.unique(self._table[state]) for state in running]
        while True:
            before = distance.copy()
            for state, following in zip(running, successors, strict=True):
                distance[state] = np.minimum(distance[following].min(0) + 1, _NEVER)
            if (distance == before).all():
                break
        turn, reflection = distance[1, :remark], distance[2, remark]
        for key, needed in (("max_tokens", turn.max()), ("reflection_tokens", reflection)):
            if needed == _NEVER:
                raise LamerError("This tokenizer cannot spell the tags. Use another model.")
            if needed > getattr(self.config, key):
                raise LamerError(
                    f"reply.{key} is {getattr(self.config, key)}, but a well-formed reply can "
                    f"need {needed} tokens. Raise it to at least that."
                )
        # Reasoning ends while there is time for every action, not only for the shortest ones.
        outside = [state.outcome == RUNNING and state.body is None for state in self.states]
        distance[outside, :remark] += turn.max() - turn
        return distance.astype(np.int32)


def _reachable(table: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
    """Keeps the `first` states and those that tokens lead to. Returns them and their table."""
    kept = np.arange(first)
    while len(grown := np.union1d(kept, table[kept])) > len(kept):
        kept = grown
    return kept, np.searchsorted(kept, table[kept]).astype(np.int32)
