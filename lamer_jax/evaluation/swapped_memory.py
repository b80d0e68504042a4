"""Evaluation with the memory of earlier attempts blanked, or swapped for another task's."""

import functools
from typing import Any

import jax
import numpy as np

from lamer_jax.experiment.programs import Experiment
from lamer_jax.rollout.progress import MemoryOverride
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.prompt import Memory

_MAX_DONORS = 1024


class MemoryPool:
    """The memories of those trials of an ordinary evaluation that had the most attempts.

    Without any, it lends blank ones.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._batch, self._prompt = experiment.eval_batch, experiment.dialogue.prompt
        self._donors: list[tuple[int, bytes, Memory]] = []  # attempts, opening, memory
        self._openings: list[bytes] = []  # of every trial, by its number

    @functools.cached_property
    def _blank(self) -> Memory:
        like = jax.eval_shape(self._prompt.new_memory)
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)

    def unused(self) -> MemoryOverride:
        """Leaves each trial of a batch its own memory."""
        return self.overrides(None)._replace(used=np.zeros(self._batch, bool))  # type: ignore[arg-type]

    def add(self, trials: Trials, memories: Memory) -> None:
        """Takes the next [trials, 1] of the ordinary evaluation."""
        openings = [anchor.tobytes() for anchor in trials.anchor[:, 0, 0]]
        self._openings += openings
        for i, attempt in enumerate(trials.attempt.max((1, 2)).tolist()):
            if attempt:
                memory = jax.tree.map(functools.partial(np.take, indices=i, axis=0), memories)
                self._donors.append((attempt, openings[i], memory))
        self._donors = sorted(self._donors, key=lambda donor: -donor[0])[:_MAX_DONORS]

    def overrides(self, first: int | None) -> MemoryOverride:
        """For the batch that starts with that trial."""
        numbers = range(first or 0, (first or 0) + self._batch)
        lent = [self._blank if first is None else self._donor(n)[1] for n in numbers]
        used: Any = np.ones(self._batch, bool)
        return MemoryOverride(jax.tree.map(lambda *each: np.stack(each), *lent), used)

    def short(self, first: int, trials: Trials) -> int:
        """How many of [trials, 1] went on for more attempts than their donors."""
        attempts = trials.attempt.max((1, 2)).tolist()
        return sum(attempt > self._donor(n)[0] for n, attempt in enumerate(attempts, first))

    def _donor(self, number: int) -> tuple[int, Memory]:
        """Tasks that look the same at the start might be the same, and lend each other nothing."""
        own = self._openings[number : number + 1]
        others = [donor for donor in self._donors if own and donor[1] != own[0]]
        longest = [donor for donor in others if donor[0] == others[0][0]]
        if not longest:
            return 0, self._blank
        attempts, _, memory = longest[number % len(longest)]
        return attempts, memory
