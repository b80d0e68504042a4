"""The interface of a text environment, and the values that it takes and returns."""

import abc
import random
import string
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from envs_jax.splits import Split

ANY_TEXT = "\uffff"  # In a legal action, this stands for any text that the agent chooses.
MAX_METRICS = 16  # in one observation


class Reply(str):
    """An action, as a `str` that also carries the whole reply that the action came from.

    `whole` is the agent's whole reply, and `attempt` is the attempt's number, counted from 1.
    """

    whole: str
    attempt: int

    def __new__(cls, action: str, whole: str | None = None, attempt: int = 1) -> Self:
        reply = super().__new__(cls, action)
        reply.whole = f"<action>{action}</action>" if whole is None else whole
        reply.attempt = attempt
        return reply


class Observation(NamedTuple):
    """What a text environment returns from `reset` and `step`.

    Attributes:
        text: The text that the agent sees.
        actions: The legal actions, for the prompt and for the reply mask.
        reward: The reward for the action that led here.
        done: Whether the attempt is over.
        won: Whether the task is solved, which also ends the attempt.
        score: A further value that is reported, but not trained on.
        summary: Replaces `text` in prompts once there is a newer observation.
        echo: Replaces, in prompts, the action that led here.
        feedback: A text about this attempt for later attempts. It needs `gives_feedback`.
        metrics: Numbers about this turn to log, by name.
    """

    text: str
    actions: Sequence[str] = ()
    reward: float = 0.0
    done: bool = False
    won: bool = False
    score: float = 0.0
    summary: str | None = None
    echo: str | None = None
    feedback: str = ""
    metrics: Mapping[str, float] | None = None


class TextEnv(abc.ABC):
    """The base class of environments that show text and take text as actions.

    A subclass must define `tasks`, `reset` and `step`. One instance plays one game at a time. The
    task and the actions must determine everything that happens. This is because attempts repeat a
    task, and because a game whose worker process dies is replayed in another process.

    Attributes:
        rules: The text that opens every prompt.
        action_format: How the prompt describes the form of an action.
        kinds: The kinds of task. Each kind gets its own metrics.
        scored: Whether observations have a `score`.
        has_splits: If false, the splits may overlap, and no score counts as held out.
        has_wins: If false, attempts only earn rewards, which the prompts then show.
        replays: If false, random events after the first observation differ between attempts.
        gives_feedback: If true, prompts have room for each attempt's latest `feedback`.
        sees_replies: If true, `step` receives each action as a `Reply`.
    """

    rules: str = ""
    action_format: str = "your action"
    kinds: Sequence[str] = ()
    scored: bool = False
    has_splits: bool = True
    has_wins: bool = True
    replays: bool = True
    gives_feedback: bool = False
    sees_replies: bool = False

    @abc.abstractmethod
    def tasks(self, split: Split) -> Sequence[int]:
        """Returns the task numbers of a split, as a sequence such as a `range`.

        `split` is "train", "validation", "test" or "all".
        """

    @abc.abstractmethod
    def reset(self, task: int) -> Observation:
        """Begins an attempt at `task`, and returns its first observation."""

    @abc.abstractmethod
    def step(self, action: str) -> Observation:
        """Plays an action, and returns the next observation.

        `action` is the stripped text between the action tags. It is empty if the reply had none.
        """

    def kind(self, task: int) -> str:
        """Returns the task's kind, one of `kinds`. Define this method only if you set `kinds`."""
        raise NotImplementedError(
            f"{type(self).__name__} sets `kinds`, so it must also define the method kind(task)"
        )

    def task_id(self, task: int) -> str:
        """Returns the name of the task in tables and logged trials."""
        return str(task)

    def longest_tasks(self) -> Sequence[int]:
        """Returns the tasks with the longest first observations.

        The token limits that are measured at start-up leave room for these tasks.
        """
        return ()

    def random_action(self, seen: Observation, rng: random.Random) -> str:
        """Returns a random action in response to the observation `seen`.

        A run plays some random games at start-up to measure its token limits. It calls this method
        on an idle instance, and not on the instance that plays the game.
        """
        word = rng.choice([*seen.text.split()[:99], *string.digits])
        template = rng.choice(seen.actions or [ANY_TEXT])
        return template.replace(ANY_TEXT, word).strip()

    def symbols(self) -> Sequence[str]:
        """Returns the vocabulary for a model that is trained from scratch.

        The symbols must be able to spell every text, and every action with its tags.
        """
        return list(string.printable)

    def digest(self) -> str:
        """Returns a string that changes whenever the environment's data changes.

        A run refuses to resume if the string has changed.
        """
        return ""
