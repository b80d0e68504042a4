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
    """An action as a string that also carries the reply that it came from.

    `whole` is the agent's whole reply, and `attempt` is the number of the attempt, from 1.
    """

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
    won: bool = False  # the task is solved, which ends the attempt
    score: float = 0.0  # a side value, which is reported and not trained on
    summary: str | None = None  # replaces `text` in prompts once there is a newer observation
    echo: str | None = None  # replaces, in prompts, the action that led here
    feedback: str = ""  # on this attempt, for the later ones; it needs `gives_feedback`
    metrics: Mapping[str, float] | None = None  # of this turn, which are logged by name


class TextEnv(abc.ABC):
    """The base class of environments that show text and take text as actions.

    One instance plays one game at a time. The task and the actions must decide all that happens,
    because attempts repeat a task, and a game whose process is lost is replayed in another.
    """

    rules: str = ""  # opens every prompt
    action_format: str = "your action"  # what the prompt says that an action looks like
    kinds: Sequence[str] = ()  # of tasks; each gets metrics of its own
    scored: bool = False  # whether observations have a `score`
    has_splits: bool = True  # If not, any task may be in any split, and no score is held out.
    has_wins: bool = True  # If not, attempts only earn rewards, which prompts then show.
    replays: bool = True  # If not, chance after the opening differs between attempts.
    gives_feedback: bool = False  # If so, prompts have room for each attempt's latest `feedback`.
    sees_replies: bool = False  # If so, the action that `step` gets is a `Reply`.

    @abc.abstractmethod
    def tasks(self, split: Split) -> Sequence[int]:
        """Returns the tasks of `train`, `validation`, `test` or `all`. A `range` will do."""

    @abc.abstractmethod
    def reset(self, task: int) -> Observation:
        """Begins an attempt at `task`, and returns its first observation."""

    @abc.abstractmethod
    def step(self, action: str) -> Observation:
        """Plays an action, and returns the next observation.

        `action` is the stripped text between the action tags. It is empty if the reply had none.
        """

    def kind(self, task: int) -> str:
        """Returns which of `kinds` the task has. Only an environment with kinds needs this."""
        raise NotImplementedError(
            f"{type(self).__name__} sets `kinds`, so it must also define the method kind(task)"
        )

    def task_id(self, task: int) -> str:
        """Returns the name of the task in tables and logged trials."""
        return str(task)

    def longest_tasks(self) -> Sequence[int]:
        """Returns tasks whose first observations the measured token limits must have room for."""
        return ()

    def random_action(self, seen: Observation, rng: random.Random) -> str:
        """Returns a random action in response to `seen`, for the sample played at start-up.

        This method is called on an idle instance, and not on the one that plays the game.
        """
        word = rng.choice([*seen.text.split()[:99], *string.digits])
        template = rng.choice(seen.actions or [ANY_TEXT])
        return template.replace(ANY_TEXT, word).strip()

    def symbols(self) -> Sequence[str]:
        """Returns the tokens of a model that is trained from scratch.

        They must be able to spell every text, and every action with its tags.
        """
        return list(string.printable)

    def digest(self) -> str:
        """Returns a string that changes with the data, so that no run resumes on other tasks."""
        return ""
