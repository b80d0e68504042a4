"""Which tasks a run meets. They follow from its seed, so they can be listed again at any time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.config import EvalConfig, TrainConfig
from lamer_jax.tasks import seeds
from lamer_jax.tasks.environment import Environment

_AT_ONCE = 256


class Tasks:
    """Gives them as `Environment.task_ids`."""

    def __init__(
        self,
        environment: Environment,
        seed: int,
        train: TrainConfig,
        held_out: EvalConfig,
        trains_at: Callable[[int], bool],
    ) -> None:
        """`trains_at` says whether a step, of training or a warm start, is this environment's."""
        self.environment, self.seed, self.train, self.eval = environment, seed, train, held_out
        self._trains_at, self._batches = trains_at, dict[int, np.ndarray]()

    def eval_keys(self, numbers: Any) -> jax.Array:
        """Returns the keys of those tasks of an evaluation. The numbers may be traced."""
        if self._eval_numbers is not None:
            numbers = jnp.asarray(self._eval_numbers)[numbers % len(self._eval_numbers)]
        return self.environment.task_keys(seeds.eval_tasks_key(self.eval), numbers)

    @functools.cached_property
    def _eval_numbers(self) -> np.ndarray | None:
        with jax.ensure_compile_time_eval():
            return self.environment.eval_numbers(seeds.eval_tasks_key(self.eval), self.eval.tasks)

    @functools.cached_property
    def evaluated(self) -> np.ndarray:
        """The task of each trial of an evaluation."""
        size = min(_AT_ONCE, self.eval.tasks)
        ids = [
            self.environment.task_ids(self.eval_keys(first + np.arange(size)), self.eval.split)
            for first in range(0, self.eval.tasks, size)
        ]
        return np.concatenate(ids)[: self.eval.tasks].repeat(self.eval.trials_per_task)

    @functools.cached_property
    def names(self) -> list[str]:
        """Of each of an evaluation's tasks: the game's own id, or else its hash."""
        own = self.environment.own_ids(self.eval_keys(np.arange(self.eval.tasks)), self.eval.split)
        return own or [f"{task:016x}" for task in self.evaluated[:: self.eval.trials_per_task]]

    def names_at(self, step: int) -> list[str]:
        """The game's own ids of that step's tasks. They are empty if it has none."""
        return self.environment.own_ids(self._keys_at(step), "train") or [""] * self.train.tasks

    def _keys_at(self, step: int) -> jax.Array:
        key = seeds.key(self.seed, seeds.TRAIN_TASKS, step)
        return self.environment.task_keys(key, np.arange(self.train.tasks))

    def trained(self, step: int) -> np.ndarray:
        """Those of the batches up to `step`, and of a scripted player's warm start."""
        steps = list(filter(self._trains_at, range(1, step + 1)))
        # Also step 1's, so that step 0 compiles all that later steps need.
        first = [1] if self.environment.count_tasks("train") != 0 else []
        for number in {*first, *steps} - self._batches.keys():
            self._batches[number] = self.environment.task_ids(self._keys_at(number), "train")
        return np.concatenate([self._demonstrated, *map(self._batches.__getitem__, steps)])

    @functools.cached_property
    def _demonstrated(self) -> np.ndarray:
        warm, ids = self.train.warm_start, [np.zeros(0, np.uint64)]
        for step in filter(self._trains_at, range(1, warm.steps + 1)) if warm.player else ():
            keys = seeds.warm_start_keys(self.seed, step, self.train.trials)[0]
            ids.append(self.environment.task_ids(keys, "train"))
        return np.concatenate(ids)
