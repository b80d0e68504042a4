"""Held-out pass@k."""

import collections
import os
import sys
from typing import Any

import jax
from tqdm.auto import tqdm

from lamer_jax.config import Config
from lamer_jax.errors import LamerError
from lamer_jax.model.decoder import Decoder
from lamer_jax.run import games, metrics
from lamer_jax.run.checkpoints import Checkpoints
from lamer_jax.run.experiment import Experiment
from lamer_jax.run.transcripts import transcript
from lamer_jax.run.workdir import Workdir, differences


def evaluate(
    config: Config | None = None,
    workdir: str | os.PathLike | None = None,
    step: int | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Evaluates a workdir's checkpoint (the latest, or `step`), or without one the initial model.

    `config` defaults to the workdir's. Nothing is written, so the run may still be training.
    """
    if workdir is None:
        if config is None or step is not None:
            raise LamerError("Give a workdir to evaluate a checkpoint, or only a config.")
        experiment = Experiment(config)
        step, model = 0, experiment.initial_model()
    else:
        run = Workdir(workdir)
        trained = run.config()
        config = config or trained
        if changed := differences(trained, config, only=("model.name", "model.scratch.")):
            raise LamerError(
                f"{run.path} holds another model ({changed}). Leave those as they are."
            )
        if changed := differences(trained, config):
            print(f"Evaluating with other settings than {run.path}: {changed}.", file=sys.stderr)
        experiment = Experiment(config)
        inputs = run.changed(experiment.digests())
        if "vocabulary" in inputs:
            raise LamerError(
                f"The model in {run.path} was trained from scratch, on other symbols than this "
                "game has. Keep env.name, env.size and env.moves_per_turn, and for Sokoban levels "
                "over 10x10 their size."
            )
        if "levels" in inputs and config.env.levels == trained.env.levels:
            print(f"{config.env.levels} has changed since the run began.", file=sys.stderr)
        like = experiment.abstract_learner().model
        with Checkpoints(run.checkpoints) as checkpoints:
            step = checkpoints.choose(step)
            model = checkpoints.restore_model(step, like)
    for note in games.notes(config, experiment.dialogue.text.game) if progress else ():
        print(note, file=sys.stderr)
    return {"step": step} | held_out(experiment, model, step, progress)[0]


def held_out(
    experiment: Experiment, model: Decoder, step: int, progress: bool
) -> tuple[dict[str, Any], str]:
    """Plays one trial on each of `eval.tasks` tasks. Returns the metrics and a transcript."""
    config, batch = experiment.config, experiment.eval_batch
    sums: collections.Counter = collections.Counter()
    text = ""
    with tqdm(
        total=config.eval.tasks,
        desc="eval",
        unit="trial",
        leave=False,
        delay=5,
        disable=not progress,
    ) as bar:
        for first in range(0, config.eval.tasks, batch):
            # A short last batch is played in full, so that one program serves, and then cut.
            count = min(batch, config.eval.tasks - first)
            played = jax.device_get(experiment.eval_rollout(model, step, first))
            trials = played._make(field[:count] for field in played)
            sums.update(metrics.totals(trials, config.trial.attempts))
            if first == 0:
                text = transcript(trials, experiment.dialogue.vocabulary, config.log.trials)
            bar.update(count)
    return {f"eval/{name}": value for name, value in metrics.summarise(dict(sums)).items()}, text
