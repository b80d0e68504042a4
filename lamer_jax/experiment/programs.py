"""Turns a config into a model, a dialogue and the compiled programs."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import Split
from lamer_jax.config import Config, SamplingConfig
from lamer_jax.config.files import validated, with_chosen
from lamer_jax.config.scalars import scalars, with_scalars
from lamer_jax.distributed import hosts, mesh
from lamer_jax.errors import LamerError
from lamer_jax.experiment import hooks, jobs, limits
from lamer_jax.experiment.compiler import Compiler, Program, update_options
from lamer_jax.experiment.environments import Member, open_dialogue, open_members, playable
from lamer_jax.experiment.models import find_model
from lamer_jax.learn import old_policy
from lamer_jax.learn.advantages import value_targets
from lamer_jax.learn.gradient import Batch
from lamer_jax.learn.microbatch import Microbatching, Setup
from lamer_jax.learn.objective import Objective, reinforcement
from lamer_jax.learn.packing import count_microbatches
from lamer_jax.learn.update import TrainState, update
from lamer_jax.model import kernel_check
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.files import ModelFiles
from lamer_jax.model.kernel_choice import choose_kernels
from lamer_jax.model.weights import abstract_decoder
from lamer_jax.rollout import metrics
from lamer_jax.rollout.loop import Probe, rollout
from lamer_jax.rollout.progress import MemoryOverride
from lamer_jax.rollout.sizes import RolloutSizes
from lamer_jax.rollout.trials import Trials
from lamer_jax.sizing.choice import BatchShape, Sizes
from lamer_jax.sizing.job import Job
from lamer_jax.tasks import failures, seeds
from lamer_jax.text.bridge import name_hash
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.prompt import Memory

_MAX_BATCH_TOKENS = 2**30  # indices into a batch's tokens are int32
_FEW_LAYERS = 8
# What the environments of a run have in common.
_OF_THE_MODEL = (
    "source",
    "arch",
    "dtype",
    "hardware",
    "compiler",
    "follows_rate",
    "_shapes",
    "_job",
)


def shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, shapes)


def _on_host(arrays: Any) -> Any:
    is_there = all(isinstance(x, np.ndarray | np.generic) for x in jax.tree.leaves(arrays))
    return arrays if is_there else hosts.fetch(arrays)


class Experiment:
    """Checks all that can be checked without the weights. Programs compile on first use."""

    def __init__(
        self,
        config: Config,
        devices: Sequence[Any] | mesh.Imagined | None = None,
        shape_only: bool = False,
        layers: int | None = None,
        files: ModelFiles | None = None,
        memory: int | None = None,
        beside: "tuple[Experiment, Member] | None" = None,
    ) -> None:
        """`devices` default to all that JAX has, and `memory` to the bytes that each of them has.

        For `shape_only` and `files` see `find_model`. A model that is only a shape may be cut to
        its first `layers`, and keeps the mesh and the sizes of the whole. Of a config with several
        environments this is the first, and another shares the model of one that it is `beside`.
        """
        if beside:
            self.members: list[Member] = beside[0].members
        else:
            self._open(validated(config), shape_only, files)
        member = beside[1] if beside else self.members[0]
        self.name, self.config, self.environment, self.tasks, self.trains = member
        config, self.training = member.config, member.config.for_training()
        training, self.warnings = self.training, list[str]()
        self.optimizer = hooks.optimizer(config.optim)
        start = functools.partial(
            TrainState.start, keep_reference=config.loss.kl_weight > 0, optimizer=self.optimizer
        )
        if beside:
            for shared in _OF_THE_MODEL:
                setattr(self, shared, getattr(beside[0], shared))
        self.dialogue = open_dialogue(config, self.environment, self.source.vocabulary)
        self._check_sizes()
        if not beside:
            self.compiler = Compiler()
            self._place(devices or jax.devices(), memory, layers, start, runs=not shape_only)
            self.follows_rate = hooks.check_optimizer(self.optimizer, self._shapes.model.trained())
            if not self.follows_rate:
                self.warnings.append(
                    f"{config.optim.function} does not follow the rate that it is given at each "
                    "step. So it has no warm-up or decay, and train/learning_rate is null."
                )

        self.sizes = self.sizes_on(mesh.Shape(**self.hardware.mesh.shape))
        self.eval_batch = self.sizes.job.batches.evaluated

        placed, everywhere = shardings(self._shapes), self.hardware.everywhere
        self.start_state = jax.jit(start, out_shardings=placed, donate_argnums=0)
        self.jitted: dict[str, Any] = {  # shared with every experiment that is `varied` from it
            "train": jax.jit(self._train_rollout, static_argnames=("sizes", "probe")),
            "eval": jax.jit(self._eval_rollout, static_argnames=("sizes", "size")),
            "memory": jax.jit(self._eval_rollout_with_memory, static_argnames="sizes"),
            "written": jax.jit(self._written_rollout, static_argnames="sizes"),
            "measure": jax.jit(self._measure, static_argnames="lengths", out_shardings=everywhere),
            "learn": jax.jit(
                self._learn,
                static_argnames=("microbatching", "old_pass"),
                out_shardings=(placed, everywhere, everywhere),
                donate_argnums=1,
                compiler_options=update_options(self.hardware.platform),
            ),
        }
        self._bind()
        self._filter = hooks.group_filter(training.train)
        if shape_only or not self.trains:  # Devices that are not here may have no way to trace.
            return
        # Their faults should not wait for the first batch.
        if config.credit.advantage_function:
            self.warnings += hooks.advantage_warnings(config.credit, self.abstract_trials())
        if self._filter:
            jax.eval_shape(self._filter, self.abstract_trials())

    def _bind(self) -> None:
        """Gives the programs this config's values, and the present sizes."""
        seed, sizes, config = np.uint32(self.config.seed), self.sizes, self.config
        self.scalars = jax.tree.map(np.float32, scalars(self.training))
        self.train_rollout = self.program("the rollout", "train", seed, sizes=sizes.training)
        self.eval_rollout, self.eval_rollout_with_memory, self.written_rollout = (
            self.program("the evaluation", name, seed, sizes=sizes.evaluation)
            for name in ("eval", "memory", "written")
        )
        minibatches = config.train.epochs * config.train.trials // config.train.minibatch_trials
        feels_rounding = old_policy.feels_rounding(config.loss, config.sampling, self.dtype)
        self.learn = self.program(
            "the update, for {microbatching}",
            "learn",
            self.scalars,
            microbatching=sizes.longest_microbatch,  # which suits any batch
            old_pass=feels_rounding and minibatches > 1,
        )
        # Each layer's code takes 15 MB, and on a CPU that competes with the arrays.
        self.learn.keeps_one = self.hardware.platform == "cpu" and self.arch.layers > _FEW_LAYERS
        self.advantages = jax.jit(hooks.advantage_function(config.credit))

    def program(self, what: str, name: str, given: Any, **static: Any) -> Program:
        """Returns one of `jitted` as a `Program`."""
        what = f"{what} of {self.name}" if self.name and "{" not in what else what
        return Program(what, self.jitted[name], self.compiler, given, **static)

    def resize(self, sizes: Sizes) -> None:
        """Makes the programs use other sizes from now on."""
        self.sizes = sizes
        self._bind()

    def sizes_on(self, shape: mesh.Shape) -> Sizes:
        """Returns the sizes that this environment gets on a mesh of that shape."""
        config = self.config
        job = self._job(
            lengths=jobs.lengths(self.training, self.dialogue),
            batches=jobs.batches(config, shape.data * shape.fsdp),
            **shape._asdict(),
        )
        return Sizes(job, config.rollout, config.train)

    def microbatch_for(self, trials: Any) -> Microbatching:
        """Returns the microbatch that suits the real lengths of a batch.

        `trials` needs only `tokens`, `prompt_length` and `reply_length`.
        """
        if not self.sizes.follows_each_batch:
            return self.sizes.usual_microbatch
        fields = trials.tokens, trials.prompt_length, trials.reply_length
        found = self.jitted["measure"](*fields, lengths=self.sizes.microbatch_lengths)
        longest, microbatches = (np.asarray(x.addressable_data(0)) for x in found)
        return self.sizes.microbatch_for(BatchShape(int(longest), microbatches))

    def varied(self, member: Member, members: list[Member]) -> Self:
        """The same programs, for a config of the same `structure`."""
        other = copy.copy(self)
        other.members, other.config, other.tasks = members, member.config, member.tasks
        other.training = member.config.for_training()
        other.optimizer = self.optimizer._replace(config=member.config.optim)
        other._bind()
        return other

    def _open(self, config: Config, shape_only: bool, files: ModelFiles | None) -> None:
        """Finds the environments and the model. `whole` is the config with its limits measured."""
        members = open_members(config)
        hooks.check_loss(config.loss)
        if not shape_only:
            members = [playable(member) for member in members]
        self.source = find_model(members[0].config, members, shape_only, files)
        self.measured = measured = {m.name: limits.measure(m, self.source) for m in members}
        self.limit_notes = [n for each in members for n in limits.notes(each, measured[each.name])]
        self.whole = with_chosen(config, measured)
        if self.whole is not config:
            members = open_members(self.whole, members)
            members = members if shape_only else [playable(member) for member in members]
        self.members = members

    def _place(
        self,
        devices: Sequence[Any] | mesh.Imagined,
        memory: int | None,
        layers: int | None,
        start: Callable[[Decoder], TrainState],
        runs: bool,
    ) -> None:
        """Chooses the dtype, the kernels and the mesh, and places the state's shapes on that."""
        config, self.arch = self.training, self.source.arch
        device = devices if isinstance(devices, mesh.Imagined) else devices[0]
        self.dtype: str = config.model.dtype
        if self.dtype == "auto":
            self.dtype = "float32" if device.platform == "cpu" else "bfloat16"
        if self.dtype != "float32":
            self.source = self.source.with_adapter_apart()
            self.arch = self.source.arch
        wanted_kernels = config.model.attention, config.train.attention
        kernels = choose_kernels(device, self.arch, self.dtype, *wanted_kernels)
        if runs:
            kernels = kernel_check.checked(kernels, self.arch, self.dtype)

        state = jax.eval_shape(start, abstract_decoder(self.arch, self.dtype))
        self._job: Callable[..., Job] = functools.partial(
            Job,
            self.arch,
            self.dtype,
            jobs.weights(state),
            device=jobs.device(device, memory, self.dtype),
            kernels=kernels,
        )

        def cost(shape: mesh.Shape) -> tuple[float, float]:
            return self.sizes_on(shape).cost()

        trials = config.train.trials
        self.hardware = mesh.arrange(config.mesh, trials, self.arch, devices, kernels, cost)
        if layers is not None and layers < self.arch.layers:
            self.arch = dataclasses.replace(self.arch, layers=layers)
            self.source = dataclasses.replace(self.source, arch=self.arch)
            state = jax.eval_shape(start, abstract_decoder(self.arch, self.dtype))
        self._shapes = state.placed(self.hardware)

    def close(self) -> None:
        self.dialogue.close()

    def totals(self, trials: Trials, attempts: int) -> dict[str, float]:
        """`metrics.totals`, with the environment's own."""
        sums = metrics.totals(trials, attempts) | self.environment.totals(trials, attempts)
        return sums | metrics.own_totals(self.own_metrics(trials))

    def own_metrics(self, trials: Trials) -> dict[str, np.ndarray]:
        """`metrics.named`. Every process calls this alike, as each has met only some names."""
        if not trials.metrics.any():
            return {}
        met = hosts.gather(self.dialogue.metric_names())
        return metrics.named(trials, {name_hash(name): name for each in met for name in each})

    def review(
        self, trials: Trials, report: Callable[[list[str]], Any], alone: bool = True
    ) -> None:
        """Checks a batch before it is used. Every process calls this alike.

        It raises `Outgrown` if a limit that nobody has set has cut a text. It has `report` say why
        trials have failed, and stops the run if many have. The batch is not `alone` if others of
        the same evaluation have trials that did not fail, or may yet have.
        """
        causes = self.dialogue.take_failures()
        self.check_limits(trials)
        if not self.dialogue.can_fail:
            return
        failed = _on_host(trials.failed | trials.raised).any(-1)
        causes = [cause for each in hosts.gather(causes) for cause in each] if failed.any() else []
        if causes:  # If there are none, a policy has failed.
            report(causes)
            failures.check(causes, self.config.env, everything=alone and bool(failed.all()))

    def check_limits(self, trials: Trials) -> None:
        """Raises `Outgrown` if a limit that nobody has set was too small for these trials."""
        config, needed = self.config, dict[str, int]()
        if self.dialogue.can_fail:
            for key, tokens in (
                x for each in hosts.gather(self.dialogue.take_needs()) for x in each
            ):
                needed[key] = max(tokens, needed.get(key, 0))
        can_drop = self.dialogue.prompt.capacity == config.prompt.max_tokens
        if can_drop and config.is_unset("prompt.max_tokens"):
            dropped, kept = _on_host((trials.dropped_tokens, trials.prompt_length))
            if dropped.any():
                needed["prompt.max_tokens"] = int((dropped + kept).max())
        if config.trial.reflects and config.is_unset("prompt.remark_tokens"):
            cut, reflection = _on_host((trials.cut_history, trials.reflection))
            if (cut & reflection).any():
                needed["prompt.remark_tokens"] = config.prompt.remark_tokens + 1
        if needed:
            member = next(member for member in self.members if member.name == self.name)
            raise limits.outgrown(member, self.source, needed)

    def setup(self, objective: Objective, microbatching: Microbatching) -> Setup:
        grammar, train = self.dialogue.grammar, self.training.train
        return Setup(objective, grammar, train, self.hardware, microbatching)

    def initial_model(self) -> Decoder:
        return self.source.initial(self._shapes.model, seeds.key(self.config.seed, seeds.WEIGHTS))

    def abstract_state(self) -> TrainState:
        """Shapes, with their shardings."""
        return self._shapes

    def abstract_trials(self) -> Trials:
        """The shapes of a training batch. JAX keeps the trace, so only the first call is slow."""
        return self.train_rollout.eval_shape(self._shapes.model, 1)

    def traced(self, stage: str) -> list[Any]:
        """The programs of the "rollout" or the "update", traced on shapes alone."""
        model = self._shapes.model
        if stage == "update":
            trials = self.abstract_trials()
            where = self.hardware.by_task(self.config.train.tasks)
            trials = jax.tree.map(lambda x: x.update(sharding=where), trials)
            return [self.learn.trace(self._shapes, trials, 1)]
        programs = [self.train_rollout.trace(model, 1)] if self.trains else []
        larger = (
            self.eval_batch > self.config.train.trials or self.training.trial != self.config.trial
        )
        if larger or not self.trains:  # Otherwise it needs no more memory.
            programs.append(self.eval_rollout.trace(model, 1, 0))
        return programs

    def _train_rollout(
        self,
        seed: jax.Array,
        model: Decoder,
        step: jax.Array,
        *,
        sizes: RolloutSizes,
        probe: Probe | None = None,
    ) -> Trials:
        config = self.training
        tasks, trials = np.arange(config.train.tasks), np.arange(config.train.trials_per_task)
        task_keys = self.dialogue.task_keys(seeds.key(seed, seeds.TRAIN_TASKS, step), tasks)
        trial_keys = seeds.fold(
            seeds.fold(seeds.key(seed, seeds.TRAIN_TRIALS, step), tasks), trials
        )
        play = self._rollout(self.dialogue.shortened(config.trial), "train", config.sampling)
        return play(model, task_keys, trial_keys, sizes=sizes, probe=probe)[0]

    def _eval_rollout(
        self,
        seed: jax.Array,
        model: Decoder,
        step: jax.Array,
        first: jax.Array,
        *,
        sizes: RolloutSizes,
        size: int | None = None,
    ) -> Trials:
        return self._eval_rollout_with_memory(seed, model, step, first, sizes=sizes, size=size)[0]

    def _eval_rollout_with_memory(
        self,
        seed: jax.Array,
        model: Decoder,
        step: jax.Array,
        first: jax.Array,
        overrides: MemoryOverride | None = None,
        *,
        sizes: RolloutSizes,
        size: int | None = None,
    ) -> tuple[Trials, Memory | None]:
        """[size or eval_batch, 1] trials from number `first` on. Any seed has the same tasks."""
        config, numbers = self.config.eval, first + np.arange(size or self.eval_batch)
        tasks = numbers // config.trials_per_task
        task_keys = self.tasks.eval_keys(tasks)
        trial_keys = seeds.fold(seeds.key(seed, seeds.EVAL_TRIALS, step), numbers)[:, None]
        play = self._rollout(self.dialogue, config.split, config.sampling)
        return play(model, task_keys, trial_keys, sizes=sizes, overrides=overrides)

    def _written_rollout(
        self, seed: jax.Array, model: Decoder, step: jax.Array, start: Any, *, sizes: RolloutSizes
    ) -> Trials:
        """[replicas, 1] trials on one task, as `Environment.written` gives it."""
        numbers = np.arange(self.hardware.replicas)
        starts = jax.tree.map(lambda x: jnp.repeat(x[None], len(numbers), 0), start)
        trial_keys = seeds.fold(seeds.key(seed, seeds.EVAL_TRIALS, step), numbers)[:, None]
        config = self.config.eval
        play = self._rollout(self.dialogue.given_starts(), config.split, config.sampling)
        return play(model, starts, trial_keys, sizes=sizes)[0]

    def _rollout(self, dialogue: Dialogue, split: Split, sampling: SamplingConfig) -> Callable:
        return functools.partial(
            rollout,
            dialogue=dialogue,
            split=split,
            sampling=sampling,
            hardware=self.hardware,
        )

    def _measure(
        self,
        tokens: jax.Array,
        prompt_length: jax.Array,
        reply_length: jax.Array,
        lengths: tuple[int, ...],
    ) -> tuple[jax.Array, jax.Array]:
        fields = {"tokens": tokens, "prompt_length": prompt_length, "reply_length": reply_length}
        fields = jax.lax.with_sharding_constraint(fields, self.hardware.everywhere)
        steps = self.training.train.minibatch_trials * tokens.shape[2]
        fields = {name: x.reshape(-1, steps, *x.shape[3:]) for name, x in fields.items()}
        minibatches = Trials(**dict.fromkeys(Trials._fields) | fields)  # type: ignore[arg-type]
        count = functools.partial(count_microbatches, lengths=jnp.array(lengths))
        return (prompt_length + reply_length).max() - 1, jax.lax.map(count, minibatches)

    def _learn(
        self,
        given: dict[str, jax.Array],
        state: TrainState,
        trials: Trials,
        step: jax.Array,
        advantage: jax.Array | None = None,
        on_policy: jax.Array | bool = True,
        *,
        microbatching: Microbatching,
        old_pass: bool,
    ) -> tuple[TrainState, dict[str, jax.Array], jax.Array]:
        """Returns the new state, the metrics and the advantage. See `update`.

        An `advantage` that is given replaces the config's.
        """
        # Any replica may get any step to train on. Ids are small beside the weights.
        trials = jax.lax.with_sharding_constraint(trials, self.hardware.everywhere)
        config = with_scalars(self.training, given)
        if advantage is None:
            advantage = hooks.advantage_function(config.credit)(trials)
        targets = value_targets(trials, config.credit) if self.arch.value_head else None
        loss = hooks.loss_function(config.loss)
        setup = self.setup(reinforcement(loss, config.loss, config.sampling), microbatching)
        kept = None if self._filter is None else self._filter(trials)
        batch = Batch(trials, advantage, targets)
        optimizer = self.optimizer._replace(config=config.optim)
        return *update(state, batch, step, optimizer, setup, kept, on_policy, old_pass), advantage

    def _check_sizes(self) -> None:
        context, limit = self.dialogue.max_context, self.source.arch.max_positions
        if limit is not None and context > limit:
            raise LamerError(
                f"A prompt and its reply can reach {context} tokens, but the model takes {limit}. "
                "Lower prompt.max_tokens, reply.max_tokens or reply.reflection_tokens."
            )
        trained = self.training.train.trials * self.training.trial.max_steps
        evaluated = jobs.batches(self.config, replicas=1).evaluated * self.config.trial.max_steps
        tokens = max(trained, evaluated) * context
        if tokens > _MAX_BATCH_TOKENS:
            raise LamerError(
                f"A batch can hold {tokens:,} tokens, and the limit is {_MAX_BATCH_TOKENS:,}. "
                "Lower train.tasks, train.trials_per_task, trial.turns or the token limits."
            )
