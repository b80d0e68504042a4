"""The dialogue of a game that runs on the device."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import Split
from envs_jax.splits import mix
from lamer_jax.config import PromptConfig, ReplyConfig
from lamer_jax.errors import LamerError
from lamer_jax.text.automaton import Verbatim
from lamer_jax.text.dialogue import Dialogue, Turn
from lamer_jax.text.game import Syntax, TextGame
from lamer_jax.text.grammar import ACTION_TAG, Grammar
from lamer_jax.text.ids import Ids, Pieces, fingerprint
from lamer_jax.text.prompt import Sizes
from lamer_jax.text.rules import TrialRules
from lamer_jax.text.vocabulary import Vocabulary


def _distinct(slots: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """Returns each list of choices once. Many slots may share one long list object."""
    return list({id(slot): slot for slot in slots}.values())


class _Slots:
    """Renders one choice for each slot."""

    def __init__(self, slots: Sequence[Sequence[str]], vocabulary: Vocabulary) -> None:
        distinct = _distinct(slots)
        texts = [text for slot in distinct for text in slot]
        encoded = {text: vocabulary.encode(text) for text in set(texts)}
        self._pieces = Pieces([encoded[text] for text in texts])
        first_piece = {}
        longest = {}
        offset = 0
        for slot in distinct:
            first_piece[id(slot)] = offset
            longest[id(slot)] = max(len(encoded[text]) for text in slot)
            offset += len(slot)
        self._first_piece = np.array([first_piece[id(slot)] for slot in slots])
        self.capacity = sum(longest[id(slot)] for slot in slots)

    def __call__(self, choices: jax.Array) -> Ids:
        """Returns the joined ids of `choices`, int[slots]."""
        return self._pieces.join(self._first_piece + choices, self.capacity)


class GameDialogue(Dialogue):
    """The dialogue of a game in JAX, with tables that render its states and parse its actions."""

    def __init__(
        self,
        text: TextGame,
        vocabulary: Vocabulary,
        rules: TrialRules,
        prompt: PromptConfig,
        reply: ReplyConfig,
        split: Split,
    ) -> None:
        self.text = text
        self._observation = _Slots(text.observation_slots, vocabulary)
        self._action = _Slots(text.action_slots, vocabulary)
        sizes = Sizes(self._observation.capacity, self._action.capacity, prompt.remark_tokens)
        syntax: Syntax
        if reply.force_tags:
            # With one spelling for each action, spelling alone cannot earn an entropy bonus.
            syntax = Verbatim([f" {spelling}" for spelling in text.spellings])
        else:
            syntax = text.syntax
        grammar = Grammar(syntax, len(text.spellings), vocabulary, reply)
        super().__init__(text.wording, sizes, grammar, vocabulary, rules, prompt, split)

    def task_keys(self, key: jax.Array, numbers: np.ndarray | jax.Array) -> jax.Array:
        return task_keys(key, numbers)

    def prepare(self, task_keys: jax.Array, split: Split) -> Any:
        return jax.vmap(lambda key: self.text.game.reset(key, split))(task_keys)

    def act(self, state: Any, outcome: jax.Array, served: Any) -> Turn:
        state, reward = self.text.act(state, outcome)
        if served is not None:  # A user runs the game, and has given its state to `told`.
            state = served
        action = self.action(outcome, state)
        choice = jnp.uint32(outcome + 1)
        return Turn(state, reward, action, mistake(self.text, state), choice)

    def action(self, action: jax.Array, state: Any) -> Ids:
        """Returns an action as later prompts show it, given the state that it led to."""
        return self._action(self.text.describe(action, state))

    def observation(self, state: Any) -> Ids:
        return self._observation(self.text.observe(state))

    def board(self, state: Any) -> jax.Array:
        return jnp.atleast_2d(self.text.game.observe(state))

    def spell_board(self, board: np.ndarray) -> str:
        marks = self.text.game.marks
        if board.min() < 0 or board.max() >= len(marks):
            raise LamerError(
                f"The game's observation is {board.tolist()}, and the game has no mark for some of "
                "these values. Add a word to `marks` for each value."
            )
        return "\n".join(" ".join(marks[value] for value in row) for row in board.tolist())

    def legal(self, state: Any) -> jax.Array:
        return self.text.legal(state)

    def anchor(self, state: Any) -> jax.Array:
        seen = self.text.observe(state).astype(jnp.uint32)
        salts = mix(jnp.arange(1, 2 * len(seen) + 1, dtype=jnp.uint32)).reshape(2, -1)
        return mix(seen + salts).sum(-1)

    def told(self, observation: Any, action: str | None) -> Any:
        expected = jax.eval_shape(lambda: self.text.game.reset(jax.random.key(0), "train"))
        if jax.tree.map(np.shape, observation) != jax.tree.map(lambda x: x.shape, expected):
            raise LamerError(
                f"This agent plays a game in JAX. Give it one state of {self.text.game}, as its "
                "reset returns it."
            )
        return observation

    def action_text(self, reply: Sequence[int], outcome: int) -> str:
        return self.text.spellings[outcome] if outcome >= 0 else ""

    def legal_texts(self, state: Any, first: bool) -> list[str]:
        return list(itertools.compress(self.text.spellings, np.asarray(self.legal(state))))

    def canonical(self, typed: str) -> str | None:
        """Returns a typed action as a model would write it, or None if it is not an action.

        A person may leave out brackets, and write spaces for commas.
        """
        syntax = self.text.syntax
        with_commas = re.sub(r"[\s,]+", ",", typed.strip("() "))
        for text in (typed, with_commas, f"({with_commas})"):
            state: Any = syntax.start
            for char in "".join(text.lower().split()):
                if state is not None:
                    state = syntax.feed(state, char if char in syntax.alphabet else "\0")
            action = None if state is None else syntax.action(state)
            if action is not None:
                return self.text.spellings[action]
        return None


def task_keys(key: jax.Array, numbers: np.ndarray | jax.Array) -> jax.Array:
    """Returns a random key for each of the task `numbers`, int[tasks]."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)


def mistake(text: TextGame, state: Any) -> jax.Array:
    """Returns a uint32 hash of what has lost the game, or 0. See `Trials.mistake`."""
    features = text.mistake(state)
    return jnp.where(features.any(), fingerprint(features), 0)


def symbols(text: TextGame) -> list[str]:
    """Returns each text that the game can show, and each action with its tags."""
    slots = _distinct([*text.observation_slots, *text.action_slots])
    actions = [f"<{ACTION_TAG}>{spelling}</{ACTION_TAG}>" for spelling in text.spellings]
    return [*(word for slot in slots for word in slot), *actions]
