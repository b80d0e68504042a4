"""Held-out pass@k."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from lamer_jax import console
from lamer_jax.config import Config
from lamer_jax.config.keys import ADJUSTABLE
from lamer_jax.errors import LamerError
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.progress import Loan
from lamer_jax.rollout.trials import Trials
from lamer_jax.run import digests as digests_of
from lamer_jax.run import (
    exploration,
    failures,
    games,
    hosts,
    memory,
    metrics,
    overlap,
    startup,
    transcripts,
)
from lamer_jax.run.checkpoints import Checkpoints
from lamer_jax.run.experiment import Experiment
from lamer_jax.run.exploration import Attempts, Scores
from lamer_jax.run.health import Diverged
from lamer_jax.run.loans import Lenders
from lamer_jax.run.tasks import Tasks
from lamer_jax.run.warm_start import first_model
from lamer_jax.run.workdir import Workdir, differences
from lamer_jax.view.caveats import caveats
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
    step, scores = evaluated(config, workdir, step, progress)
    return {"step": step} | scores.metrics


def evaluated(
    config: Config | None, workdir: str | os.PathLike | None, step: int | None, progress: bool
) -> tuple[int, Scores]:
    with loaded(config, workdir, step, progress) as (experiment, model, step):
        progress = progress and hosts.leads()
        for note in games.notes(experiment.config, experiment.dialogue.text) if progress else ():
            console.say(note)
        trained = overlap.training_tasks(experiment, None if workdir is None else Workdir(workdir))
        scores, _ = held_out(experiment, model, step, progress, failures.show, trained)
        if hosts.leads() and (shared := overlap.note(experiment.tasks, trained)):
            console.say(shared)
        return step, with_caveats(scores)


def with_caveats(scores: Scores) -> Scores:
    """Says them, whether or not progress is shown."""
    for caveat in caveats(scores.metrics) if hosts.leads() else ():
        console.say(caveat)
    return scores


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
    with startup.running(config), startup.prepared(config, run) as (experiment, digests):
        if run is None:
            yield experiment, first_model(experiment, progress and hosts.leads())[0], 0
        else:
            yield experiment, *_restore(run, experiment, digests, step)


def _config_for(run: Workdir, config: Config | None) -> Config:
    trained = run.config()
    config = config or run.config_here()
    model: tuple[str, ...] = ("model.name", "model.revision", "model.scratch.", "model.lora.")
    if "ppo" in (trained.credit.estimator, config.credit.estimator):
        model += ("credit.estimator",)  # Only PPO's model has a value head.
    if changed := differences(trained, config, only=model):
        raise LamerError(f"{run.path} holds another model ({changed}). Leave those as they are.")
    if changed := differences(trained, config, but=("mesh.", "cluster.")):
        console.say(f"Evaluating with other settings than {run.path}: {changed}.")
    return config


def _restore(
    run: Workdir, experiment: Experiment, digests: dict[str, str], step: int | None
) -> tuple[Decoder, int]:
    changed = run.changed(digests)
    digests_of.check_model(changed, experiment.config, run.path)
    # Other settings of the environment have been pointed out already.
    if hosts.leads() and not differences(
        run.config(), experiment.config, only=("env.",), but=ADJUSTABLE
    ):
        for warning in digests_of.warnings(changed, run.path):
            console.say(warning)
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
    trained: Tasks | Literal["own"] | None = "own",
) -> tuple[Scores, list[Transcript]]:
    """Plays `eval.trials_per_task` trials on each task. Returns the scores and some trials.

    `trained` are the tasks of the model's run: the experiment's own, or None if they are unknown.
    """
    config, batch = experiment.config, experiment.eval_batch
    settings, attempts = config.eval, config.trial.attempts
    swapped = settings.memory == "swapped"

    def play(loans: Callable[[int], Loan] | None) -> Iterator[tuple[int, Trials, Any]]:
        none_left = True
        for first in range(0, settings.trials, batch):
            with memory.explained(config, "rollout"):
                if loans is None:
                    played = experiment.eval_rollout(model, step, first), None
                else:
                    played = experiment.eval_rollout_on_loan(model, step, first, loans(first))
                trials, memories = hosts.fetch(played)
            # A short last batch is played in full, so that one program serves, and then cut.
            trials = trials._make(field[: settings.trials - first] for field in trials)
            last = first + batch >= settings.trials
            failures.review(experiment, trials.failed, report, alone=last and none_left)
            none_left &= trials.failed.any(-1).all()
            if not np.isfinite(trials.log_probs).all():
                raise Diverged(
                    f"The model of step {step} gives probabilities that are not finite, so it has "
                    "no score. Take an earlier checkpoint, or lower optim.learning_rate."
                )
            bar.update(len(trials.failed))
            yield first, trials, memories

    sums: collections.Counter = collections.Counter()
    lenders, records, short = Lenders(experiment), [], 0
    some: list[Transcript] = []
    total = settings.trials * (1 + swapped)
    with console.progress_bar(
        progress, total=total, desc="eval", unit="trial", leave=False, delay=5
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
    row = metrics.summarise(dict(sums)) | ({"short_swaps": short} if swapped else {})
    scores = exploration.scores(row, record, experiment.tasks.evaluated, settings)
    known = experiment.tasks if isinstance(trained, str) else trained
    count = overlap.count(scores.outcomes.tasks, experiment.tasks, known, step)
    return scores._replace(metrics=scores.metrics | {"eval/trained_tasks": count}), some
