"""Turns a config into a model, a dialogue and the compiled programs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from envs_jax import Split
from lamer_jax.config import Config, SamplingConfig
from lamer_jax.errors import LamerError
from lamer_jax.learn.advantages import advantages
from lamer_jax.learn.update import Learner, update
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.weights import abstract_decoder
from lamer_jax.rollout.loop import Probe, rollout
from lamer_jax.rollout.trials import Trials
from lamer_jax.run import games, mesh, metrics
from lamer_jax.run.models import find_model
from lamer_jax.text.host_dialogue import HostDialogue

# Every key is folded from a seed, one of these streams, and then (step, task, trial).
_WEIGHTS, _TRAIN_TASKS, _TRAIN_TRIALS, _EVAL_TASKS, _EVAL_TRIALS = range(5)
_MAX_BATCH_TOKENS = 2**30  # indices into a batch's tokens are int32


class Experiment:
    """Checks all that can be checked without the weights. Programs compile on first use."""

    def __init__(
        self,
        config: Config,
        devices: Sequence[Any] | mesh.Imagined | None = None,
        shape_only: bool = False,
    ) -> None:
        """`devices` default to all that JAX has. For `shape_only` see `find_model`."""
        self.config = config
        text = games.text_game(config)
        if not shape_only:
            games.check_data(config, text)
        self.source = find_model(config, text, shape_only)
        self.arch = self.source.arch
        self.dialogue = games.dialogue(config, text, self.source.vocabulary)

        devices = devices or jax.devices()
        platform = (devices if isinstance(devices, mesh.Imagined) else devices[0]).platform
        self.dtype: str = config.model.dtype
        if self.dtype == "auto":
            self.dtype = "float32" if platform == "cpu" else "bfloat16"
        shapes = jax.eval_shape(Learner.start, abstract_decoder(self.arch, self.dtype))
        self.hardware = mesh.arrange(config, shapes.model, devices)
        self._shapes = self.hardware.placed(shapes)

        replicas = self.hardware.replicas
        wanted = min(config.eval.tasks, max(config.train.trials, config.rollout.lanes * replicas))
        self.eval_batch = wanted + -wanted % replicas
        self.largest_batch = max(config.train.trials, self.eval_batch)
        self._check_sizes()

        placed, everywhere = self.hardware.shardings(shapes), self.hardware.everywhere
        self.start_learner = jax.jit(Learner.start, out_shardings=placed, donate_argnums=0)
        self.train_rollout = jax.jit(self._train_rollout, static_argnames="probe")
        self.eval_rollout = jax.jit(self._eval_rollout)
        self.learn = jax.jit(
            self._learn, out_shardings=(placed, everywhere, everywhere), donate_argnums=0
        )

    def digests(self) -> dict[str, str]:
        """Of what decides a run's meaning but is not in its config."""
        return games.digests(self.dialogue.text) | self.source.digests()

    def close(self) -> None:
        """Ends a text environment's workers."""
        if isinstance(self.dialogue, HostDialogue):
            self.dialogue.bridge.close()

    def totals(self, trials: Trials) -> dict[str, float]:
        """`metrics.totals`, with those of a text environment."""
        attempts, sums = self.config.trial.attempts, {}
        if isinstance(self.dialogue, HostDialogue):
            env = self.dialogue.text.env
            sums = metrics.host_totals(trials, attempts, env.kinds, env.scored)
        return metrics.totals(trials, attempts) | sums

    def initial_model(self) -> Decoder:
        return self.source.initial(self._shapes.model, _key(self.config.seed, _WEIGHTS))

    def abstract_learner(self) -> Learner:
        """Shapes, with their shardings."""
        return self._shapes

    def traced(self, stage: str) -> list[Any]:
        """The programs of the "rollout" or the "update", traced on shapes alone."""
        model = self._shapes.model
        if stage == "update":
            trials = self.train_rollout.eval_shape(model, 1)
            where = self.hardware.by_task(self.config.train.tasks)
            trials = trials._make(x.update(sharding=where) for x in trials)
            return [self.learn.trace(self._shapes, trials, 1)]
        programs = [self.train_rollout.trace(model, 1)]
        if self.eval_batch > self.config.train.trials:  # Otherwise it needs no more memory.
            programs.append(self.eval_rollout.trace(model, 1, 0))
        return programs

    def _train_rollout(self, model: Decoder, step: jax.Array, probe: Probe | None = None) -> Trials:
        config = self.config
        tasks, trials = np.arange(config.train.tasks), np.arange(config.train.trials_per_task)
        task_keys = self.dialogue.task_keys(_key(config.seed, _TRAIN_TASKS, step), tasks)
        trial_keys = _fold(_fold(_key(config.seed, _TRAIN_TRIALS, step), tasks), trials)
        return self._rollout("train", config.sampling)(model, task_keys, trial_keys, probe=probe)

    def _eval_rollout(self, model: Decoder, step: jax.Array, first_task: jax.Array) -> Trials:
        """One trial on each of `eval_batch` tasks, which are the same for every seed and step."""
        config = self.config
        tasks = first_task + np.arange(self.eval_batch)
        task_keys = self.dialogue.task_keys(_key(config.eval.task_seed, _EVAL_TASKS), tasks)
        trial_keys = _fold(_key(config.seed, _EVAL_TRIALS, step), tasks)[:, None]
        return self._rollout(config.eval.split, config.eval.sampling)(model, task_keys, trial_keys)

    def _rollout(self, split: Split, sampling: SamplingConfig) -> Callable[..., Trials]:
        return functools.partial(
            rollout,
            dialogue=self.dialogue,
            split=split,
            sampling=sampling,
            config=self.config.rollout,
            hardware=self.hardware,
        )

    def _learn(
        self, learner: Learner, trials: Trials, step: jax.Array
    ) -> tuple[Learner, dict[str, jax.Array], jax.Array]:
        # Any replica may get any step to train on. Ids are small beside the weights.
        trials = jax.lax.with_sharding_constraint(trials, self.hardware.everywhere)
        advantage = advantages(trials, self.config.credit)
        learner, metrics = update(
            learner,
            trials,
            advantage,
            step,
            grammar=self.dialogue.grammar,
            config=self.config,
            hardware=self.hardware,
        )
        return learner, metrics, advantage

    def _check_sizes(self) -> None:
        context, limit = self.dialogue.max_context, self.arch.max_positions
        if limit is not None and context > limit:
            raise LamerError(
                f"A prompt and its reply can reach {context} tokens, but the model takes {limit}. "
                "Lower prompt.max_tokens, reply.max_tokens or reply.reflection_tokens."
            )
        tokens = self.largest_batch * self.config.trial.max_steps * context
        if tokens > _MAX_BATCH_TOKENS:
            raise LamerError(
                f"A batch can hold {tokens:,} tokens, and the limit is {_MAX_BATCH_TOKENS:,}. "
                "Lower train.tasks, train.trials_per_task, trial.turns or the token limits."
            )


def _key(seed: int, *path: int | jax.Array) -> jax.Array:
    return functools.reduce(jax.random.fold_in, path, jax.random.key(np.uint32(seed)))


def _fold(keys: jax.Array, numbers: np.ndarray | jax.Array) -> jax.Array:
    """Adds an axis to `keys`, with a key for each number."""
    fold = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))
    return fold(keys.ravel(), numbers).reshape(*keys.shape, len(numbers))
