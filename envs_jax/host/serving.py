"""Plays games on request, in whichever thread or process it is put. Messages are plain JSON."""

import numbers
import re
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from envs_jax.entries import find
from envs_jax.host.protocol import MAX_METRICS, Observation, Reply, TextEnv


class Request(NamedTuple):
    """A request for the observation that follows all of an attempt's actions so far."""

    slot: int  # Each slot has its own instance of the environment.
    task: int
    actions: list[str]
    replies: Sequence[str] = ()  # the whole reply behind each action, if the environment sees those
    attempt: int = 1

    def failure(self, cause: str) -> str:
        """Returns a message that says that this request has failed, and gives the cause."""
        return f"Task {self.task}, after the actions {self.actions!r}:\n{cause.rstrip()}"


class Failure(NamedTuple):
    """Why a request has no observation."""

    cause: str  # a traceback, or a sentence
    # The environment raised on the latest action, so the agent has lost. Any other failure says
    # nothing about the agent.
    on_action: bool = False


def find_class(entry: str) -> type[TextEnv]:
    """Returns the `TextEnv` subclass that `entry` names as `module:name`."""
    env_class = find(entry)
    if not (isinstance(env_class, type) and issubclass(env_class, TextEnv)):
        raise ValueError(
            f"{entry} is no environment class. Make it a subclass of envs_jax.host.TextEnv."
        )
    return env_class


class _Game(NamedTuple):
    """A slot's environment, with the actions that it has played and its latest observation."""

    env: TextEnv
    task: int
    actions: list[str]
    seen: Observation


class Server:
    """Answers requests, with one instance of the environment for each slot."""

    def __init__(self, entry: str, arguments: dict[str, Any]) -> None:
        self._entry, self._arguments = entry, arguments
        self._games: dict[int, _Game] = {}

    def __call__(self, request: Request) -> Observation | Failure:
        """Plays the request's new actions, and returns the last observation or a failure.

        If the request does not continue the slot's game, that game is reset and all actions are
        played. An environment that has raised an exception is dropped.
        """
        slot, task, actions, replies, attempt = request
        game = self._games.pop(slot, None)
        on_action = False
        try:
            if game and game.task == task and game.actions == actions[: len(game.actions)]:
                env, seen = game.env, game.seen
                played = len(game.actions)
            else:
                env = game.env if game else find_class(self._entry)(**self._arguments)
                seen = checked(env.reset(task))
                played = 0
            for turn, action in enumerate(actions[played:], played):
                on_action = turn + 1 == len(actions)
                if env.sees_replies:
                    action = Reply(action, replies[turn] if replies else None, attempt)
                seen = checked(env.step(action))
                if seen.feedback and not env.gives_feedback:
                    raise ValueError(
                        "The environment returned feedback, but its class does not set "
                        "gives_feedback, so no prompt would show it. Set gives_feedback = True on "
                        "the class."
                    )
        except BaseException as error:  # Even `sys.exit` in an environment ends only its trial.
            return Failure(traceback.format_exc(), on_action and not _is_connection_error(error))
        self._games[slot] = _Game(env, task, actions, seen)
        return seen


def _is_connection_error(error: BaseException | None) -> bool:
    """Returns whether a service that the environment calls, such as a judge, is out of reach."""
    visited = set()
    while error is not None and id(error) not in visited:
        if isinstance(error, ConnectionError):
            return True
        visited.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def checked(seen: Any) -> Observation:
    """Returns an environment's observation with its values converted to plain Python types.

    Raises a `TypeError` or a `ValueError` if `seen` is not a valid `Observation`.
    """
    if not isinstance(seen, Observation):
        raise TypeError(f"reset and step must return an Observation, not a {type(seen).__name__}")
    actions = [] if isinstance(seen.actions, str) else list(seen.actions)
    texts = [seen.text, seen.summary or "", seen.echo or "", seen.feedback, *actions]
    if isinstance(seen.actions, str) or not all(isinstance(text, str) for text in texts):
        raise TypeError(
            "An Observation's texts must be strings, and its actions must be a list of strings"
        )
    if not all(abs(x) < 1e30 for x in (seen.reward, seen.score)):
        raise ValueError(
            f"The reward {seen.reward} and score {seen.score} must be finite, and below 1e30 in "
            "magnitude"
        )
    return seen._replace(
        actions=actions,
        reward=float(seen.reward),
        done=_truth("done", seen.done) | _truth("won", seen.won),
        won=_truth("won", seen.won),
        score=float(seen.score),
        metrics=_metrics(seen.metrics) if seen.metrics else None,
    )


def _metrics(given: Any) -> dict[str, float]:
    """Returns an observation's metrics as floats, after checking their names and values."""
    if len(given) > MAX_METRICS:
        raise ValueError(
            f"An Observation may have at most {MAX_METRICS} metrics, but this one has {len(given)}"
        )
    for name, value in given.items():
        if not (isinstance(name, str) and re.fullmatch(r"\w{1,40}", name, re.ASCII)):
            raise ValueError(
                f"The metric {name!r:.60} needs a name of 1 to 40 letters, digits or _"
            )
        if isinstance(value, str) or not hasattr(value, "__float__") or not abs(value) < 1e30:
            raise ValueError(f"The metric {name} must be a number below 1e30, not {value!r:.60}")
    return {name: float(value) for name, value in given.items()}


def _truth(name: str, value: Any) -> bool:
    """Returns the field `name` as a bool, or raises a `TypeError` if its value is ambiguous.

    Python would take "False", 0.3, [False] and a method that was not called for true.
    """
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, numbers.Number | np.bool_):
        is_clear = value in (0, 1)
    else:  # Accept the results of `action and ...` and of `re.match(...)`.
        is_clear = value is None or isinstance(value, re.Match) or _is_empty_text(value)
    if not is_clear:
        raise TypeError(f"An Observation's {name} must be True or False, not {value!r:.60}")
    return bool(value)


def _is_empty_text(value: Any) -> bool:
    return isinstance(value, str) and not value
