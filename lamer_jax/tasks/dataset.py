"""The environment for a dataset with a grader."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from envs_jax import Split
from envs_jax.host import Dataset, Observation
from lamer_jax.config.env import DatasetConfig
from lamer_jax.errors import LamerError
from lamer_jax.tasks import plugins
from lamer_jax.tasks.environment import Environment
from lamer_jax.tasks.host import HostEnvironment

_SPLITS: tuple[Split, ...] = ("train", "validation", "test")


class DatasetEnvironment(HostEnvironment):
    """A text environment whose tasks are the rows of a dataset, and whose replies are graded."""

    config: DatasetConfig

    def digests(self) -> dict[str, str]:
        return super().digests() | plugins.function_digests({"env.grader": self.config.grader})

    def check_data(self, prompt: Any) -> None:
        if self.config.workers and str(self.config.grader).startswith("__main__:"):
            raise LamerError(
                f"Worker processes cannot import {self.config.grader}. Move the function to a "
                "module, or set env.workers to 0."
            )
        if not self.count_tasks(self.style.split):
            raise self._empty_split_error(self.style.split)
        super().check_data(prompt)

    def check_trainable(self) -> None:
        if not self.count_tasks("train"):
            raise self._empty_split_error("train")

    @property
    def splits_are_apart(self) -> bool:  # type: ignore[override]
        """Whether the splits are known to share no task, which version 1 does not guarantee."""
        return self.config.version > 1

    def known_openings(self) -> Iterable[Observation]:
        return self._dataset.openings()

    def ids(self, tasks: Sequence[int]) -> np.ndarray:
        """Returns the id of each task, as an array of shape [tasks].

        Rows that ask the same question are one task, even in different files.
        """
        return self._dataset.groups[list(tasks)]

    def shares_ids(self, other: Environment) -> bool:
        if self.config.group_by != other.config.get("group_by"):
            return False
        return self.config.group_by is None or super().shares_ids(other)

    def notes(self) -> list[str]:
        used = sum(self.count_tasks(split) for split in _SPLITS)
        unused = self.count_tasks("all") - used
        if not unused:
            return super().notes()
        return [
            *super().notes(),
            f"{unused:,} rows are unused, because each is the same task as a held-out row.",
        ]

    @property
    def _dataset(self) -> Dataset:
        return cast(Dataset, self.text.env)

    def _empty_split_error(self, split: str) -> LamerError:
        sizes = ", ".join(f"{self.count_tasks(name):,} {name}" for name in _SPLITS)
        return LamerError(
            f"{self.config.data or self.config.id} has no {split} task: its rows are {sizes}. A "
            "dataset that is only a held-out split can be evaluated, but not trained on. Rows that "
            "ask the same question are kept in the same split. If they are different tasks, set "
            "env.group_by to a field that tells them apart, such as id."
        )

    def own_task(self, start: Any) -> Any:
        """Returns the task that a user has given: a number, an id, or a new row.

        A new row is a mapping or a JSON object.
        """
        try:
            if isinstance(start, Mapping):
                return json.loads(json.dumps(dict(start)))
            if isinstance(start, str) and start.lstrip().startswith("{"):
                return json.loads(start)
        except (TypeError, ValueError) as error:
            raise LamerError(
                f"This row is not a valid JSON object: {error}. Fix the row."
            ) from None
        return super().own_task(str(start))
