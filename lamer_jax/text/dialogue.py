"""A game joined to a vocabulary: all that the rollout and the loss know about either."""

import abc
import copy
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import Split
from lamer_jax.config import Config, TrialConfig
from lamer_jax.text.game import Wording
from lamer_jax.text.grammar import Grammar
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


class Notes(NamedTuple):
    """What a step's record says beside its reward. See `Trials`."""

    score: Any = np.float32(0)
    kind: Any = np.int32(0)
    trimmed: Any = np.int32(0)
    failed: Any = np.False_


class Dialogue(abc.ABC):
    """Turns states into tokens and replies into turns.

    `open` and `serve` take all lanes at once, so that they can ask the host. The other methods
    that take a state are pure and unbatched.
    """

    on_host = False  # If so, `serve` returns states, and a trial can fail.
    quorum = 1  # `serve` is quickest with this many replies at a time

    def __init__(
        self, wording: Wording, sizes: Sizes, grammar: Grammar, words: Vocabulary, config: Config
    ) -> None:
        self.vocabulary = words
        self.trial = config.trial
        self.prompt = Prompter(wording, words, config.trial, config.prompt, sizes)
        self.grammar = grammar
        self.cut_remark = RemarkCutter(grammar, words, config.prompt.remark_tokens)
        self.max_reply = config.reply.longest
        self.max_context = self.prompt.capacity + self.max_reply

    def shortened(self, trial: TrialConfig) -> Self:
        """The same tables and workers, for trials of no more attempts."""
        other = copy.copy(self)
        other.trial = trial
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

    @abc.abstractmethod
    def legal(self, state: Any) -> jax.Array:
        """For `Grammar.allowed`."""

    @abc.abstractmethod
    def anchor(self, state: Any) -> jax.Array:
        """uint32[2]: 64 bits of hash of the bare observation."""

    def notes(self, state: Any) -> Notes:
        return jax.tree.map(jnp.asarray, Notes())
