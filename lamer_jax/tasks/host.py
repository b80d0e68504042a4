"""A text environment, which the compiled trial calls on the host."""

import contextlib
import functools
import hashlib
import string
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from envs_jax import Split
from envs_jax.host import Observation
from envs_jax.players import Player
from lamer_jax.config import EnvConfig, HostConfig, PromptConfig, ReplyConfig
from lamer_jax.distributed import backends
from lamer_jax.errors import LamerError, blamed
from lamer_jax.rollout import metrics
from lamer_jax.rollout.trials import Trials
from lamer_jax.tasks.environment import Environment, Style
from lamer_jax.tasks.sample import Sample
from lamer_jax.text import host_dialogue
from lamer_jax.text.host_game import WRITTEN, HostGame
from lamer_jax.text.vocabulary import Vocabulary

_MAX_LISTED_TASKS = 2**22


class HostEnvironment(Environment):
    """An environment in plain Python, derived from `envs_jax.host.TextEnv`."""

    text: HostGame
    config: HostConfig  # type: ignore[assignment]
    has_states = False

    def __init__(self, config: EnvConfig, style: Style) -> None:
        super().__init__(config, style)
        self.text = HostGame(self.entry, self.arguments(), style.phrasing)

    @property
    def has_splits(self) -> bool:  # type: ignore[override]
        return self.text.env.has_splits

    @property
    def has_wins(self) -> bool:  # type: ignore[override]
        return self.text.has_wins

    @property
    def scored(self) -> bool:  # type: ignore[override]
        return self.text.env.scored

    def identity(self) -> Hashable:
        return super().identity(), self.text.described.gives_feedback

    def symbols(self) -> Sequence[str]:
        return self.text.symbols() if self.text.symbolic else [string.printable]

    def dialogue(
        self, words: Vocabulary, prompt: PromptConfig, reply: ReplyConfig, eval_tasks: int
    ) -> host_dialogue.HostDialogue:
        if reply.mask == "legal" and self._is_sampled and self.sample.lists_no_actions:
            name = self.config.get("id") or self.entry
            raise LamerError(
                f"{name} lists no legal actions, but reply.mask is legal. Set reply.mask to "
                "grammar."
            )
        return host_dialogue.HostDialogue(
            self.text,
            words,
            self.trial_rules,
            prompt,
            reply,
            self.style.split,
            self.config,
            eval_tasks,
        )

    def check_data(self, prompt: PromptConfig) -> None:
        if self.config.workers and self.entry.startswith("__main__:"):
            raise LamerError(
                f"Worker processes cannot import {self.entry}. Move the class to a module, or set "
                "env.workers to 0."
            )
        if self.text.symbolic and prompt.menu_tokens:
            raise LamerError(
                f"prompt.menu_tokens is {prompt.menu_tokens}, but the prompts of a model from "
                "scratch do not list the legal actions. Set prompt.menu_tokens to 0."
            )
        self.text.check_held_out(self.style.split)
        if self.row.sampled:
            self.sample  # noqa: B018  # Reading the property plays the sample, which checks it.

    def check_trainable(self) -> None:
        self.text.tasks("train")

    def count_tasks(self, split: Split) -> int:
        return len(self.text.listed(split))

    def known_openings(self) -> Iterable[Observation]:
        """Returns the first observation of every task, if those are known without playing."""
        return ()

    @property
    def _is_sampled(self) -> bool:
        """Whether `sample` has been played already, so that reading it costs nothing."""
        return "sample" in vars(self)

    @property
    def _sampled_split(self) -> Split:
        return "train" if self.count_tasks("train") else self.style.split

    @functools.cached_property
    def sample(self) -> Sample:
        """A few attempts with random actions, which are played when this is first read."""
        sample = Sample(self.text, self.config, self.style.trial.turns, self._sampled_split)
        sample.play(self.trial_rules.repeats_tasks)
        return sample

    @staticmethod
    def check_backends() -> None:
        """Raises an error if JAX has no CPU backend.

        JAX itself would fail only in the first rollout, after compiling it.
        """
        if not backends.has_cpu():
            given = jax.config.values["jax_platforms"]
            raise LamerError(
                "A text environment needs JAX's CPU backend, but JAX has already started without "
                f"it. Start Python again with JAX_PLATFORMS={given},cpu."
            )

    def digests(self) -> dict[str, str]:
        return super().digests() | {
            "tasks": self.text.digest(),
            "splits": self.text.splits_digest(),
        }

    def notes(self) -> list[str]:
        train = self.count_tasks("train")
        name = self.config.get("entry") or self.config.get("id") or self.config.name
        if not self.has_splits:
            return [f"{name}: {train:,} tasks, of which none is held out."]
        counts = [f"{train:,} train"]
        for split in ("validation", "test"):
            # A user's class may raise for a split that it lacks and that the run does not use.
            with contextlib.suppress(LamerError):
                count = self.count_tasks(split)
                if count:
                    counts.append(f"{count:,} {split}")
        *others, last = counts
        listed = f"{', '.join(others)} and {last}" if others else last
        return [f"{name}: {listed} tasks."]

    def largest_win(self) -> float | None:
        if not self._is_sampled:
            return None
        won = [attempt for attempt in self.sample.attempts if attempt.seen[-1].won]
        rewards = [sum(observation.reward for observation in attempt.seen) for attempt in won]
        return max(rewards, default=None)

    def totals(self, trials: Trials, attempts: int) -> dict[str, float]:
        keeps_task = not self.trial_rules.chooses_starts
        return metrics.host_totals(
            trials, attempts, self.kinds, self.scored, self.has_wins, keeps_task
        )

    def draw(self, key: jax.Array, split: Split) -> jax.Array:
        return self.text.draw_on_device(key, split)

    def task_keys(self, key: jax.Array, numbers: np.ndarray) -> jax.Array:
        return host_dialogue.task_keys(key, numbers)

    def task_ids(self, keys: jax.Array, split: Split) -> np.ndarray:
        return self.ids([self.text.task(split, key) for key in np.asarray(keys)])

    def ids(self, tasks: Sequence[int]) -> np.ndarray:
        """Returns the id of each task number, as uint64[tasks].

        The id is a hash, because a task's number may be negative or too large for that type.
        """
        hashes = (hashlib.blake2b(b"%d" % task, digest_size=8).digest() for task in tasks)
        return np.array([int.from_bytes(digest) for digest in hashes], np.uint64)

    def own_ids(self, keys: jax.Array, split: Split) -> list[str]:
        with blamed(self.entry):
            tasks = (self.text.task(split, key) for key in np.asarray(keys))
            return [str(self.text.env.task_id(task)) for task in tasks]

    @property
    def kinds(self) -> Sequence[str]:
        return self.text.env.kinds

    def written(self, start: Any) -> np.ndarray:
        """Selects a task of any split by its number or id, and returns its key, uint32[3]."""
        self.text.written = self.own_task(start)
        return np.array([0, 0, WRITTEN], np.uint32)

    def own_task(self, start: Any) -> Any:
        """Returns the task that a user has given by its number or its id."""
        if isinstance(start, int | np.integer):
            return int(start)
        if isinstance(start, str):
            splits = [self.text.listed(split) for split in ("train", self.style.split)]
            with contextlib.suppress(LamerError):
                splits.append(self.text.tasks("all"))
            with blamed(self.entry):
                for tasks in splits:
                    for task in tasks[:_MAX_LISTED_TASKS]:
                        if str(self.text.env.task_id(task)) == start:
                            return int(task)
        raise LamerError(f"{self.entry} has no task {start!r:.80}. Give a task's number or its id.")

    def training_split(self) -> np.ndarray | None:
        tasks = self.text.listed("train")
        return self.ids(tasks) if len(tasks) <= _MAX_LISTED_TASKS else None

    def shares_ids(self, other: Environment) -> bool:
        """Returns whether both have the same data, since a task is only a number within it."""
        return self.text.env.digest() == other.text.env.digest()

    def player(self, name: str) -> Player:
        raise LamerError(
            "A text environment has no player to imitate. Set train.warm_start.trials instead."
        )
