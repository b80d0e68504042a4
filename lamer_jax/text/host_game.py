"""A text environment as a run knows it before any game is played."""

import contextlib
import functools
import hashlib
import inspect
import json
import random
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from envs_jax import Split
from envs_jax.host import TextEnv
from envs_jax.host.serving import find_class
from lamer_jax.errors import LamerError, blamed
from lamer_jax.text.game import SYMBOLS, Wording, around_rules

WRITTEN = 2**32 - 1  # in place of a task's number: the task that a user has written


class HostGame:
    """Makes one instance in this process, to list the tasks, and only when it is needed."""

    def __init__(self, entry: str, arguments: dict[str, Any], reasoning: bool, symbolic: bool):
        self.entry, self.arguments, self.symbolic = entry, arguments, symbolic
        self._reasoning = reasoning
        self.written: Any = None
        self._tasks: dict[Split, Sequence[int]] = {}
        with blamed(self.entry):
            self._class = find_class(entry)
        if missing := sorted(self._class.__abstractmethods__):
            raise LamerError(f"{entry} lacks {', '.join(missing)}. See docs/text-environments.md.")
        try:
            inspect.signature(self._class).bind(**arguments)
        except TypeError as error:
            raise LamerError(f"env.args do not suit {entry}: {error}. Change them.") from None

    @functools.cached_property
    def env(self) -> TextEnv:
        with blamed(self.entry):
            return self._class(**self.arguments)

    @property
    def described(self) -> Any:
        """The instance, or its class if that says as much. Then planning needs no data."""
        ours = self._class.__module__.startswith("envs_jax.") and self._class.rules
        return self._class if ours else self.env

    @functools.cached_property
    def wording(self) -> Wording:
        if self.symbolic:
            return SYMBOLS
        env = self.described
        action = f"one action, as <action>{env.action_format}</action>"
        return around_rules(env.rules, action, self._reasoning)

    def symbols(self) -> Sequence[str]:
        env = self.env
        with blamed(self.entry):
            return list(env.symbols())

    def kind(self, task: int) -> int:
        return list(self.env.kinds).index(self.env.kind(task)) if self.env.kinds else 0

    def listed(self, split: Split) -> Sequence[int]:
        """Returns the tasks of a split, which may have none."""
        if split not in self._tasks:
            env = self.env
            with blamed(self.entry):
                tasks = env.tasks(split)
                if len(tasks):
                    int(tasks[0])
            self._tasks[split] = tasks
        return self._tasks[split]

    def tasks(self, split: Split) -> Sequence[int]:
        """Returns the tasks of a split that must have some."""
        if not len(self.listed(split)):
            raise LamerError(f"{self.entry} has no {split} task. Give it more data.")
        return self.listed(split)

    def check_held_out(self, split: Split) -> None:
        train, held_out = self.listed("train"), self.tasks(split)
        if split != "all" and self.env.has_splits and _overlap(train, held_out):
            raise LamerError(
                f"Some {split} tasks of {self.entry} are training tasks too. Keep them apart, or "
                "give it has_splits = False, which reports scores as not held out."
            )

    def draw(self, split: Split, seed: int, number: int) -> int:
        """The task at `number` in a random order, in which none repeats before all have come."""
        tasks = self.tasks(split)
        return int(tasks[_shuffle(len(tasks), seed, number // len(tasks))[number % len(tasks)]])

    def task(self, split: Split, key: np.ndarray) -> int:
        high, low, number = key.tolist()
        return self.written if number == WRITTEN else self.draw(split, high << 32 | low, number)

    def digest(self) -> str:
        env, tasks = self.env, self.listed("train")
        with blamed(self.entry):
            ends = (int(tasks[0]), int(tasks[-1])) if len(tasks) else ()
            facts = env.digest(), len(tasks), *ends
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def splits_digest(self) -> str:
        """Of every task of each split that the environment has."""
        found = hashlib.sha256()
        for split in ("train", "validation", "test"):
            with contextlib.suppress(LamerError):
                tasks = self.tasks(split)
                listed = tasks if isinstance(tasks, range) else list(map(int, tasks))
                found.update(f"{split} {listed}".encode())
        return found.hexdigest()


def _overlap(a: Sequence[int], b: Sequence[int]) -> bool:
    if isinstance(a, range) and isinstance(b, range):  # These may be too long to go through.
        return any(task in b for task in a[:4096]) or any(task in a for task in b[:4096])
    listed, other = (b, a) if isinstance(a, range) else (a, b)
    if isinstance(other, range):
        return any(int(task) in other for task in listed)
    return bool(np.isin(listed, other).any())


class _Shuffle:
    """Fisher and Yates's, carried only as far as it is read."""

    def __init__(self, size: int, seed: int, round: int) -> None:
        self._size, self._rng = size, random.Random(f"{seed} {round}")
        self._drawn: list[int] = []
        self._moved: dict[int, int] = {}
        self._lock = threading.Lock()

    def __getitem__(self, index: int) -> int:
        with self._lock:
            while (i := len(self._drawn)) <= index:
                j = self._rng.randrange(i, self._size)
                self._drawn.append(self._moved.get(j, j))
                self._moved[j] = self._moved.get(i, i)
            return self._drawn[index]


_shuffle = functools.lru_cache(16)(_Shuffle)
