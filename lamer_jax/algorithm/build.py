"""Builds an `Algorithm` from a config. It checks all that can be checked without the weights."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lamer_jax.algorithm import hooks, jobs, limits
from lamer_jax.algorithm.bound import BoundEnvironment, Environments
from lamer_jax.algorithm.core import Algorithm
from lamer_jax.algorithm.environments import (
    Member,
    open_dialogue,
    open_members,
    playable,
    replaced,
)
from lamer_jax.algorithm.hook_checks import Findings
from lamer_jax.algorithm.models import ModelSource, find_model, stand_in_model
from lamer_jax.algorithm.placement import Devices, PlacedModel, place
from lamer_jax.algorithm.programs import Program, Runner, shardings
from lamer_jax.algorithm.rollouts import Rollouts, RolloutSpec
from lamer_jax.algorithm.sharing import Parts
from lamer_jax.algorithm.updates import Updates, UpdateSpec
from lamer_jax.config import Config, EvalConfig
from lamer_jax.config.hooks import is_users
from lamer_jax.config.loading import load_config
from lamer_jax.config.overrides import environments, validated, with_chosen
from lamer_jax.config.scalars import LearningConfig, scalars
from lamer_jax.distributed import backends, hosts
from lamer_jax.errors import LamerError
from lamer_jax.learn import old_policy
from lamer_jax.learn.optimizer import Optimizer
from lamer_jax.learn.update import TrainState
from lamer_jax.model.files import ModelFiles
from lamer_jax.sizing import devices as device_facts
from lamer_jax.tasks.environment import Environment
from lamer_jax.tasks.plugins import unknown_digest
from lamer_jax.tasks.table import environment_class
from lamer_jax.text.dialogue import Dialogue

_MAX_BATCH_TOKENS = 2**30  # indices into a batch's tokens are int32
_ON_A_BATCH = ("credit.advantage_function", "train.filter")  # the hooks that take `Trials`


def build(config: Config | str | os.PathLike, devices: Sequence[Any] | None = None) -> Algorithm:
    """Returns the `Algorithm` for a config, which holds the pure functions of training.

    `config` is a `Config`, the name of a preset, or the path of a YAML file. `devices` defaults to
    all of JAX's devices. Building reads no weights and opens no workdir.

    Each function compiles on its first call. Two configs share their compiled programs if they
    differ only in the seed, or in numbers such as the learning rate and the discounts.
    """
    config = config if isinstance(config, Config) else load_config(config)
    backends.start()
    algorithm = assemble(config, devices, memory=common_memory())
    for warning in algorithm.warnings:
        warnings.warn(warning.removeprefix("Warning: "), stacklevel=2)
    return algorithm


def common_memory() -> int:
    """Returns the bytes of the smallest device of any process. All choose sizes by that."""
    return min(hosts.gather(device_facts.capacity(jax.local_devices()[0])))


def assemble(
    config: Config,
    devices: Devices | None = None,
    memory: int | None = None,
    files: ModelFiles | None = None,
    shape_only: bool = False,
    layers: int | None = None,
    stand_in: bool = False,
) -> Algorithm:
    """Does what `build` does, with the options that the application needs.

    Args:
        config: The whole config.
        devices: Real or imagined ones. They default to all that JAX has.
        memory: The bytes that each device has, in place of its own figure.
        files: A run's copy of its model's config and tokenizer. See `find_model`.
        shape_only: The programs are only to be traced, so no data and no hub is needed.
        layers: Cuts a model that is only a shape. It keeps the mesh and the sizes of the whole.
        stand_in: No model will play, and a vocabulary of bytes stands in for its tokenizer.
    """
    config = validated(config)
    if not shape_only:
        for own in environments(config).values():
            environment_class(own.env).check_backends()
    members = open_members(config)
    loss = hooks.try_out("loss.function", config.loss)
    if not shape_only:
        members = [playable(member) for member in members]
    if stand_in:
        source = stand_in_model(config, members)
    else:
        source = find_model(config, members, shape_only, files)
    config, members, notes = _with_measured_limits(config, members, source, shape_only)

    parts = Parts(shares=not shape_only)
    joined = [_join(member, source, parts, shape_only) for member in members]
    optimizer = Optimizer(config.optim, hooks.function("optim.function", config.optim.function))
    dialogue, _ = joined[0]
    placement = devices or jax.devices(), memory, shape_only, layers
    model = place(members[0].config, source, dialogue, optimizer, *placement)
    optim = hooks.try_out("optim.function", config.optim, model.shapes.params.trained())

    runner, bound, findings = Runner(), [], [optim]
    for index, member in enumerate(members):
        env = _bind(member, index, *joined[index], model, runner, parts)
        on_a_batch = _try_on_a_batch(env, can_trace=member.trains and not shape_only)
        _add_updates(env, [loss, optim, *on_a_batch], parts)
        bound.append(env)
        findings += on_a_batch

    start = _start_program(config, model, optimizer, optim, parts)
    parts.keep()
    rebuild = functools.partial(assemble, devices=devices, memory=memory, files=files)
    return Algorithm(
        config,
        model,
        Environments(config, bound),
        runner,
        start,
        rebuild,
        parts,
        follows_rate=optim.follows_rate,
        notes=notes,
        warnings=list(dict.fromkeys(text for each in findings for text in each.warnings)),
    )


def _with_measured_limits(
    config: Config, members: list[Member], source: ModelSource, shape_only: bool
) -> tuple[Config, list[Member], list[str]]:
    """Returns the config and the members with values for the open limits, and notes on those."""
    measured = {member.name: limits.measure(member, source) for member in members}
    notes = [note for member in members for note in limits.notes(member, measured[member.name])]
    if any(measured.values()):
        config = with_chosen(config, measured)
        members = open_members(config, known=members)
        if not shape_only:
            members = [playable(member) for member in members]
    return config, members, notes


@dataclasses.dataclass
class _Traced:
    """The game and the dialogue that shared programs are traced with."""

    game: Environment
    dialogue: Dialogue


def _join(
    member: Member, source: ModelSource, parts: Parts, shape_only: bool
) -> tuple[Dialogue, _Traced]:
    """Returns a member's own dialogue, and what its programs are traced with.

    The latter may be an earlier algorithm's. A text environment keeps its own data and workers.
    """
    config, game, key = member.config, member.game, None
    if not shape_only:
        settings = config.prompt, config.reply, config.eval.tasks, config.unset
        key = member.name, game.identity(), source.vocabulary_identity(), settings
    traced = parts.get(key, lambda: _Traced(game, open_dialogue(config, game, source.vocabulary)))
    _check_sizes(config, traced.dialogue, source)
    if shape_only:
        return traced.dialogue, traced
    return traced.dialogue.twin(game.text), traced


def _bind(
    member: Member,
    index: int,
    dialogue: Dialogue,
    traced: _Traced,
    model: PlacedModel,
    runner: Runner,
    parts: Parts,
) -> BoundEnvironment:
    config, training = member.config, member.config.for_training()
    not_compiled = {key: EvalConfig.model_fields[key].default for key in ("every", "suites")}
    spec = RolloutSpec(
        traced.game,
        traced.dialogue,
        model.hardware,
        index,
        training.trial,
        (training.train.tasks, training.train.trials_per_task),
        config.sampling,
        config.eval.model_copy(update=not_compiled),
    )
    replicas = model.hardware.replicas
    if member.trains and training.trial.branches and training.train.tasks % replicas:
        raise LamerError(
            "With trial.shared_first_attempt, all trials of a task run on one data-parallel "
            f"replica, and there are {replicas} replicas. Set train.tasks, which is "
            f"{training.train.tasks}, to a multiple of {replicas}."
        )
    rollouts = parts.get(spec, lambda: Rollouts(spec))
    sizes = model.sizes(config, dialogue)
    if dialogue is traced.dialogue:  # A game in JAX has no state, and its own programs serve again.
        member = replaced(member, config, traced.game)
    return BoundEnvironment(*member, model, dialogue, sizes, runner, rollouts)


def _try_on_a_batch(env: BoundEnvironment, can_trace: bool) -> list[Findings]:
    """Devices that are not here may have no way to trace a rollout."""
    config, findings = env.config.for_training(), []
    for key in _ON_A_BATCH:
        if not is_users(key, config.get(key)):
            continue
        if can_trace:
            section = config.get(key.partition(".")[0])
            findings.append(hooks.try_out(key, section, env.trial_shapes()))
        else:
            findings.append(Findings(program=unknown_digest()))
    return findings


def _add_updates(env: BoundEnvironment, findings: list[Findings], parts: Parts) -> None:
    config, model = env.config.for_training(), env.model
    spec = UpdateSpec(
        LearningConfig.of(config),
        config.sampling,
        env.dialogue.grammar,
        model.arch,
        model.dtype,
        model.hardware,
        keeps_reference=model.shapes.reference is not None,
        feels_rounding=old_policy.feels_rounding(config.loss, config.sampling, model.dtype),
        user_programs=tuple(each.program for each in findings),
    )
    env.updates = parts.get(spec, lambda: Updates(spec, model.shapes))
    env.scalars = {key: np.float32(value) for key, value in scalars(config).items()}


def _start_program(
    config: Config, model: PlacedModel, optimizer: Optimizer, findings: Findings, parts: Parts
) -> Program:
    """Returns the program that makes a state, without its weights, from the trained weights."""
    no_weights: Any = None
    shapes = model.shapes._replace(params=no_weights)
    keeps_reference = shapes.reference is not None

    def start(trained: Any) -> TrainState:
        return TrainState.start(trained, keeps_reference, optimizer)._replace(params=no_weights)

    optim = LearningConfig.of(config).optim
    key = model.arch, model.dtype, model.hardware, keeps_reference, optim, findings.program
    return parts.get(key, lambda: Program(start, out_shardings=shardings(shapes)))


def _check_sizes(config: Config, dialogue: Dialogue, source: ModelSource) -> None:
    context, limit = dialogue.max_context, source.arch.max_positions
    if limit is not None and context > limit:
        raise LamerError(
            f"A prompt and its reply can reach {context} tokens, but the model takes {limit} at "
            "most. Lower prompt.max_tokens, reply.max_tokens or reply.reflection_tokens."
        )
    training = config.for_training()
    trained = training.train.trials * training.trial.max_steps
    evaluated = jobs.batches(config, replicas=1).evaluated * config.trial.max_steps
    tokens = max(trained, evaluated) * context
    if tokens > _MAX_BATCH_TOKENS:
        raise LamerError(
            f"With these settings a batch could hold {tokens:,} tokens, but the limit is "
            f"{_MAX_BATCH_TOKENS:,}. Lower train.tasks, train.trials_per_task, trial.turns or the "
            "token limits."
        )
