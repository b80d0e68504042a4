"""All that a run asks about its game, whether that runs on the device or on the host."""

import abc
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from envs_jax import Split
from envs_jax.players import Player
from lamer_jax.config import EnvConfig, PromptConfig, ReplyConfig, TrialConfig
from lamer_jax.config.games import GAMES
from lamer_jax.errors import LamerError
from lamer_jax.rollout.attempts import Attempts
from lamer_jax.rollout.trials import Trials
from lamer_jax.tasks import plugins
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.vocabulary import Vocabulary


class Style(NamedTuple):
    """How a game is to be played and worded."""

    trial: TrialConfig
    split: Split  # the held-out one
    reasoning: bool
    symbolic: bool  # for a model from scratch


class CannotPlay(LamerError):
    """The game is too large for the player, or gives it nothing to choose from."""


class Environment(abc.ABC):
    text: Any  # a `TextGame` or a `HostGame`, each with a `wording`
    moves_per_turn = 1
    splits_are_apart = True  # If not, only a sample has shown that they share no task.
    scored = False  # whether `Trials.score` means anything
    raised_on_player = 0  # in how many trials of the latest `play` it has raised on an action
    has_splits = True  # A game with few tasks may say that it has none.

    def __init__(self, config: EnvConfig, style: Style) -> None:
        self.config, self.style, self.row = config, style, GAMES[config.name]
        self.entry = self.row.rules or str(config.entry)

    @property
    def holds_out(self) -> bool:
        """Whether its evaluations are meant to be on tasks that training never meets."""
        return self.has_splits and self.style.split != "all"

    def arguments(self) -> dict[str, Any]:
        """For the class of its rules."""
        config = self.config
        return json.loads(config.args) | config.model_dump(include=set(self.row.arguments))

    @abc.abstractmethod
    def symbols(self) -> Sequence[str]:
        """Texts that spell all that it can show, and each whole action."""

    @abc.abstractmethod
    def dialogue(
        self, words: Vocabulary, prompt: PromptConfig, reply: ReplyConfig, eval_tasks: int
    ) -> Dialogue: ...

    def check_data(self, prompt: PromptConfig) -> None:
        """Reads what only playing needs."""
        return

    @staticmethod
    def check_backends() -> None:
        """Refuses a JAX that could not run its rollouts."""
        return

    def check_trainable(self) -> None:
        """Refuses an environment that has only held-out tasks."""
        return

    def count_tasks(self, split: Split) -> int | None:
        """Returns how many tasks a split has, if they are a list and not generated."""
        return None

    def eval_numbers(self, key: jax.Array, tasks: int) -> np.ndarray | None:
        """Returns an evaluation's numbers for `task_keys`, unless those count from 0."""
        return None

    def largest_win(self) -> float | None:
        """Returns the most that a won attempt has earned in random play at start-up."""
        return None

    def digests(self) -> dict[str, str]:
        """Of its data and of a user's code. See `storage/digests.py`."""
        return {} if self.row.rules else plugins.environment_digests(self.entry)

    def notes(self) -> list[str]:
        """What a reader of the run's figures has to know about its tasks."""
        return []

    def totals(self, trials: Trials, attempts: int) -> dict[str, float]:
        """Sums of its own, beside `metrics.totals`."""
        return {}

    @abc.abstractmethod
    def task_keys(self, key: jax.Array, numbers: np.ndarray) -> jax.Array:
        """As `Dialogue.task_keys`."""

    @abc.abstractmethod
    def task_ids(self, keys: jax.Array, split: Split) -> np.ndarray:
        """uint64[tasks], equal for tasks that a split would keep together."""

    def own_ids(self, keys: jax.Array, split: Split) -> list[str] | None:
        """What the game itself calls them, if it has names for its tasks."""
        return None

    @property
    def kinds(self) -> Sequence[str]:
        """What `Trials.kind` counts through."""
        return ()

    @abc.abstractmethod
    def written(self, start: Any) -> Any:
        """A task that a user has written, as `Dialogue.given_starts` takes it."""

    def training_split(self) -> np.ndarray | None:
        """The ids of its tasks, if they are listed."""
        return None

    def shares_ids(self, other: "Environment") -> bool:
        """Whether an id means the same task in another environment of the same rules."""
        return True

    def check_player(self, name: str) -> None:
        if name not in self.row.players:
            raise LamerError(
                f"{self.config.name} has no player {name!r}. "
                f"Choose from {', '.join(self.row.players)}."
            )

    @abc.abstractmethod
    def player(self, name: str) -> Player:
        """One whose play a warm start can imitate."""

    @abc.abstractmethod
    def play(self, name: str, keys: jax.Array, seed: int, batch: int) -> Attempts:
        """Has a scripted player play a trial on each held-out task of `keys`.

        `env.max_failures` counts within each `batch` trials.
        """
