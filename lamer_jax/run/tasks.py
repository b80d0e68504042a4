"""Which tasks a run meets. They follow from its seed, so they can be listed again at any time."""

import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import Split
from envs_jax.splits import mix
from lamer_jax.config import Config
from lamer_jax.run import seeds
from lamer_jax.text import game_dialogue, host_dialogue
from lamer_jax.text.game import TextGame
from lamer_jax.text.host_game import HostGame

_AT_ONCE = 256
_SALTS = np.array([[0x9E3779B9], [0x7F4A7C15]], np.uint32)


class Tasks:
    """Gives tasks as uint64 ids, which are equal for tasks that a split would keep together."""

    def __init__(self, config: Config, text: TextGame | HostGame) -> None:
        self.config, self.text = config, text
        self._keys = (host_dialogue if isinstance(text, HostGame) else game_dialogue).task_keys
        self._hashes = jax.jit(self._hashes_of_layouts, static_argnums=1)
        self._batches: list[np.ndarray] = []

    @staticmethod
    def id(task: int) -> int:
        """Of a text environment's task, whose number may be negative or too large."""
        return int.from_bytes(hashlib.blake2b(b"%d" % task, digest_size=8).digest())

    @functools.cached_property
    def evaluated(self) -> np.ndarray:
        """The task of each trial of an evaluation."""
        settings, key = self.config.eval, seeds.eval_tasks_key(self.config)
        size = min(_AT_ONCE, settings.tasks)
        ids = [
            self._ids(self._keys(key, first + np.arange(size)), settings.split)
            for first in range(0, settings.tasks, size)
        ]
        return np.concatenate(ids)[: settings.tasks].repeat(settings.trials_per_task)

    def trained(self, step: int) -> np.ndarray:
        """Those of the batches up to `step`, and of a scripted player's warm start."""
        numbers = np.arange(self.config.train.tasks)
        # One batch ahead, so that step 0 compiles all that later steps need.
        for number in range(len(self._batches) + 1, step + 2):
            key = seeds.key(self.config.seed, seeds.TRAIN_TASKS, number)
            self._batches.append(self._ids(self._keys(key, numbers), "train"))
        return np.concatenate([self._demonstrated, *self._batches[:step]])

    def in_training_split(self) -> np.ndarray | None:
        """Those of the split that training draws from, if they are listed."""
        if isinstance(self.text, HostGame) and len(tasks := self.text.tasks("train")) <= 2**22:
            return np.array([self.id(task) for task in tasks], np.uint64)
        return None

    @functools.cached_property
    def _demonstrated(self) -> np.ndarray:
        config = self.config.for_training()
        steps = range(1, config.warm_steps + 1) if config.train.warm_start.player else ()
        ids = [self._ids(seeds.warm_start_keys(config, step)[0], "train") for step in steps]
        return np.concatenate([np.zeros(0, np.uint64), *ids])

    def _ids(self, keys: jax.Array, split: Split) -> np.ndarray:
        if isinstance(text := self.text, HostGame):
            return np.array([self.id(text.task(split, key)) for key in np.asarray(keys)], np.uint64)
        return np.ascontiguousarray(self._hashes(keys, split)).view(np.uint64)[:, 0]

    def _hashes_of_layouts(self, keys: jax.Array, split: Split) -> jax.Array:
        """uint32[tasks, 2]"""
        text = self.text
        assert not isinstance(text, HostGame)
        codes = jax.vmap(lambda key: text.layout(text.game.reset(key, split)))(keys)[:, None]
        return jnp.where(codes != 0, mix(codes + _SALTS), 0).sum(-1)
