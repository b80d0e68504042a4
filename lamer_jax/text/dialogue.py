"""A game joined to a vocabulary: all that the rollout and the loss know about either."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lamer_jax.config import Config, TrialConfig
from lamer_jax.text.game import TextGame
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG, Grammar
from lamer_jax.text.ids import Ids, Pieces
from lamer_jax.text.prompt import Prompter, fixed_texts
from lamer_jax.text.remark import RemarkCutter
from lamer_jax.text.vocabulary import Vocabulary, symbolic


def _distinct(slots: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """Many slots may share one long list of choices, which is then stored once."""
    return list({id(slot): slot for slot in slots}.values())


class _Slots:
    """Renders one choice for each slot."""

    def __init__(self, slots: Sequence[Sequence[str]], vocabulary: Vocabulary) -> None:
        lists = _distinct(slots)
        encoded = {text: vocabulary.encode(text) for text in {t for slot in lists for t in slot}}
        self._pieces = Pieces([encoded[text] for slot in lists for text in slot])
        first = dict(zip(map(id, lists), np.cumsum([0, *map(len, lists)]), strict=False))
        longest = {id(slot): max(len(encoded[text]) for text in slot) for slot in lists}
        self._first = np.array([first[id(slot)] for slot in slots])
        self.capacity = sum(longest[id(slot)] for slot in slots)

    def __call__(self, choices: jax.Array) -> Ids:
        return self._pieces.join(self._first + choices, self.capacity)


class Dialogue:
    """Holds the tables, built once, that turn states into tokens and tokens into actions."""

    def __init__(self, text: TextGame, vocabulary: Vocabulary, config: Config) -> None:
        self.text = text
        self.vocabulary = vocabulary
        self.trial = config.trial
        self._observation = _Slots(text.observation_slots, vocabulary)
        self._action = _Slots(text.action_slots, vocabulary)
        sizes = self._observation.capacity, self._action.capacity, config.prompt.remark_tokens
        self.prompt = Prompter(text.wording, vocabulary, config.trial, config.prompt, sizes)
        self.grammar = Grammar(text, vocabulary, config.reply)
        self.cut_remark = RemarkCutter(self.grammar, vocabulary, config.prompt.remark_tokens)
        self.max_reply = config.reply.longest
        self.max_context = self.prompt.capacity + self.max_reply

    def observation(self, state: Any) -> Ids:
        return self._observation(self.text.observe(state))

    def action(self, action: jax.Array, state: Any) -> Ids:
        """How later prompts show an action, given the state that it led to."""
        return self._action(self.text.describe(action, state))


def symbolic_vocabulary(text: TextGame, trial: TrialConfig) -> Vocabulary:
    """One token for each text that the game can show, each whole action, and each remark tag."""
    return symbolic(_all_texts(text, trial))


def stand_in_vocabulary(text: TextGame, trial: TrialConfig, rows: int) -> Vocabulary:
    """For sizing programs without the model's tokenizer: a token for each word and character."""
    texts = "\n".join(_all_texts(text, trial))
    vocabulary = symbolic([*re.findall(r" ?[A-Za-z]+| \W", texts), *texts])
    unused = (b"",) * (rows - len(vocabulary.spellings))
    return dataclasses.replace(vocabulary, spellings=vocabulary.spellings + unused)


def _all_texts(text: TextGame, trial: TrialConfig) -> list[str]:
    slots = _distinct([*text.observation_slots, *text.action_slots])
    slots += fixed_texts(text.wording, trial).values()
    actions = [f"<{ACTION_TAG}>{spelling}</{ACTION_TAG}>" for spelling in text.spellings]
    tags = [f"<{REMARK_TAG}>", f"</{REMARK_TAG}>"]
    return [*(word for slot in slots for word in slot), *actions, *tags]
