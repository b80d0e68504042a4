"""What every text environment offers."""

import abc
import random
import string
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from envs_jax.splits import Split

ANY_TEXT = "\uffff"  # In a legal action it stands for words of the agent's own.
MAX_METRICS = 16  # in one observation


class Reply(str):
    """An action, with the `whole` reply that it stood in and the `attempt`'s number, from 1."""

    whole: str
    attempt: int

    def __new__(cls, action: str, whole: str | None = None, attempt: int = 1) -> Self:
        reply = super().__new__(cls, action)
        reply.whole = f"<action>{action}</action>" if whole is None else whole
        reply.attempt = attempt
        return reply


class Observation(NamedTuple):
    """What `reset` and `step` return."""

    text: str
    actions: Sequence[str] = ()  # the legal ones, for the prompt and for the mask
    reward: float = 0.0
    done: bool = False  # the attempt is over
    won: bool = False  # and so is the trial
    score: float = 0.0  # a side value, which is reported and not trained on
    summary: str | None = None  # replaces `text` in prompts once there is a newer observation
    echo: str | None = None  # replaces, in prompts, the action that led here
    feedback: str = ""  # on this attempt, for the later ones; it needs `gives_feedback`
    metrics: Mapping[str, float] | None = None  # of this turn, which are logged by name


class TextEnv(abc.ABC):
    """One instance plays one game at a time.

    The task and the actions must decide all that happens: attempts repeat a task, and a game whose
    process is lost is replayed in another.
    """

    rules: str = ""  # opens every prompt
    action_format: str = "your action"  # what the prompt shows between the tags
    kinds: Sequence[str] = ()  # of tasks; each gets metrics of its own
    scored: bool = False  # whether observations have a `score`
    has_splits: bool = True  # If not, any task may be in any split, and no score is held out.
    replays: bool = True  # If not, chance differs between attempts, and is not refused at start-up.
    gives_feedback: bool = False  # If so, prompts have room for each attempt's latest `feedback`.
    sees_replies: bool = False  # If so, the action that `step` gets is a `Reply`.

    @abc.abstractmethod
    def tasks(self, split: Split) -> Sequence[int]:
        """The tasks of `train`, `validation`, `test` or `all`. A `range` will do."""

    @abc.abstractmethod
    def reset(self, task: int) -> Observation:
        """Begins an attempt."""

    @abc.abstractmethod
    def step(self, action: str) -> Observation:
        """`action` is what stood between the tags, stripped; empty if the reply had none."""

    def kind(self, task: int) -> str:
        """One of `kinds`, if there are any."""
        raise NotImplementedError(f"{type(self).__name__} has kinds, so it needs kind(task)")

    def task_id(self, task: int) -> str:
        """Its own name, for tables and logged trials."""
        return str(task)

    def longest_tasks(self) -> Sequence[int]:
        """Some whose openings the measured token limits must have room for."""
        return ()

    def random_action(self, seen: Observation, rng: random.Random) -> str:
        """For the sample that is played at start-up. It is asked of an instance that is idle."""
        word = rng.choice([*seen.text.split()[:99], *string.digits])
        return rng.choice(seen.actions or [ANY_TEXT]).replace(ANY_TEXT, word).strip()

    def symbols(self) -> Sequence[str]:
        """The tokens of a model from scratch. They must spell all texts, and actions with tags."""
        return list(string.printable)

    def digest(self) -> str:
        """Changes with the data, so that a run is not resumed on other tasks."""
        return ""
