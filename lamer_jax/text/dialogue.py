"""A game joined to a vocabulary: all that the rollout and the loss know about either."""

import abc
import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import Split
from lamer_jax.config import PromptConfig, TrialConfig
from lamer_jax.text.game import Wording
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG, Grammar
from lamer_jax.text.ids import Ids
from lamer_jax.text.prompt import Page, Prompter, Sizes
from lamer_jax.text.remark import RemarkCutter
from lamer_jax.text.vocabulary import Vocabulary


class Turn(NamedTuple):
    """What an action has led to."""

    state: Any  # a pytree with `done` and `won`
    reward: jax.Array
    action: Ids  # as later prompts show it
    mistake: jax.Array  # see `Trials`
    choice: jax.Array  # the same


class Info(NamedTuple):
    """What a step's record says beside its reward. See `Trials`."""

    score: Any = np.float32(0)
    kind: Any = np.int32(0)
    trimmed: Any = np.int32(0)
    failed: Any = np.False_
    cut_feedback: Any = np.False_
    metrics: Any = np.zeros((1, 2), np.uint32)
    raised: Any = np.False_
    cut_history: Any = np.False_


class Dialogue(abc.ABC):
    """Turns states into tokens and replies into turns.

    `open` and `serve` take all lanes at once, so that they can ask the host. The other methods
    that take a state are pure and unbatched.
    """

    can_fail = False  # whether a trial can
    page_words = 0  # what pages and their legal actions add to a step's record
    quorum = 1  # `serve` is quickest with this many replies at a time

    def __init__(
        self,
        wording: Wording,
        sizes: Sizes,
        grammar: Grammar,
        words: Vocabulary,
        trial: TrialConfig,
        prompt: PromptConfig,
    ) -> None:
        self.vocabulary, self.trial, self.grammar = words, trial, grammar
        tags = grammar.forced(ACTION_TAG), grammar.forced(REMARK_TAG)
        self.prompt = Prompter(wording, words, trial, prompt, sizes, tags)
        self.cut_remark = RemarkCutter(grammar, words, prompt.remark_tokens)
        self.max_reply = grammar.longest
        self.max_context = self.prompt.capacity + self.max_reply
        # The arrays have room for a reflection even in a trial that writes none.
        longest_reply = self.max_reply if trial.reflects else grammar.turn_limit
        self.longest_context = self.prompt.capacity + longest_reply

    def shortened(self, trial: TrialConfig) -> Self:
        """The same tables and workers, for trials of no more attempts."""
        other = copy.copy(self)
        other.trial = trial
        return other

    def given_starts(self) -> Self:
        """The same, for tasks that come prepared: those of `Environment.written`."""
        other = copy.copy(self)
        other.prepare = lambda task_keys, split: task_keys  # type: ignore[method-assign]
        return other

    @abc.abstractmethod
    def task_keys(self, key: jax.Array, numbers: np.ndarray | jax.Array) -> jax.Array:
        """What names each of those tasks in the sequence that `key` draws."""

    @abc.abstractmethod
    def prepare(self, task_keys: jax.Array, split: Split) -> Any:
        """What `open` needs for each task."""

    def open(self, prepared: Any, wanted: jax.Array, split: Split) -> Any:
        """The first state of a new trial, for each lane that is `wanted`."""
        return prepared

    def serve(self, replies: Ids, first: jax.Array, wanted: jax.Array) -> Any:
        """What `act` needs for each lane that is `wanted`. `first`: of its attempt's turns."""
        return None

    @abc.abstractmethod
    def act(self, state: Any, outcome: jax.Array, served: Any) -> Turn: ...

    @abc.abstractmethod
    def observation(self, state: Any) -> Ids:
        """As the history shows it."""

    @abc.abstractmethod
    def board(self, state: Any) -> jax.Array:
        """The observation as `Trials.before` records it."""

    @abc.abstractmethod
    def spell_board(self, board: np.ndarray) -> str:
        """That as text, on the host."""

    def page(self, state: Any) -> Page | None:
        """More, for as long as this observation is the newest."""
        return None

    def feedback(self, state: Any) -> Ids | None:
        """What later attempts are told of this one, in a game that gives feedback."""
        return None

    @abc.abstractmethod
    def legal(self, state: Any) -> jax.Array:
        """For `Grammar.allowed`."""

    @abc.abstractmethod
    def anchor(self, state: Any) -> jax.Array:
        """uint32[2]: 64 bits of hash of the bare observation."""

    def info(self, state: Any) -> Info:
        return jax.tree.map(jnp.asarray, Info())

    def take_failures(self) -> list[str]:
        """Why trials have failed since the last call."""
        return []

    def let_grow(self, limits: Sequence[str]) -> None:
        """Names the limits that must not cut. A trial with a text that is longer fails."""
        return

    def take_needs(self) -> list[tuple[str, int]]:
        """Returns those limits that texts have exceeded since the last call, with their tokens."""
        return []

    def metric_names(self) -> list[str]:
        """Those that this process has met."""
        return []

    def close(self) -> None:
        """Ends any workers."""
        return

    def without_host(self) -> None:
        """Makes its programs fit to compile for a GPU that is not there, and unfit to run."""
        return

    # One trial, outside the compiled loop. Those that are played side by side have a `slot` each.

    def open_one(self, task_key: jax.Array, split: Split, slot: int = 0) -> Any:
        keys = jax.tree.map(lambda x: x[None], task_key)
        return jax.tree.map(lambda x: x[0], self.prepare(keys, split))

    def serve_one(
        self, state: Any, reply: Ids, first: jax.Array, reflection: bool, slot: int = 0
    ) -> Any:
        return None

    @abc.abstractmethod
    def told(self, observation: Any, action: str | None) -> Any:
        """In place of `open_one`, or after an `action` of `serve_one`: what a user's game shows."""

    @abc.abstractmethod
    def action_text(self, reply: Sequence[int], outcome: int) -> str:
        """What a turn's reply has chosen. Empty if it is invalid."""

    @abc.abstractmethod
    def legal_texts(self, state: Any, first: bool) -> list[str]: ...

    def whole_actions(self, observation: Any) -> list[str]:
        """Of an observation as `told` takes it: the legal actions that have no `ANY_TEXT`."""
        return self.legal_texts(observation, True)

    @abc.abstractmethod
    def canonical(self, typed: str) -> str | None:
        """The action as a model would write it, or None if that is none."""
