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
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG, Grammar
from lamer_jax.text.ids import Ids
from lamer_jax.text.prompt import Page, Prompter, Sizes
from lamer_jax.text.remark import RemarkCutter
from lamer_jax.text.rules import TrialRules
from lamer_jax.text.vocabulary import Vocabulary
from lamer_jax.text.wording import Wording


class Turn(NamedTuple):
    """The result of playing one action."""

    state: Any  # a pytree with `done` and `won`
    reward: jax.Array
    action: Ids  # as later prompts show it
    mistake: jax.Array  # see `Trials`
    choice: jax.Array  # see `Trials`


class Info(NamedTuple):
    """The values that a step records beside its reward. `Trials` describes each field."""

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

    can_fail = False  # whether a trial can fail
    page_words = 0  # the 32-bit words that pages and their legal actions add to a step's record
    host: Any = None  # int32[]: which of this process's bridges answers, if one has to
    quorum = 1  # `serve` is fastest with this many replies at a time

    def __init__(
        self,
        wording: Wording,
        sizes: Sizes,
        grammar: Grammar,
        words: Vocabulary,
        rules: TrialRules,
        prompt: PromptConfig,
        split: Split,
    ) -> None:
        """`split` is that of evaluations, from which a schedule draws its tasks."""
        self.vocabulary = words
        self.rules = rules
        self.trial = trial = rules.config
        self.split = split
        self.grammar = grammar
        tags = grammar.forced(ACTION_TAG), grammar.forced(REMARK_TAG)
        self.prompt = Prompter(wording, words, rules, prompt, sizes, tags)
        self.cut_remark = RemarkCutter(grammar, words, prompt.remark_tokens)
        self.max_reply = grammar.longest
        self.max_context = self.prompt.capacity + self.max_reply
        # The arrays have room for a reflection even in a trial that writes none.
        longest_reply = self.max_reply if trial.reflects else grammar.turn_limit
        self.longest_context = self.prompt.capacity + longest_reply

    def for_training(self, trial: TrialConfig) -> Self:
        """Returns a copy that plays `trial` on training tasks, with the same tables and workers.

        `trial` must have no more attempts than the dialogue was built for.
        """
        other = copy.copy(self)
        other.trial, other.split = trial, "train"
        return other

    def given_starts(self) -> Self:
        """Returns a copy that takes tasks already prepared, as `Environment.written` gives them."""
        other = copy.copy(self)
        other.prepare = lambda task_keys, split: task_keys  # type: ignore[method-assign]
        return other

    @abc.abstractmethod
    def task_keys(self, key: jax.Array, numbers: np.ndarray | jax.Array) -> jax.Array:
        """Returns the keys of the tasks at `numbers`, int[tasks], in the sequence `key` draws."""

    @abc.abstractmethod
    def prepare(self, task_keys: jax.Array, split: Split) -> Any:
        """Returns what `open` needs for each task, with the leading axis [tasks]."""

    def open(self, prepared: Any, wanted: jax.Array, split: Split) -> Any:
        """Returns the first state of a new trial for each lane that is `wanted`, bool[lanes]."""
        return prepared

    def reopen(self, starts: Any, chosen: Any, wanted: jax.Array) -> Any:
        """Returns the first state of the start that a schedule has `chosen`, in each `wanted` lane.

        `starts` are the first states of the lanes' last attempts.
        """
        return chosen

    def serve(self, replies: Ids, first: jax.Array, attempt: jax.Array, wanted: jax.Array) -> Any:
        """Returns what `act` needs for each lane that is `wanted`.

        All arguments have the leading axis [lanes]. `first` marks the replies that begin an
        attempt, and `attempt` counts from 0.
        """
        return None

    def for_schedule(self, start: Any, state: Any) -> tuple[Any, Any]:
        """Returns an attempt's first and last state as a schedule sees them. See `Ending`."""
        return start, state

    @abc.abstractmethod
    def act(self, state: Any, outcome: jax.Array, served: Any) -> Turn:
        """Plays one turn, given the reply's `Grammar.outcome` and the lane's result of `serve`."""

    @abc.abstractmethod
    def observation(self, state: Any) -> Ids:
        """Returns the observation as a prompt's history shows it."""

    @abc.abstractmethod
    def board(self, state: Any) -> jax.Array:
        """Returns the observation as `Trials.before` records it."""

    @abc.abstractmethod
    def spell_board(self, board: np.ndarray) -> str:
        """Returns a result of `board` as text. Runs on the host."""

    def page(self, state: Any) -> Page | None:
        """Returns the full page that prompts show while this observation is the newest, if any."""
        return None

    def feedback(self, state: Any) -> Ids | None:
        """Returns what later attempts are told about this one, or None if the game gives none."""
        return None

    @abc.abstractmethod
    def legal(self, state: Any) -> jax.Array:
        """Returns the legal actions for `Grammar.allowed`: bool[actions], or a trie's edges."""

    @abc.abstractmethod
    def anchor(self, state: Any) -> jax.Array:
        """Returns uint32[2]: a 64-bit hash of the observation alone."""

    def info(self, state: Any) -> Info:
        """Returns the values to record for the step that led to `state`."""
        return jax.tree.map(jnp.asarray, Info())

    def take_failures(self) -> list[str]:
        """Returns the reasons why trials have failed since the last call."""
        return []

    def let_grow(self, limits: Sequence[str]) -> None:
        """Sets the limits that must not cut a text. A trial whose text exceeds one fails."""
        return

    def take_needs(self) -> list[tuple[str, int]]:
        """Returns the limits of `let_grow` that texts have exceeded since the last call.

        An item is the limit's config key and the number of tokens that it must be raised to.
        """
        return []

    def metric_names(self) -> list[str]:
        """Returns the names of the environment's metrics that this process has seen."""
        return []

    def twin(self, game: Any) -> Self:
        """Returns a dialogue for an equal game, whose trials this one's programs can play.

        `game` is a `TextGame` or a `HostGame`. The twin has its own workers, if it needs any.
        """
        return self

    def served_by(self, host: Any) -> Self:
        """Returns a copy whose callbacks go to a twin's `host`, which may be traced or None."""
        other = copy.copy(self)
        if host is not None:
            other.host = host
        return other

    def close(self) -> None:
        """Ends any workers."""
        return

    def without_host(self) -> None:
        """Lets the dialogue's programs compile for an absent GPU. They must then not be run."""
        return

    # The methods below play one trial outside the compiled loop. Trials that are played side by
    # side each have their own `slot`.

    def open_one(self, task_key: jax.Array, split: Split, slot: int = 0) -> Any:
        """Returns the first state of one trial."""
        keys = jax.tree.map(lambda x: x[None], task_key)
        return jax.tree.map(lambda x: x[0], self.prepare(keys, split))

    def reopen_one(self, start: Any, chosen: Any, slot: int = 0) -> Any:
        """Returns the first state of the start that a schedule has `chosen` for one trial."""
        return chosen

    def serve_one(self, reply: Ids, first: jax.Array, attempt: jax.Array, slot: int = 0) -> Any:
        """Returns what `act` needs for one turn's reply. The arguments are as for `serve`."""
        return None

    def unserved(self, state: Any) -> Any:
        """Returns what stands in for the result of `serve_one` when the reply is a reflection."""
        return None

    @abc.abstractmethod
    def told(self, observation: Any, action: str | None) -> Any:
        """Converts an observation from a game that the user runs, and returns it as a state.

        The result replaces that of `open_one` if `action` is None, and otherwise that of
        `serve_one`.
        """

    @abc.abstractmethod
    def action_text(self, reply: Sequence[int], outcome: int) -> str:
        """Returns the action that a turn's reply chose, or an empty string if it is invalid."""

    @abc.abstractmethod
    def legal_texts(self, state: Any, first: bool) -> list[str]:
        """Returns the legal actions as text. `first` is whether `state` begins an attempt."""

    def whole_actions(self, observation: Any) -> list[str]:
        """Returns the legal actions without `ANY_TEXT`, for an observation as `told` takes it."""
        return self.legal_texts(observation, True)

    @abc.abstractmethod
    def canonical(self, typed: str) -> str | None:
        """Returns a typed action as a model would write it, or None if it is not an action."""
