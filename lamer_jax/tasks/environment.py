"""The interface between a run and its game, whether that runs on the device or on the host."""

import abc
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from envs_jax import Split
from envs_jax.players import Player
from lamer_jax.config import EnvConfig, PromptConfig, ReplyConfig, TrialConfig
from lamer_jax.config.games import GAMES
from lamer_jax.errors import LamerError
from lamer_jax.rollout.trials import Trials
from lamer_jax.tasks import plugins, trial_rules
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.rules import TrialRules
from lamer_jax.text.vocabulary import Vocabulary
from lamer_jax.text.wording import Phrasing


class Style(NamedTuple):
    """How a game is to be played and worded."""

    trial: TrialConfig
    split: Split  # the split to evaluate on
    phrasing: Phrasing


class CannotPlay(LamerError):
    """The game is too large for the player, or gives it nothing to choose from."""


class Environment(abc.ABC):
    """A game with its settings and wording, as the rest of a run uses it.

    `JaxEnvironment` implements it for games in JAX, and `HostEnvironment` for text environments.
    """

    text: Any  # a `TextGame` or a `HostGame`, each with a `wording`
    moves_per_turn = 1
    splits_are_apart = True  # If not, only a sample has shown that they share no task.
    scored = False  # whether `Trials.score` means anything
    has_splits = True  # A game with few tasks may say that it has none.
    has_wins = True  # If not, an attempt only earns rewards.
    has_states = True  # whether a schedule can read the game's state

    def __init__(self, config: EnvConfig, style: Style) -> None:
        self.config = config
        self.style = style
        self.row = GAMES[config.name]
        self.entry = self.row.rules or str(config.get("entry"))

    @property
    def holds_out(self) -> bool:
        """Whether evaluations are meant to use tasks that training never meets."""
        return self.has_splits and self.style.split != "all"

    def arguments(self) -> dict[str, Any]:
        """Returns the keyword arguments for the class of the game's rules."""
        return self.row.arguments_from(self.config)

    def identity(self) -> Hashable:
        """Returns a value that is equal for games which compile to the same programs."""
        digests = tuple(sorted(self.digests().items()))
        return self.config, self.style, self.text.wording, digests, self.trial_rules.identity

    @functools.cached_property
    def trial_rules(self) -> TrialRules:
        """The schedule and the memory rule of the game's trials."""
        return trial_rules.find_rules(
            self.style.trial, self.draw, self.has_states, self.text.wording
        )

    @abc.abstractmethod
    def draw(self, key: jax.Array, split: Split) -> Any:
        """Returns a random start of a split, as a schedule sees it. It works under `jit`."""

    @abc.abstractmethod
    def symbols(self) -> Sequence[str]:
        """Returns texts that spell all that the game can show, and each whole action."""

    @abc.abstractmethod
    def dialogue(
        self, words: Vocabulary, prompt: PromptConfig, reply: ReplyConfig, eval_tasks: int
    ) -> Dialogue:
        """Returns the dialogue that joins the game to the vocabulary `words`."""

    def check_data(self, prompt: PromptConfig) -> None:
        """Reads the data that only playing needs, and raises an error if it cannot be used."""
        return

    @staticmethod
    def check_backends() -> None:
        """Raises an error if JAX lacks a backend that the game's rollouts need."""
        return

    def check_trainable(self) -> None:
        """Raises an error if the environment has only held-out tasks."""
        return

    def count_tasks(self, split: Split) -> int | None:
        """Returns how many tasks a split has, if they are a list and not generated."""
        return None

    def eval_numbers(self, key: jax.Array, tasks: int) -> np.ndarray | None:
        """Returns an evaluation's numbers for `task_keys`, int[tasks], or None to count from 0."""
        return None

    def largest_win(self) -> float | None:
        """Returns the most that a won attempt has earned in random play at start-up."""
        return None

    def digests(self) -> dict[str, str]:
        """Returns digests of the game's data and of a user's code. See `storage/digests.py`."""
        return {} if self.row.rules else plugins.environment_digests(self.entry)

    def notes(self) -> list[str]:
        """Returns what a reader of the run's figures has to know about its tasks."""
        return []

    def totals(self, trials: Trials, attempts: int) -> dict[str, float]:
        """Returns the game's own sums over `trials`, which add to those of `metrics.totals`."""
        return {}

    @abc.abstractmethod
    def task_keys(self, key: jax.Array, numbers: np.ndarray) -> jax.Array:
        """Returns a key for each of `numbers`, int[tasks], as `Dialogue.task_keys` does."""

    @abc.abstractmethod
    def task_ids(self, keys: jax.Array, split: Split) -> np.ndarray:
        """Returns an id for each task key, as uint64[tasks].

        Tasks that a split would keep together have the same id.
        """

    def own_ids(self, keys: jax.Array, split: Split) -> list[str] | None:
        """Returns the game's own name for each task key, or None if its tasks have no names."""
        return None

    @property
    def kinds(self) -> Sequence[str]:
        """The names of the kinds of task, which `Trials.kind` indexes."""
        return ()

    @abc.abstractmethod
    def written(self, start: Any) -> Any:
        """Returns a task that a user has written, in the form for `Dialogue.given_starts`."""

    def training_split(self) -> np.ndarray | None:
        """Returns the ids of all training tasks, as uint64[tasks], if they are listed."""
        return None

    def shares_ids(self, other: "Environment") -> bool:
        """Returns whether an id means the same task in another environment of the same rules."""
        return True

    @abc.abstractmethod
    def player(self, name: str) -> Player:
        """Returns a scripted player of a game in JAX."""


def check_player(game: str, name: str) -> None:
    """Raises an error unless the game of that `env.name` has such a scripted player."""
    players = GAMES[game].players
    if name not in players:
        raise LamerError(f"{game} has no player {name!r}. Choose from {', '.join(players)}.")
