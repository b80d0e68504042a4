"""The environments of an algorithm, each bound to the model's vocabulary, devices and programs."""

import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from lamer_jax.algorithm.environments import Member
from lamer_jax.algorithm.placement import PlacedModel
from lamer_jax.algorithm.programs import Call, Runner, is_traced
from lamer_jax.algorithm.rollouts import Rollouts
from lamer_jax.algorithm.updates import Scalars, Updates
from lamer_jax.config import Config, mix
from lamer_jax.learn.microbatch import Microbatching
from lamer_jax.learn.update import TrainState
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.progress import MemoryOverride
from lamer_jax.rollout.trials import Trials
from lamer_jax.sizing.choice import BatchShape, Sizes
from lamer_jax.tasks import seeds
from lamer_jax.tasks.environment import Environment
from lamer_jax.tasks.identities import Tasks
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.writer import Attempt


@dataclasses.dataclass(eq=False)
class BoundEnvironment:
    """One environment of an algorithm. Its first five fields are those of `Member`."""

    name: str
    config: Config
    game: Environment
    tasks: Tasks
    trains: bool
    model: PlacedModel
    dialogue: Dialogue
    sizes: Sizes  # They are replaced by smaller ones when a device runs out of memory.
    runner: Runner
    rollouts: Rollouts
    updates: Updates = dataclasses.field(init=False)  # It follows the hooks' checks of a batch.
    scalars: Scalars = dataclasses.field(init=False)
    warned_of: set[str] = dataclasses.field(default_factory=set)  # see `reply_checks.py`

    def __post_init__(self) -> None:
        self.close = weakref.finalize(self, self.dialogue.close)  # It runs only once.

    @property
    def member(self) -> Member:
        """What is known of this environment without the model."""
        return Member(self.name, self.config, self.game, self.tasks, self.trains)

    @property
    def eval_batch(self) -> int:
        """How many trials an evaluation plays at a time."""
        return self.sizes.job.batches.evaluated

    def rollout_call(self, params: Decoder, key: jax.Array, step: Any) -> Call:
        """Returns the call that plays a step's training batch."""
        inputs = params, key, as_int32(step), self.dialogue.host
        what = mix.named("the rollout", self.name)
        return self.rollouts.training.call(what, *inputs, sizes=self.sizes.training)

    def evaluation_call(
        self,
        params: Decoder,
        key: jax.Array,
        step: Any,
        first: Any,
        overrides: MemoryOverride | None = None,
        count: int | None = None,
    ) -> Call:
        """Returns the call that plays [count or eval_batch, 1, steps] of an evaluation.

        It begins at the trial number `first`. Its result is a pair: the trials, and with
        `overrides` each trial's own attempts.
        """
        inputs = params, key, as_int32(step), as_int32(first), overrides, self.dialogue.host
        return self.rollouts.evaluation.call(
            mix.named("the evaluation", self.name),
            *inputs,
            sizes=self.sizes.evaluation,
            count=count or self.eval_batch,
        )

    def play_evaluation(self, *args: Any, **options: Any) -> tuple[Trials, Attempt | None]:
        """Returns the result of `evaluation_call`."""
        return self.runner.run(self.evaluation_call(*args, **options))

    def advantages_call(self, trials: Trials) -> Call:
        """Returns the call that computes a batch's advantages."""
        return self.updates.advantages.call(None, trials, self.scalars)

    def update_call(
        self, state: TrainState, trials: Trials, advantages: Any, microbatching: Microbatching
    ) -> Call:
        """Returns the call that trains on a batch. It gives up the arrays of `state`."""
        inputs = state, trials, advantages, self.scalars
        what = f"the update, for {microbatching}"
        return self.updates.update.call(what, *inputs, microbatching=microbatching)

    def trial_shapes(self) -> Trials:
        """Returns the shapes of a training batch. JAX keeps the trace for the real rollout."""
        return self.rollout_call(self.model.shapes.params, seeds.root(0), 0).trace().out_info

    def batch_shapes(self) -> tuple[Trials, Any]:
        """Returns the shapes of a training batch and of its advantages, with their shardings."""
        hardware = self.model.hardware
        where = hardware.by_task(self.config.train.tasks)
        trials = jax.tree.map(lambda x: x.update(sharding=where), self.trial_shapes())
        return trials, trials.reward.update(sharding=hardware.everywhere)

    def microbatching_for(self, trials: Any, minibatch: int | None = None) -> Microbatching:
        """Returns the microbatch that suits the real lengths of a batch, if those are known.

        `trials` needs only `tokens`, `prompt_length` and `reply_length`. `minibatch` is the number
        of trials that are packed together, and by default that of an update.
        """
        sizes = self.sizes
        if trials.tokens.shape[-1] > self.dialogue.max_context:  # It has longer prompts of its own.
            return sizes.holding(trials.tokens.shape[-1])
        if is_traced(trials):
            return sizes.longest_microbatch
        if not sizes.follows_each_batch:
            return sizes.usual_microbatch
        call = self.updates.measure.call(
            None,
            Trials.only(trials, "tokens", "prompt_length", "reply_length"),
            lengths=sizes.microbatch_lengths,
            minibatch=minibatch or sizes.job.batches.minibatch_trials,
        )
        measured = self.runner.run(call)
        if is_traced(measured):  # Under `jit`, even constants give tracers.
            return sizes.longest_microbatch
        longest, microbatches = (np.asarray(x.addressable_data(0)) for x in measured)
        return sizes.microbatch_for(BatchShape(int(longest), microbatches))


class Environments(Sequence[BoundEnvironment]):
    """The list of an algorithm's environments. Those that train come first, and then the suites.

    A step trains on one of them, so no shape ever changes within a step.
    """

    def __init__(self, config: Config, environments: Sequence[BoundEnvironment]) -> None:
        self._by_name = {env.name: env for env in environments}
        self._schedule = mix.Schedule(config.trained_entries)
        self.names = list(self._by_name)
        self.members = [env.member for env in environments]
        self.trained = [env for env in environments if env.trains]

    def __len__(self) -> int:
        return len(self._by_name)

    def __iter__(self) -> Iterator[BoundEnvironment]:
        return iter(self._by_name.values())

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def at(self, step: int) -> BoundEnvironment:
        """Returns the environment that a step trains on. Steps count from 1."""
        return self._by_name[self._schedule(step)]

    def named(self, name: str | None) -> BoundEnvironment:
        """Returns the environment that a user has asked for, or the first one for None."""
        return self._by_name[mix.choose(self.names, name)]


def as_int32(number: Any) -> Any:
    """Gives a step the one type that programs are compiled for."""
    return number.astype(np.int32) if isinstance(number, jax.Array) else np.int32(number)
