"""A text environment, which the compiled trial calls on the host."""

import contextlib
import functools
import hashlib
import string
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from envs_jax import Split
from envs_jax.host import Observation
from envs_jax.players import Player
from lamer_jax.config import EnvConfig, PromptConfig, ReplyConfig
from lamer_jax.distributed import backends
from lamer_jax.errors import LamerError, blamed
from lamer_jax.rollout import metrics
from lamer_jax.rollout.attempts import Attempts
from lamer_jax.rollout.trials import Trials
from lamer_jax.tasks.environment import Environment, Style
from lamer_jax.tasks.random_player import Query, RandomTextPlayer, any_word
from lamer_jax.tasks.sample import Sample
from lamer_jax.text import host_dialogue
from lamer_jax.text.host_game import WRITTEN, HostGame
from lamer_jax.text.vocabulary import Vocabulary

_MOST_LISTED = 2**22


class HostEnvironment(Environment):
    text: HostGame

    def __init__(self, config: EnvConfig, style: Style) -> None:
        super().__init__(config, style)
        self.text = HostGame(self.entry, self.arguments(), style.reasoning, style.symbolic)

    @property
    def has_splits(self) -> bool:  # type: ignore[override]
        return self.text.env.has_splits

    @property
    def scored(self) -> bool:  # type: ignore[override]
        return self.text.env.scored

    def symbols(self) -> Sequence[str]:
        return self.text.symbols() if self.style.symbolic else [string.printable]

    def dialogue(
        self, words: Vocabulary, prompt: PromptConfig, reply: ReplyConfig, eval_tasks: int
    ) -> host_dialogue.HostDialogue:
        if reply.mask == "legal" and "sample" in vars(self) and self.sample.lists_no_actions:
            raise LamerError(
                f"{self.config.id or self.entry} lists no legal actions. Set reply.mask to grammar."
            )
        sections = self.style.trial, prompt, reply, self.config
        return host_dialogue.HostDialogue(self.text, words, *sections, eval_tasks)

    def check_data(self, prompt: PromptConfig) -> None:
        if self.config.workers and self.entry.startswith("__main__:"):
            raise LamerError(
                f"Worker processes cannot import {self.entry}. Move the class to a module, or set "
                "env.workers to 0."
            )
        if self.style.symbolic and prompt.menu_tokens:
            raise LamerError("A model from scratch is shown no menu. Set prompt.menu_tokens to 0.")
        self.text.check_held_out(self.style.split)
        if self.row.sampled:
            self.sample  # noqa: B018

    def check_trainable(self) -> None:
        self.text.tasks("train")

    def count_tasks(self, split: Split) -> int:
        return len(self.text.listed(split))

    def known_openings(self) -> Iterable[Observation]:
        """Returns the first observation of every task, if those are known without playing."""
        return ()

    @property
    def _sampled_split(self) -> Split:
        return "train" if self.count_tasks("train") else self.style.split

    @functools.cached_property
    def sample(self) -> Sample:
        sample = Sample(self.text, self.config, self.style.trial.turns, self._sampled_split)
        sample.play()
        return sample

    @staticmethod
    def check_backends() -> None:
        """JAX itself would fail only in the first rollout, after compiling it."""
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
        train, held_out = (self.count_tasks(split) for split in ("train", self.style.split))
        name = self.config.entry or self.config.id or self.config.name
        if not self.has_splits:
            return [f"{name}: {train:,} tasks, of which none is held out."]
        return [f"{name}: {train:,} train and {held_out:,} {self.style.split} tasks."]

    def largest_win(self) -> float | None:
        played = self.sample.attempts if "sample" in vars(self) else []
        won = (sum(seen.reward for seen in each.seen) for each in played if each.seen[-1].won)
        return max(won, default=None)

    def totals(self, trials: Trials, attempts: int) -> dict[str, float]:
        return metrics.host_totals(trials, attempts, self.kinds, self.scored)

    def task_keys(self, key: jax.Array, numbers: np.ndarray) -> jax.Array:
        return host_dialogue.task_keys(key, numbers)

    def task_ids(self, keys: jax.Array, split: Split) -> np.ndarray:
        return self.ids([self.text.task(split, key) for key in np.asarray(keys)])

    def ids(self, tasks: Sequence[int]) -> np.ndarray:
        """Returns uint64[tasks]. A task's number may be negative, or too large."""
        hashes = (hashlib.blake2b(b"%d" % task, digest_size=8).digest() for task in tasks)
        return np.array([*map(int.from_bytes, hashes)], np.uint64)

    def own_ids(self, keys: jax.Array, split: Split) -> list[str]:
        with blamed(self.entry):
            return [str(self.text.env.task_id(self.text.task(split, k))) for k in np.asarray(keys)]

    @property
    def kinds(self) -> Sequence[str]:
        return self.text.env.kinds

    def written(self, start: Any) -> np.ndarray:
        """A task's number or its id, of any split."""
        self.text.written = self.own_task(start)
        return np.array([0, 0, WRITTEN], np.uint32)

    def own_task(self, start: Any) -> Any:
        if isinstance(start, int | np.integer):
            return int(start)
        if isinstance(start, str):
            tasks = [self.text.listed(split) for split in ("train", self.style.split)]
            with contextlib.suppress(LamerError):
                tasks.append(self.text.tasks("all"))
            with blamed(self.entry):
                named = (t for each in tasks for t in each[:_MOST_LISTED])
                for task in (t for t in named if str(self.text.env.task_id(t)) == start):
                    return int(task)
        raise LamerError(f"{self.entry} has no task {start!r:.80}. Give a task's number or its id.")

    def training_split(self) -> np.ndarray | None:
        return self.ids(tasks) if len(tasks := self.text.listed("train")) <= _MOST_LISTED else None

    def shares_ids(self, other: Environment) -> bool:
        """A task is a number, which means another in other data."""
        return self.text.env.digest() == other.text.env.digest()

    def player(self, name: str) -> Player:
        raise LamerError(
            "A text environment has no player to imitate. Set train.warm_start.trials instead."
        )

    def play(
        self, name: str, keys: jax.Array, seed: int, batch: int, query: Query = any_word
    ) -> Attempts:
        self.check_player(name)
        tasks = [self.text.task(self.style.split, key) for key in np.asarray(keys)]
        player = RandomTextPlayer(self.text, self.config, self.style.trial, seed, query)
        attempts = player.play(tasks, batch)
        self.raised_on_player = player.raised
        return attempts
