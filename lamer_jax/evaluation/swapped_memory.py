"""Evaluation with the memory of earlier attempts blanked, or swapped for another task's."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.rollout.progress import MemoryOverride
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.writer import Attempt

_MAX_DONORS = 1024


class _Donor(NamedTuple):
    """A trial that can lend its memory to another."""

    attempt: int  # the index of its last attempt
    opening: bytes  # the anchor of its first step
    memory: Attempt  # [attempts - 1]: those that it has remembered


class MemoryPool:
    """Lends out the memories of the trials of an ordinary evaluation that had the most attempts.

    An empty pool lends blank memories.
    """

    def __init__(self, env: BoundEnvironment) -> None:
        self._batch = env.eval_batch
        self._prompt = env.dialogue.prompt
        self._slots = env.config.trial.attempts - 1
        self._donors: list[_Donor] = []  # those with the most attempts first
        self._openings: list[bytes] = []  # of every trial, by its number

    @functools.cached_property
    def _blank(self) -> Attempt:
        like = jax.eval_shape(self._prompt.blank_attempt)
        return jax.tree.map(lambda x: np.zeros((self._slots, *x.shape), x.dtype), like)

    def unused(self) -> MemoryOverride:
        """Returns an override that leaves each trial of a batch its own memory."""
        return self.overrides(None)._replace(used=np.zeros(self._batch, bool))  # type: ignore[arg-type]

    def add(self, trials: Trials, memories: Attempt) -> None:
        """Adds the ordinary evaluation's next batch, [trials, 1, steps], and its memories."""
        openings = [anchor.tobytes() for anchor in trials.anchor[:, 0, 0]]
        self._openings += openings
        for i, attempt in enumerate(trials.attempt.max((1, 2)).tolist()):
            if attempt:
                memory = jax.tree.map(functools.partial(np.take, indices=i, axis=0), memories)
                self._donors.append(_Donor(attempt, openings[i], memory))
        self._donors = sorted(self._donors, key=lambda donor: -donor.attempt)[:_MAX_DONORS]

    def overrides(self, first: int | None) -> MemoryOverride:
        """Returns the memories for the batch that starts at trial `first`, or blanks for None."""
        if first is None:
            memories = [self._blank] * self._batch
        else:
            memories = [self._donor(number).memory for number in range(first, first + self._batch)]
        used: Any = np.ones(self._batch, bool)
        return MemoryOverride(jax.tree.map(lambda *leaves: np.stack(leaves), *memories), used)

    def short(self, first: int, trials: Trials) -> int:
        """Returns how many trials of a batch went on for more attempts than their donors.

        `trials` is [trials, 1, steps], and starts at the trial number `first`.
        """
        attempts = trials.attempt.max((1, 2)).tolist()
        return sum(attempt > self._donor(n).attempt for n, attempt in enumerate(attempts, first))

    def _donor(self, number: int) -> _Donor:
        """Returns the donor for a trial, or one with a blank memory if there is none.

        Tasks that look the same at the start might be the same, and lend each other nothing.
        """
        others = []
        if number < len(self._openings):  # The last batch may reach past the evaluation's end.
            others = [donor for donor in self._donors if donor.opening != self._openings[number]]
        if not others:
            return _Donor(0, b"", self._blank)
        longest = [donor for donor in others if donor.attempt == others[0].attempt]
        return longest[number % len(longest)]
