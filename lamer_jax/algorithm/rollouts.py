"""The compiled rollouts of one environment: which tasks and keys each kind of batch gets."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import Split
from lamer_jax.algorithm.programs import Program
from lamer_jax.config import EvalConfig, SamplingConfig, TrialConfig
from lamer_jax.learn.old_policy import with_policy_hash
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.sharding import Hardware
from lamer_jax.rollout.loop import ReplyLimit, rollout
from lamer_jax.rollout.progress import MemoryOverride
from lamer_jax.rollout.scripted import Examples, Script
from lamer_jax.rollout.sizes import RolloutSizes
from lamer_jax.rollout.trials import Trials
from lamer_jax.tasks import seeds
from lamer_jax.tasks.environment import Environment
from lamer_jax.tasks.identities import EvaluationTasks
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.game_dialogue import GameDialogue
from lamer_jax.text.writer import Attempt


class RolloutSpec(NamedTuple):
    """All that the rollouts depend on, beside their arguments."""

    game: Environment
    dialogue: Dialogue
    hardware: Hardware
    number: int  # of the environment in its run
    trial: TrialConfig  # in training
    batch: tuple[int, int]  # the tasks of a training batch, and the trials of each
    sampling: SamplingConfig  # in training
    eval: EvalConfig


class Rollouts:
    """The programs that play trials. Each takes the run's root key and a step.

    `host` is the `Dialogue.host` of the run that calls, as several may share these programs.
    """

    def __init__(self, spec: RolloutSpec) -> None:
        self._spec = spec
        self._eval_tasks = EvaluationTasks(spec.game, spec.eval)
        self.training = Program(self._training, static=("sizes", "reply_limit"))
        self.evaluation = Program(self._evaluation, static=("sizes", "count"))
        self.from_start = Program(self._from_start, static=("sizes",))
        self.demonstration = Program(
            self._demonstration,
            static=("player", "later_turns"),
            out_shardings=spec.hardware.everywhere,
        )

    def script(self, player: str) -> Script:
        """Returns a scripted player's trial in training, or raises an error if it has none."""
        game, dialogue = self._spec.game, self._spec.dialogue.for_training(self._spec.trial)
        return Script(cast(GameDialogue, dialogue), game.player(player), game.moves_per_turn)

    def _training(
        self,
        params: Decoder,
        key: jax.Array,
        step: jax.Array,
        host: Any = None,
        *,
        sizes: RolloutSizes,
        reply_limit: ReplyLimit | None = None,
    ) -> Trials:
        """Returns the [tasks, trials, steps] of a training batch."""
        spec = self._spec
        tasks, trials = map(np.arange, spec.batch)
        task_keys = spec.dialogue.task_keys(seeds.derive(key, seeds.TRAIN_TASKS, step), tasks)
        group_keys = seeds.fold(seeds.derive(key, seeds.TRAIN_TRIALS, step), tasks)
        play = self._play(spec.dialogue.for_training(spec.trial), host, "train", spec.sampling)
        played, _ = play(
            params, task_keys, seeds.fold(group_keys, trials), sizes=sizes, reply_limit=reply_limit
        )
        return with_policy_hash(params, played, spec.hardware.kernels)

    def _evaluation(
        self,
        params: Decoder,
        key: jax.Array,
        step: jax.Array,
        first: jax.Array,
        overrides: MemoryOverride | None,
        host: Any = None,
        *,
        sizes: RolloutSizes,
        count: int,
    ) -> tuple[Trials, Attempt | None]:
        """Returns [count, 1, steps] of an evaluation, from its trial number `first` on.

        Every key has the same tasks. With `overrides` it also returns each trial's own attempts.
        """
        config = self._spec.eval
        numbers = first + np.arange(count)
        task_keys = self._eval_tasks.eval_keys(numbers // config.trials_per_task)
        trial_keys = seeds.fold(seeds.derive(key, seeds.EVAL_TRIALS, step), numbers)[:, None]
        play = self._play(self._spec.dialogue, host, config.split, config.sampling)
        return play(params, task_keys, trial_keys, sizes=sizes, overrides=overrides)

    def _from_start(
        self,
        params: Decoder,
        key: jax.Array,
        step: jax.Array,
        start: Any,
        host: Any,
        *,
        sizes: RolloutSizes,
    ) -> Trials:
        """Returns [replicas, 1, steps] on one task, as `Environment.written` gives it."""
        config = self._spec.eval
        numbers = np.arange(self._spec.hardware.replicas)
        starts = jax.tree.map(lambda x: jnp.repeat(x[None], len(numbers), 0), start)
        trial_keys = seeds.fold(seeds.derive(key, seeds.EVAL_TRIALS, step), numbers)[:, None]
        play = self._play(self._spec.dialogue.given_starts(), host, config.split, config.sampling)
        return play(params, starts, trial_keys, sizes=sizes)[0]

    def _demonstration(
        self, key: jax.Array, step: jax.Array, *, player: str, later_turns: bool
    ) -> Examples:
        """Returns a scripted player's batch. As no group is compared, each trial has its task."""
        tasks, trials = self._spec.batch
        task_keys, trial_keys = seeds.warm_start_keys(key, step, tasks * trials)
        starts = self._spec.dialogue.prepare(task_keys, "train")
        demonstrate = functools.partial(self.script(player).demonstrate, later_turns=later_turns)
        examples = jax.vmap(demonstrate)(starts, trial_keys)
        return jax.tree.map(lambda x: x.reshape(tasks, trials, *x.shape[1:]), examples)

    def _play(
        self, dialogue: Dialogue, host: Any, split: Split, sampling: SamplingConfig
    ) -> Callable:
        return functools.partial(
            rollout,
            dialogue=dialogue.served_by(host),
            split=split,
            sampling=sampling,
            hardware=self._spec.hardware,
            environment=self._spec.number,
        )
