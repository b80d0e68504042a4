"""The compiled programs that learn from the trials of one environment."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lamer_jax.algorithm import hooks
from lamer_jax.algorithm.programs import Program, shardings, update_options
from lamer_jax.config import SamplingConfig
from lamer_jax.config.scalars import LearningConfig, with_scalars
from lamer_jax.learn import differentiable, old_policy
from lamer_jax.learn.advantages import advantages, mean_over_copies, value_targets
from lamer_jax.learn.gradient import Batch, Stats
from lamer_jax.learn.microbatch import Microbatching, Setup
from lamer_jax.learn.objective import IMITATION, Objective, likelihood, reinforcement
from lamer_jax.learn.optimizer import Optimizer
from lamer_jax.learn.packing import count_microbatches
from lamer_jax.learn.update import TrainState, update, without_groups
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.kinds import alignment
from lamer_jax.model.sharding import Hardware
from lamer_jax.rollout.scripted import Examples
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.grammar import Grammar

Scalars = dict[str, Any]  # float32[]: see `config/scalars.py`


class UpdateSpec(NamedTuple):
    """All that the programs depend on, beside their arguments."""

    config: LearningConfig  # whose scalars are placeholders
    sampling: SamplingConfig  # in training
    grammar: Grammar
    arch: Architecture
    dtype: str
    hardware: Hardware
    keeps_reference: bool
    feels_rounding: bool  # see `old_policy.feels_rounding`
    user_programs: tuple[Any, ...]  # see `Findings.program`


class Updates:
    """The programs of the advantages, the loss and the update.

    `trials` are [tasks, trials, steps], and `scalars` the values that complete the spec's config.
    """

    def __init__(self, spec: UpdateSpec, shapes: TrainState) -> None:
        """`shapes` are those of the state, which follow from the spec."""
        self._spec = spec
        config, everywhere = spec.config, spec.hardware.everywhere
        self._loss_function = hooks.function("loss.function", config.loss.function)
        self._optimizer_function = hooks.function("optim.function", config.optim.function)
        self._advantage_function: Any = advantages
        if config.credit.advantage_function:
            entry = config.credit.advantage_function
            self._advantage_function = hooks.function("credit.advantage_function", entry)
        self._filter: Any = None
        if config.train.filter:
            self._filter = hooks.function("train.filter", config.train.filter)

        options = update_options(spec.hardware.platform)
        self.advantages = Program(self._advantages, out_shardings=everywhere)
        self.measure = Program(self._measure, ("lengths", "minibatch"), out_shardings=everywhere)
        self.log_probs = Program(self._log_probs, ("microbatching", "sampling"))
        self.loss = Program(self._loss, ("microbatching",), compiler_options=options)
        self.update = Program(
            self._update,
            ("microbatching",),
            out_shardings=(shardings(shapes), everywhere),
            donate_argnums=0,
            compiler_options=options,
        )
        self.imitate = Program(
            self._imitate,
            ("microbatching", "like"),
            out_shardings=(shardings(shapes._replace(reference=None)), everywhere),
            donate_argnums=0,
            compiler_options=options,
        )

    def setup(self, objective: Objective, microbatching: Microbatching) -> Setup:
        """Returns what the functions of `learn` need to know for an objective."""
        spec = self._spec
        return Setup(objective, spec.grammar, spec.config.train, spec.hardware, microbatching)

    def _advantages(self, trials: Trials, scalars: Scalars) -> jax.Array:
        config = with_scalars(self._spec.config, scalars)
        return self._advantage_function(self._gathered(trials), config.credit)

    def _measure(
        self, steps: Trials, *, lengths: tuple[int, ...], minibatch: int
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the fields of a `BatchShape`, for minibatches of that many trials."""
        size = minibatch * steps.tokens.shape[2]
        minibatches = jax.tree.map(
            lambda x: x.reshape(-1, size, *x.shape[3:]), self._gathered(steps)
        )
        count = functools.partial(
            count_microbatches, lengths=jnp.array(lengths), alignment=alignment(self._spec.arch)
        )
        longest = (steps.prompt_length + steps.reply_length).max() - 1
        return longest, jax.lax.map(count, minibatches)

    def _log_probs(
        self,
        params: Decoder,
        trials: Trials,
        *,
        microbatching: Microbatching,
        sampling: SamplingConfig,
    ) -> jax.Array:
        setup = self.setup(likelihood(sampling), microbatching)
        steps = _as_one_minibatch(self._gathered(trials))
        return differentiable.log_probs(setup, params, steps).reshape(trials.log_probs.shape)

    def _loss(
        self,
        params: Decoder,
        trials: Trials,
        advantages: jax.Array,
        scalars: Scalars,
        reference: Decoder | None,
        *,
        microbatching: Microbatching,
    ) -> tuple[jax.Array, Stats]:
        batch, kept = self._batch(trials, advantages, scalars)
        if kept is not None:
            batch = without_groups(batch, kept)

        def setup_for(scalars: Scalars) -> Setup:
            return self._reinforcement(scalars, microbatching)

        minibatch = _as_one_minibatch(batch)
        on_policy = self._is_on_policy(jax.lax.stop_gradient(params), trials)
        return differentiable.loss(setup_for, params, scalars, minibatch, reference, on_policy)

    def _update(
        self,
        state: TrainState,
        trials: Trials,
        advantages: jax.Array,
        scalars: Scalars,
        *,
        microbatching: Microbatching,
    ) -> tuple[TrainState, Stats]:
        batch, kept = self._batch(trials, advantages, scalars)
        config = with_scalars(self._spec.config, scalars)
        optimizer = Optimizer(config.optim, self._optimizer_function)
        setup = self._reinforcement(scalars, microbatching)
        tasks, per_task, _ = trials.reward.shape
        updates = config.train.epochs * tasks * per_task // config.train.minibatch_trials
        old_pass = self._spec.feels_rounding and updates > 1
        on_policy = self._is_on_policy(state.params, trials)
        return update(state, batch, optimizer, setup, kept, on_policy, old_pass)

    def _imitate(
        self,
        state: TrainState,
        examples: Examples,
        scalars: Scalars,
        *,
        microbatching: Microbatching,
        like: Trials,
    ) -> tuple[TrainState, Stats]:
        """The update, with the cross-entropy for its loss and a decay of its own.

        `like` are the shapes of a training batch.
        """
        config = with_scalars(self._spec.config, scalars)
        warm_start = config.train.warm_start
        schedule = {
            "learning_rate": warm_start.learning_rate or config.optim.learning_rate,
            "warmup_steps": 0,
            "decay_steps": warm_start.steps,
        }
        optimizer = Optimizer(config.optim.model_copy(update=schedule), self._optimizer_function)
        setup = self.setup(IMITATION, microbatching)
        setup = setup._replace(train=setup.train.model_copy(update={"epochs": 1}))
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
        trials = self._gathered(blank._replace(**examples._asdict()))
        return update(state, Batch(trials, advantage=blank.reward), optimizer, setup)

    def _batch(
        self, trials: Trials, advantages: jax.Array, scalars: Scalars
    ) -> tuple[Batch, jax.Array | None]:
        """Returns what is trained on, and bool[tasks]: the groups that any filter keeps."""
        config = with_scalars(self._spec.config, scalars)
        trials = self._gathered(trials)
        targets = value_targets(trials, config.credit) if self._spec.arch.value_head else None
        kept = None if self._filter is None else self._filter(trials, config.train)
        # A first attempt that trials share is trained on once, with its mean advantage.
        advantages = mean_over_copies(advantages.astype(jnp.float32), trials)
        return Batch(_without_copies(trials), advantages, targets), kept

    def _reinforcement(self, scalars: Scalars, microbatching: Microbatching) -> Setup:
        config = with_scalars(self._spec.config, scalars).loss
        objective = reinforcement(
            lambda tokens: self._loss_function(tokens, config), config, self._spec.sampling
        )
        return self.setup(objective, microbatching)

    def _is_on_policy(self, params: Decoder, trials: Trials) -> jax.Array:
        return old_policy.is_on_policy(params, self._gathered(trials), self._spec.hardware.kernels)

    def _gathered(self, trials: Trials) -> Trials:
        """Any replica may get any step to train on. Ids are small beside the weights."""
        return jax.lax.with_sharding_constraint(trials, self._spec.hardware.everywhere)


def _without_copies(trials: Trials) -> Trials:
    """Returns the trials with each copy of a shared step made an unused one."""
    return trials._replace(
        prompt_length=jnp.where(trials.is_copy, 0, trials.prompt_length),
        reply_length=jnp.where(trials.is_copy, 0, trials.reply_length),
    )


def _as_one_minibatch(batch: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), batch)
