"""Plays a text environment at random, through the workers and by the rules that a model has."""

import contextlib
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envs_jax.host import ANY_TEXT, Observation
from envs_jax.host.pool import Pool
from envs_jax.host.serving import Failure, Request
from lamer_jax.config import EnvConfig, TrialConfig
from lamer_jax.rollout.attempts import Attempts
from lamer_jax.rollout.progress import endings
from lamer_jax.tasks import failures
from lamer_jax.tasks.environment import CannotPlay
from lamer_jax.text.bridge import check_opening
from lamer_jax.text.host_game import HostGame
from lamer_jax.text.ids import fingerprint

Query = Callable[[str, random.Random], str]  # from the opening to an action's free text


def any_word(opening: str, rng: random.Random) -> str:
    return rng.choice(opening.split() or [""])


class RandomTextPlayer:
    """Takes each legal action with the same chance."""

    def __init__(
        self, game: HostGame, env: EnvConfig, trial: TrialConfig, seed: int, query: Query
    ) -> None:
        self._entry, self._env, self._trial, self._query = game.entry, env, trial, query
        self._pool = Pool(game.entry, game.arguments, min(env.workers, 1), env.timeout)
        self._rng, self._causes = random.Random(seed), list[str]()
        self.raised = 0  # in how many trials the environment has raised on an action

    def play(self, tasks: Sequence[int], batch: int) -> Attempts:
        shape = len(tasks), self._trial.attempts
        record = Attempts(np.zeros(shape, bool), *np.zeros((2, *shape), np.uint32))
        with contextlib.closing(self._pool):
            for number, task in enumerate(tasks):
                if number % batch == 0:
                    self._causes.clear()
                attempts = self._one_trial(task)
                if attempts is None:
                    raise failures.NoScore(1, len(tasks))
                failures.check(self._causes, self._env, everything=self.raised == len(tasks))
                for field, values in zip(record, zip(*attempts, strict=True), strict=True):
                    field[number, : len(values)] = values
        return record

    def _one_trial(self, task: int) -> list[tuple[bool, int, int]] | None:
        """Returns the fields of `Attempts` for each attempt, or None if it cannot be played."""
        attempts, opening, over = list[tuple[bool, int, int]](), None, False
        while not over:
            seen, turns, ended = self._observe(task, [], opening), list[tuple[str, str]](), False
            while isinstance(seen, Observation) and not ended:
                opening = seen.text if opening is None else opening
                if not seen.actions:
                    raise CannotPlay(f"{self._entry} lists no legal actions for a player to take.")
                action = self._rng.choice(seen.actions)
                action = action.replace(ANY_TEXT, self._query(opening, self._rng))
                turns.append((seen.text, action.strip()))
                seen = self._observe(task, [action for _, action in turns], opening)
                if isinstance(seen, Observation):
                    place = len(attempts), len(turns) - 1
                    ended, over = endings(self._trial, *place, seen.done, seen.won)
            if isinstance(seen, Failure):
                self.raised += seen.on_action
                return [*attempts, (False, _hash(turns), 0)] if seen.on_action else None
            mistake = _hash([turns[-1:], seen.score]) if seen.done and not seen.won else 0
            attempts.append((seen.won, _hash(turns), mistake))
        return attempts

    def _observe(self, task: int, actions: list[str], opening: str | None) -> Observation | Failure:
        request = Request(0, task, actions)
        (seen,) = self._pool.play([request])
        if isinstance(seen, Observation) and not actions:
            try:
                check_opening(seen, opening)
            except ValueError as error:
                seen = Failure(str(error))
        if isinstance(seen, Failure):
            self._causes.append(request.failure(seen.cause))
            failures.show(self._causes[-1:])
        return seen


def _hash(value: Any) -> int:
    return int(fingerprint(np.frombuffer(ascii(value).encode(), np.uint8)))
