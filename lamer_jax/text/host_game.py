"""A text environment as a run knows it before any game is played."""

import contextlib
import functools
import hashlib
import inspect
import json
import random
import threading
from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import Split
from envs_jax.host import TextEnv
from envs_jax.host.serving import find_class
from lamer_jax.errors import LamerError, blamed
from lamer_jax.text.wording import Phrasing, Wording

WRITTEN = 2**32 - 1  # in place of a task's number: the task that a user has written
TASK_LIMIT = 2**31 - 1  # A schedule sees a task's number as an int32, and others as -1.
_TASKS_CHECKED = 4096  # how many tasks of each range are checked for an overlap


class HostGame:
    """Describes a text environment: its wording, its tasks and their order.

    It makes one instance of the environment in this process, to list the tasks, and only when that
    instance is needed.
    """

    def __init__(self, entry: str, arguments: dict[str, Any], phrasing: Phrasing) -> None:
        self.entry = entry
        self.arguments = arguments
        self.symbolic = phrasing.symbolic
        self._phrasing = phrasing
        self._task_sets: dict[Split, Container[int]] = {}
        self.written: Any = None  # the task that the number WRITTEN stands for
        self._tasks: dict[Split, Sequence[int]] = {}
        with blamed(self.entry):
            self._class = find_class(entry)
        missing = sorted(self._class.__abstractmethods__)
        if missing:
            raise LamerError(f"{entry} lacks {', '.join(missing)}. See docs/text-environments.md.")
        try:
            inspect.signature(self._class).bind(**arguments)
        except TypeError as error:
            raise LamerError(
                f"env.args do not match the constructor of {entry}: {error}. Change env.args."
            ) from None

    @functools.cached_property
    def env(self) -> TextEnv:
        """This process's instance of the environment, which is made on first use."""
        with blamed(self.entry):
            return self._class(**self.arguments)

    @property
    def described(self) -> Any:
        """The object to read the environment's rules and flags from: its class or its instance.

        The class serves for a built-in environment that sets `rules` there, so that planning a run
        needs no data.
        """
        is_built_in = self._class.__module__.startswith("envs_jax.")
        return self._class if is_built_in and self._class.rules else self.env

    @functools.cached_property
    def wording(self) -> Wording:
        """The fixed texts of the environment's prompts."""
        env = self.described
        return self._phrasing.around_rules(
            env.rules, "text actions", self.has_wins, format=env.action_format
        )

    @property
    def has_wins(self) -> bool:
        """Whether an attempt can be won. A dataset gets that as an argument."""
        return self.described.has_wins and self.arguments.get("has_wins", True)

    def symbols(self) -> Sequence[str]:
        """Returns the environment's words, for the vocabulary of a model trained from scratch."""
        env = self.env
        with blamed(self.entry):
            return list(env.symbols())

    def kind(self, task: int) -> int:
        """Returns the index of a task's kind among the environment's `kinds`, or 0 without any."""
        return list(self.env.kinds).index(self.env.kind(task)) if self.env.kinds else 0

    def listed(self, split: Split) -> Sequence[int]:
        """Returns the tasks of a split, which may have none."""
        if split not in self._tasks:
            env = self.env
            with blamed(self.entry):
                tasks = env.tasks(split)
                if len(tasks):
                    int(tasks[0])  # A task that is no integer fails here, as the user's error.
            self._tasks[split] = tasks
        return self._tasks[split]

    def tasks(self, split: Split) -> Sequence[int]:
        """Returns the tasks of a split that must have some."""
        if not len(self.listed(split)):
            raise LamerError(
                f"{self.entry} has no {split} task. Give it more data, so that this split has at "
                "least one task."
            )
        return self.listed(split)

    def check_held_out(self, split: Split) -> None:
        """Raises LamerError if `split` is empty, or should be held out but has training tasks."""
        train = self.listed("train")
        held_out = self.tasks(split)
        if split != "all" and self.env.has_splits and _overlap(train, held_out):
            raise LamerError(
                f"Some {split} tasks of {self.entry} are training tasks too. Keep the splits "
                "apart, or set has_splits = False on the class. Its scores are then reported as "
                "not held out."
            )

    def draw(self, split: Split, seed: int, number: int) -> int:
        """Returns the task at `number` in a random order that uses all before it repeats any."""
        tasks = self.tasks(split)
        epoch, position = divmod(number, len(tasks))
        order = _shuffle(len(tasks), seed, epoch)
        return int(tasks[order[position]])

    def draw_on_device(self, key: jax.Array, split: Split) -> jax.Array:
        """Returns the number of a random task of a split, int32[], for a schedule."""
        tasks = self.tasks(split)
        ends = [tasks[0], tasks[-1]] if isinstance(tasks, range) else tasks
        if not 0 <= min(ends) <= max(ends) < TASK_LIMIT:
            raise LamerError(
                f"trial.schedule can choose only among tasks from 0 to {TASK_LIMIT - 1:,}, and "
                f"{self.entry} has tasks outside that range. Renumber its tasks."
            )
        index = jax.random.randint(key, (), 0, len(tasks))
        if isinstance(tasks, range):
            return tasks.start + tasks.step * index
        return jnp.asarray(np.array(tasks, np.int32))[index]

    def holds(self, split: Split, task: int) -> bool:
        """Returns whether a task is in a split."""
        if split not in self._task_sets:
            tasks = self.listed(split)
            self._task_sets[split] = tasks if isinstance(tasks, range) else set(map(int, tasks))
        return task in self._task_sets[split]

    def task(self, split: Split, key: np.ndarray) -> int:
        """Returns the task for `key`, uint32[3]: a seed's two halves and the task's number."""
        high, low, number = key.tolist()
        if number == WRITTEN:
            return self.written
        return self.draw(split, (high << 32) | low, number)

    def digest(self) -> str:
        """Returns a hash of the environment's digest, and its training tasks' count and ends."""
        env = self.env
        tasks = self.listed("train")
        with blamed(self.entry):
            ends = (int(tasks[0]), int(tasks[-1])) if len(tasks) else ()
            facts = env.digest(), len(tasks), *ends
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def splits_digest(self) -> str:
        """Returns a hash of every task in each split that the environment has."""
        digest = hashlib.sha256()
        for split in ("train", "validation", "test"):
            with contextlib.suppress(LamerError):
                tasks = self.tasks(split)
                listed = tasks if isinstance(tasks, range) else list(map(int, tasks))
                digest.update(f"{split} {listed}".encode())
        return digest.hexdigest()


def _overlap(a: Sequence[int], b: Sequence[int]) -> bool:
    """Returns whether two sequences share a task."""
    if isinstance(a, range) and isinstance(b, range):
        # Ranges may be too long to go through, so only their first tasks are looked up.
        head_a, head_b = a[:_TASKS_CHECKED], b[:_TASKS_CHECKED]
        return any(task in b for task in head_a) or any(task in a for task in head_b)
    listed, other = (b, a) if isinstance(a, range) else (a, b)
    if isinstance(other, range):
        return any(int(task) in other for task in listed)
    return bool(np.isin(listed, other).any())


class _Shuffle:
    """A Fisher-Yates shuffle of `range(size)` that is computed only as far as it is read."""

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        self._size = size
        self._rng = random.Random(f"{seed} {epoch}")
        self._drawn: list[int] = []
        self._moved: dict[int, int] = {}  # the value at each position that a swap has changed
        self._lock = threading.Lock()

    def __getitem__(self, index: int) -> int:
        with self._lock:
            for i in range(len(self._drawn), index + 1):
                j = self._rng.randrange(i, self._size)
                self._drawn.append(self._moved.get(j, j))
                self._moved[j] = self._moved.get(i, i)
            return self._drawn[index]


_shuffle = functools.lru_cache(16)(_Shuffle)
