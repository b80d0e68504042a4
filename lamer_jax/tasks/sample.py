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
from lamer_jax.config import EnvConfig
from lamer_jax.errors import LamerError, blamed
from lamer_jax.tasks import failures
from lamer_jax.text.host_game import HostGame

PLAYED, OPENED = 12, 64  # how many training tasks get an attempt, and how many are only looked at


class Attempt(NamedTuple):
    task: int
    actions: list[str]
    seen: list[Observation]  # the opening, and one after each action


class Sample:
    """It passes over a failed game, which is for the run to count when it meets that."""

    def __init__(self, game: HostGame, env: EnvConfig, turns: int, split: Split = "train") -> None:
        self._game, self._env, self._turns, self._split = game, env, turns, split
        self._failures: list[str] = []
        self.attempts: list[Attempt] = []

    @property
    def lists_no_actions(self) -> bool:
        return bool(self.attempts) and not any(each.seen[0].actions for each in self.attempts)

    def play(self) -> None:
        """Plays at random, and again while another game goes on beside it, as in a rollout."""
        with contextlib.closing(self._pool()) as pool:
            for number in self._until_too_many_fail(range(PLAYED)):
                with contextlib.suppress(_Failed):
                    self.attempts.append(self._attempt(pool, number, self._turns))
                    if self._game.env.replays:
                        self._replay(pool, self.attempts[-1], self.attempts[-2:][0])

    def openings(self) -> list[Attempt]:
        found = []
        with contextlib.closing(self._pool()) as pool:
            for number in self._until_too_many_fail(range(PLAYED, OPENED)):
                with contextlib.suppress(_Failed):
                    found.append(self._attempt(pool, number, 0))
            for task in self._game.env.longest_tasks() if found else ():
                with contextlib.suppress(_Failed):
                    found.append(Attempt(task, [], [self._ask(pool, Request(0, task, []))]))
        if not (self.attempts or found):
            raise LamerError(
                f"{self._game.entry} failed in each of its first {len(self._failures)} games, last "
                f"with: {failures.gist(self._failures[-1])} Mend it, or raise env.timeout."
            )
        return found

    def _until_too_many_fail(self, numbers: range) -> Iterator[int]:
        return itertools.takewhile(lambda _: len(self._failures) < self._env.max_failures, numbers)

    def _pool(self) -> Pool:
        return Pool(
            self._game.entry, self._game.arguments, min(self._env.workers, 1), self._env.timeout
        )

    def _attempt(self, pool: Pool, number: int, turns: int) -> Attempt:
        task, rng = self._game.draw(self._split, 0, number), random.Random(number)
        actions, seen = list[str](), [self._ask(pool, Request(0, task, []))]
        while len(actions) < turns and not seen[-1].done:
            with blamed(self._game.entry):
                actions = [*actions, self._game.env.random_action(seen[-1], rng)]
            seen.append(self._ask(pool, Request(0, task, actions)))
        return Attempt(task, actions, seen)

    def _replay(self, pool: Pool, attempt: Attempt, other: Attempt) -> None:
        for count, before in enumerate(attempt.seen):
            now = self._ask(pool, request := Request(0, attempt.task, attempt.actions[:count]))
            self._ask(pool, Request(1, other.task, other.actions[:count]))
            for name in now._fields:
                first, second = getattr(before, name), getattr(now, name)
                if first != second and not (name == "actions" and {*first} == {*second}):
                    raise LamerError(
                        f"{self._game.entry} does not replay task {request.task}: after the "
                        f"actions {request.actions}, its {name} was {first!r:.80} and then "
                        f"{second!r:.80}. Every attempt must meet the same task. Keep nothing "
                        "across a reset, and draw only from a random.Random(task) that reset "
                        "makes. If chance is meant to differ between attempts, give the class "
                        "replays = False."
                    )

    def _ask(self, pool: Pool, request: Request) -> Observation:
        (seen,) = pool.play([request])
        if seen is NEEDS_PROCESS:
            raise LamerError(seen.cause)
        if not isinstance(seen, Observation):
            self._failures.append(request.failure(seen.cause))
            raise _Failed
        return seen


class _Failed(Exception):
    """The environment has raised, hung or died."""
