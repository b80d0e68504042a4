"""Held-out pass@k."""

import collections
import os
import sys
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

from lamer_jax.config import Config, MeshConfig
from lamer_jax.errors import LamerError
from lamer_jax.model.decoder import Decoder
from lamer_jax.run import failures, games, hosts, memory, metrics, startup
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

    `config` defaults to the workdir's, less its mesh. The workdir is only read, so the run may
    still be training.
    """
    run = None if workdir is None else Workdir(workdir)
    if run is not None:
        config = _config_for(run, config)
    if config is None or (run is None and step is not None):
        raise LamerError("Give a workdir to evaluate a checkpoint, or only a config.")
    with startup.running(config), startup.prepared(config) as (experiment, digests):
        if run is None:
            step, model = 0, startup.initial_model(experiment)
        else:
            step, model = _restore(run, experiment, digests, step)
        progress = progress and hosts.leads()
        for note in games.notes(config, experiment.dialogue.text) if progress else ():
            print(note, file=sys.stderr)
        return {"step": step} | held_out(experiment, model, step, progress, _print_failures)[0]


def _print_failures(causes: list[str]) -> None:
    print(*map(failures.printable, causes), sep="\n\n", file=sys.stderr)


def _config_for(run: Workdir, config: Config | None) -> Config:
    trained = run.config()
    config = config or trained.model_copy(update={"mesh": MeshConfig()})
    model = ("model.name", "model.scratch.", "model.lora.")
    if changed := differences(trained, config, only=model):
        raise LamerError(f"{run.path} holds another model ({changed}). Leave those as they are.")
    if changed := differences(trained, config, but=("mesh.", "cluster.")):
        print(f"Evaluating with other settings than {run.path}: {changed}.", file=sys.stderr)
    return config


def _restore(
    run: Workdir, experiment: Experiment, digests: dict[str, str], step: int | None
) -> tuple[int, Decoder]:
    levels = experiment.config.env.levels
    run.check_model(digests, experiment.config)
    if "levels" in run.changed(digests) and levels == run.config().env.levels:
        print(f"{levels} has changed since the run began.", file=sys.stderr)
    if "tasks" in run.changed(digests) and experiment.config.env == run.config().env:
        print("The environment's tasks have changed since the run began.", file=sys.stderr)
    with (
        Checkpoints(run.checkpoints) as checkpoints,
        memory.explained(experiment.config, "weights"),
    ):
        chosen = hosts.by_leader(checkpoints.choose, step)
        trained = checkpoints.restore_model(chosen, experiment.abstract_learner().model)
    return chosen, startup.completed(experiment, trained)


def held_out(
    experiment: Experiment,
    model: Decoder,
    step: int,
    progress: bool,
    report: Callable[[list[str]], Any],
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
            with memory.explained(config, "rollout"):
                played = hosts.fetch(experiment.eval_rollout(model, step, first))
            trials = played._make(field[:count] for field in played)
            failures.review(experiment, trials.failed, report)
            sums.update(experiment.totals(trials))
            if first == 0:
                text = transcript(trials, experiment.dialogue.vocabulary, config.log.trials)
            bar.update(count)
    return {f"eval/{name}": value for name, value in metrics.summarise(dict(sums)).items()}, text
