"""Held-out pass@k."""

import collections
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from lamer_jax.config import Config
from lamer_jax.errors import LamerError
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.progress import Loan
from lamer_jax.rollout.trials import Trials
from lamer_jax.run import exploration, failures, games, hosts, memory, metrics, startup, transcripts
from lamer_jax.run.checkpoints import Checkpoints
from lamer_jax.run.experiment import Experiment
from lamer_jax.run.exploration import Attempts
from lamer_jax.run.loans import Lenders
from lamer_jax.run.warm_start import first_model
from lamer_jax.run.workdir import Workdir, differences
from lamer_jax.view.transcript import Transcript


def evaluate(
    config: Config | None = None,
    workdir: str | os.PathLike | None = None,
    step: int | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Evaluates a workdir's checkpoint (the latest, or `step`), or without one the model of step 0.

    `config` defaults to the workdir's, less its mesh. The workdir is only read, so the run may
    still be training.
    """
    with loaded(config, workdir, step, progress) as (experiment, model, step):
        progress = progress and hosts.leads()
        for note in games.notes(experiment.config, experiment.dialogue.text) if progress else ():
            print(note, file=sys.stderr)
        return {"step": step} | held_out(experiment, model, step, progress, failures.show)[0]


@contextlib.contextmanager
def loaded(
    config: Config | None, workdir: str | os.PathLike | None, step: int | None, progress: bool
) -> Iterator[tuple[Experiment, Decoder, int]]:
    """What `evaluate` evaluates, and its step."""
    run = None if workdir is None else Workdir(workdir)
    if run is not None:
        config = _config_for(run, config)
    if config is None or (run is None and step is not None):
        raise LamerError("Give a workdir to evaluate a checkpoint, or only a config.")
    with startup.running(config), startup.prepared(config) as (experiment, digests):
        if run is None:
            yield experiment, first_model(experiment, progress and hosts.leads())[0], 0
        else:
            yield experiment, *_restore(run, experiment, digests, step)


def _config_for(run: Workdir, config: Config | None) -> Config:
    trained = run.config()
    config = config or run.config_here()
    model: tuple[str, ...] = ("model.name", "model.scratch.", "model.lora.")
    if "ppo" in (trained.credit.estimator, config.credit.estimator):
        model += ("credit.estimator",)  # Only PPO's model has a value head.
    if changed := differences(trained, config, only=model):
        raise LamerError(f"{run.path} holds another model ({changed}). Leave those as they are.")
    if changed := differences(trained, config, but=("mesh.", "cluster.")):
        print(f"Evaluating with other settings than {run.path}: {changed}.", file=sys.stderr)
    return config


def _restore(
    run: Workdir, experiment: Experiment, digests: dict[str, str], step: int | None
) -> tuple[Decoder, int]:
    levels = experiment.config.env.levels
    run.check_model(digests, experiment.config)
    if "levels" in run.changed(digests) and levels == run.config().env.levels:
        print(f"{levels} has changed since the run began.", file=sys.stderr)
    if "tasks" in run.changed(digests) and experiment.config.env == run.config().env:
        print("The environment's tasks have changed since the run began.", file=sys.stderr)
    if "env.entry" in run.changed(digests) and experiment.config.env == run.config().env:
        print("The game's code has changed since the run began.", file=sys.stderr)
    with (
        Checkpoints(run.checkpoints) as checkpoints,
        memory.explained(experiment.config, "weights"),
    ):
        chosen = hosts.by_leader(checkpoints.choose, step)
        trained = checkpoints.restore_model(chosen, experiment.abstract_learner().model)
    return startup.completed(experiment, trained), chosen


def held_out(
    experiment: Experiment,
    model: Decoder,
    step: int,
    progress: bool,
    report: Callable[[list[str]], Any],
) -> tuple[dict[str, Any], list[Transcript]]:
    """Plays `eval.trials_per_task` trials on each task. Returns the metrics and some trials."""
    config, batch = experiment.config, experiment.eval_batch
    settings, attempts = config.eval, config.trial.attempts
    swapped = settings.memory == "swapped"

    def play(loans: Callable[[int], Loan] | None) -> Iterator[tuple[int, Trials, Any]]:
        for first in range(0, settings.trials, batch):
            with memory.explained(config, "rollout"):
                if loans is None:
                    played = experiment.eval_rollout(model, step, first), None
                else:
                    played = experiment.eval_rollout_on_loan(model, step, first, loans(first))
                trials, memories = hosts.fetch(played)
            # A short last batch is played in full, so that one program serves, and then cut.
            trials = trials._make(field[: settings.trials - first] for field in trials)
            failures.review(experiment, trials.failed, report)
            bar.update(len(trials.failed))
            yield first, trials, memories

    sums: collections.Counter = collections.Counter()
    lenders, records, short = Lenders(experiment), [], 0
    some: list[Transcript] = []
    with tqdm(
        total=settings.trials * (1 + swapped),
        desc="eval",
        unit="trial",
        leave=False,
        delay=5,
        disable=not progress,
    ) as bar:
        for _, trials, memories in play(lambda _: lenders.unused()) if swapped else ():
            lenders.add(trials, memories)
        for first, trials, _ in play(None if settings.memory == "own" else lenders.loans):
            sums.update(experiment.totals(trials, attempts))
            records.append(Attempts.of(trials, attempts))
            short += lenders.short(first, trials) if swapped else 0
            wanted = config.log.trials - len(some)
            some += transcripts.of_evaluation(experiment, trials, step, wanted, first)
    record = Attempts(*map(np.concatenate, zip(*records, strict=True)))
    row = metrics.summarise(dict(sums)) | exploration.summarise(record, settings.trials_per_task)
    row |= {"short_swaps": short} if swapped else {}
    return {f"eval/{name}": value for name, value in row.items()}, some
