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

_CHUNK_TASKS = 256  # how many tasks' ids are computed in one call


class EvaluationTasks:
    """The tasks of an evaluation, which are the same for every seed and step."""

    def __init__(self, environment: Environment, held_out: EvalConfig) -> None:
        self.environment = environment
        self.eval = held_out

    def eval_keys(self, numbers: Any) -> jax.Array:
        """Returns a key for each of an evaluation's task `numbers`, int[tasks].

        The numbers may be traced.
        """
        if self._eval_numbers is not None:
            numbers = jnp.asarray(self._eval_numbers)[numbers % len(self._eval_numbers)]
        return self.environment.task_keys(seeds.eval_tasks_key(self.eval), numbers)

    @functools.cached_property
    def _eval_numbers(self) -> np.ndarray | None:
        """The result of `Environment.eval_numbers`, which is concrete even during tracing."""
        with jax.core.eval_context():
            return self.environment.eval_numbers(seeds.eval_tasks_key(self.eval), self.eval.tasks)

    @functools.cached_property
    def evaluated(self) -> np.ndarray:
        """The id of the task of each trial of an evaluation, as uint64[trials]."""
        size = min(_CHUNK_TASKS, self.eval.tasks)
        ids = [
            self.environment.task_ids(self.eval_keys(first + np.arange(size)), self.eval.split)
            for first in range(0, self.eval.tasks, size)
        ]
        return np.concatenate(ids)[: self.eval.tasks].repeat(self.eval.trials_per_task)

    @functools.cached_property
    def names(self) -> list[str]:
        """The name of each of an evaluation's tasks: the game's own id, or else its hash."""
        keys = self.eval_keys(np.arange(self.eval.tasks))
        own_ids = self.environment.own_ids(keys, self.eval.split)
        if own_ids:
            return own_ids
        return [f"{task:016x}" for task in self.evaluated[:: self.eval.trials_per_task]]


class Tasks(EvaluationTasks):
    """The tasks of a run's evaluations and of its training, as `Environment.task_ids`."""

    def __init__(
        self,
        environment: Environment,
        seed: int,
        train: TrainConfig,
        held_out: EvalConfig,
        trains_at: Callable[[int], bool],
    ) -> None:
        """`trains_at` says whether a step, of training or a warm start, is this environment's."""
        super().__init__(environment, held_out)
        self.seed = seed
        self.train = train
        self.trains_at = trains_at
        self._batches: dict[int, np.ndarray] = {}

    def names_at(self, step: int) -> list[str]:
        """Returns the game's own ids of a training step's tasks, or empty strings without any."""
        return self.environment.own_ids(self._keys_at(step), "train") or [""] * self.train.tasks

    def _keys_at(self, step: int) -> jax.Array:
        key = seeds.key(self.seed, seeds.TRAIN_TASKS, step)
        return self.environment.task_keys(key, np.arange(self.train.tasks))

    def trained(self, step: int) -> np.ndarray:
        """Returns the ids of the tasks that were trained on up to `step`, as uint64[tasks].

        These include the tasks of a scripted player's warm start.
        """
        steps = [number for number in range(1, step + 1) if self.trains_at(number)]
        needed = set(steps)
        if self.environment.count_tasks("train") != 0:
            needed.add(1)  # so that step 0 compiles all that later steps need
        for number in needed - self._batches.keys():
            self._batches[number] = self.environment.task_ids(self._keys_at(number), "train")
        return np.concatenate([self._demonstrated, *(self._batches[number] for number in steps)])

    @functools.cached_property
    def _demonstrated(self) -> np.ndarray:
        """The ids of the tasks that a scripted player plays in the warm start."""
        warm_start = self.train.warm_start
        ids = [np.zeros(0, np.uint64)]
        if warm_start.player:
            for step in filter(self.trains_at, range(1, warm_start.steps + 1)):
                keys = seeds.warm_start_keys(seeds.root(self.seed), step, self.train.trials)[0]
                ids.append(self.environment.task_ids(keys, "train"))
        return np.concatenate(ids)
