"""Tries a text environment at start-up: whether its tasks replay, and what it shows."""

import contextlib
import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

from envs_jax import Split
from envs_jax.host import Observation
from envs_jax.host.pool import NEEDS_PROCESS, Pool
from envs_jax.host.serving import Request
from lamer_jax.config import HostConfig
from lamer_jax.errors import LamerError, blamed
from lamer_jax.tasks import failures
from lamer_jax.text.host_game import HostGame

PLAYED = 12  # how many tasks get an attempt
OPENED = 64  # how many tasks' first observations are read, including those of the played tasks


class Attempt(NamedTuple):
    """The actions and observations of one attempt at a task."""

    task: int
    actions: list[str]
    seen: list[Observation]  # the opening, and one after each action


class Sample:
    """A few games of a text environment, played at random.

    A game that fails is skipped. The run counts that failure when it meets the task itself.
    """

    def __init__(self, game: HostGame, env: HostConfig, turns: int, split: Split = "train") -> None:
        self._game = game
        self._env = env
        self._turns = turns
        self._split = split
        self._failures: list[str] = []
        self.attempts: list[Attempt] = []

    @property
    def lists_no_actions(self) -> bool:
        """Whether attempts were played, and none of their first observations lists actions."""
        if not self.attempts:
            return False
        return not any(attempt.seen[0].actions for attempt in self.attempts)

    def play(self, repeats_tasks: bool) -> None:
        """Fills `attempts` by random play, and checks that each attempt can be replayed.

        A task may open differently each time, unless the schedule `repeats_tasks`.
        """
        with contextlib.closing(self._pool()) as pool:
            for number in self._until_too_many_fail(range(PLAYED)):
                with contextlib.suppress(_Failed):
                    attempt = self._attempt(pool, number, self._turns)
                    other = self.attempts[-1] if self.attempts else attempt
                    self.attempts.append(attempt)
                    if self._opens_alike(pool, attempt, repeats_tasks) and self._game.env.replays:
                        self._replay(pool, attempt, other)

    def openings(self) -> list[Attempt]:
        """Returns attempts without actions, for further tasks and for the longest ones.

        Raises an error if every game so far has failed.
        """
        openings = []
        with contextlib.closing(self._pool()) as pool:
            for number in self._until_too_many_fail(range(PLAYED, OPENED)):
                with contextlib.suppress(_Failed):
                    openings.append(self._attempt(pool, number, 0))
            longest_tasks = self._game.env.longest_tasks() if openings else ()
            for task in longest_tasks:
                with contextlib.suppress(_Failed):
                    openings.append(Attempt(task, [], [self._ask(pool, Request(0, task, []))]))
        if not (self.attempts or openings):
            raise LamerError(
                f"{self._game.entry} failed in each of its first {len(self._failures)} games. The "
                f"last error was: {failures.gist(self._failures[-1])} Fix the environment, or "
                "raise env.timeout."
            )
        return openings

    def _until_too_many_fail(self, numbers: range) -> Iterator[int]:
        return itertools.takewhile(lambda _: len(self._failures) < self._env.max_failures, numbers)

    def _pool(self) -> Pool:
        return Pool(
            self._game.entry, self._game.arguments, min(self._env.workers, 1), self._env.timeout
        )

    def _attempt(self, pool: Pool, number: int, turns: int) -> Attempt:
        """Draws the task at `number`, and plays up to `turns` random actions."""
        task = self._game.draw(self._split, 0, number)
        rng = random.Random(number)
        actions: list[str] = []
        seen = [self._ask(pool, Request(0, task, []))]
        while len(actions) < turns and not seen[-1].done:
            with blamed(self._game.entry):
                actions = [*actions, self._game.env.random_action(seen[-1], rng)]
            seen.append(self._ask(pool, Request(0, task, actions)))
        return Attempt(task, actions, seen)

    def _opens_alike(self, pool: Pool, attempt: Attempt, required: bool) -> bool:
        """Returns whether a task opens as it did in `attempt`, or raises an error if it has to."""
        first = attempt.seen[0].text
        second = self._ask(pool, Request(0, attempt.task, [])).text
        if first != second and required:
            raise LamerError(
                f"{self._game.entry} does not replay task {attempt.task}: it opened with "
                f"{first!r:.80} and then with {second!r:.80}. With this trial.schedule, a task "
                "must begin the same way in every attempt. Make reset clear all state, and take "
                "all randomness from a random.Random(task) that reset creates. If every reset is "
                "meant to be new, set trial.schedule to new_tasks, or trial.attempts to 1."
            )
        return first == second

    def _replay(self, pool: Pool, attempt: Attempt, other: Attempt) -> None:
        """Plays `attempt` again, and raises an error if an observation differs.

        The `other` attempt is played beside it, as it would be in a rollout.
        """
        for count, before in enumerate(attempt.seen):
            request = Request(0, attempt.task, attempt.actions[:count])
            now = self._ask(pool, request)
            self._ask(pool, Request(1, other.task, other.actions[:count]))
            for name in now._fields:
                first, second = getattr(before, name), getattr(now, name)
                if first != second and not (name == "actions" and set(first) == set(second)):
                    raise LamerError(
                        f"{self._game.entry} does not replay task {request.task}: after the "
                        f"actions {request.actions}, its {name} was {first!r:.80} and then "
                        f"{second!r:.80}. Make reset clear all state, and take all randomness from "
                        "a random.Random(task) that reset creates. If random events after the "
                        "first observation are meant to differ between attempts, set replays = "
                        "False on the class."
                    )

    def _ask(self, pool: Pool, request: Request) -> Observation:
        """Returns the observation for a request, or records the failure and raises `_Failed`."""
        (seen,) = pool.play([request])
        if seen is NEEDS_PROCESS:
            raise LamerError(seen.cause)
        if not isinstance(seen, Observation):
            self._failures.append(request.failure(seen.cause))
            raise _Failed
        return seen


class _Failed(Exception):
    """The environment has raised, hung or died."""
