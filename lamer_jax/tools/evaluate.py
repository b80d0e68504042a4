"""`lamer eval`: scores a checkpoint, or the model of step 0."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from lamer_jax import console
from lamer_jax.config import Config, LossConfig, OptimConfig, TrainConfig
from lamer_jax.config.keys import ADJUSTABLE
from lamer_jax.distributed import hosts
from lamer_jax.errors import LamerError
from lamer_jax.evaluation import overlap
from lamer_jax.evaluation.exploration import Scores
from lamer_jax.evaluation.held_out import sampled
from lamer_jax.evaluation.suites import evaluate_all
from lamer_jax.experiment import limits, out_of_memory, startup
from lamer_jax.experiment.environments import environment_notes
from lamer_jax.experiment.mix import Mix
from lamer_jax.model.decoder import Decoder
from lamer_jax.storage import digests as digests_of
from lamer_jax.storage import store
from lamer_jax.storage.workdir import Workdir, differences
from lamer_jax.tasks import failures
from lamer_jax.tools import outside
from lamer_jax.tools.keeping import Keeper
from lamer_jax.training.warm_start import first_model
from lamer_jax.view.caveats import caveats


def evaluate(
    config: Config | None = None,
    workdir: str | os.PathLike | None = None,
    step: int | str | None = None,
    progress: bool = True,
    policy: outside.Policy | None = None,
    log: str | os.PathLike | None = None,
    out: str | os.PathLike | None = None,
    trust_remote_code: bool = False,
    same_policy: bool = False,
) -> dict[str, Any]:
    """Evaluates a workdir's checkpoint or, without one, the model of step 0.

    `step` is a number, "best", or by default the latest. `config` defaults to the workdir's, less
    its mesh. The workdir is only read, so the run may still be training.

    A `policy` plays in place of the model: a function from chat messages to a reply, which several
    threads call, or an `Endpoint`. The folder `log` keeps its replies, trials and metrics. If some
    of its trials cannot be played, the scores are None, and the same call asks only for the rest.
    It first checks that the policy repeats some stored replies, unless you give `same_policy`.

    `out` is a new Parquet file for all trials, with a row for each step. `trust_remote_code` allows
    code that only the workdir's config names, and that you have never run on this machine.
    """
    keeper = Keeper(out)
    run = None if workdir is None else Workdir(workdir)
    if config is None and run is not None:
        config = run.config_here(trust_remote_code=trust_remote_code)
    if policy is None:
        if log is not None:
            raise LamerError("A log keeps the evaluation of a policy. Give one, or leave it out.")
        step, scores = evaluated(config, workdir, step, progress, keeper)
        return {"step": step} | scores.metrics
    if config is None or step is not None:
        raise LamerError("Give a policy a config or a workdir, and no step.")
    config = _config_for(run, config) if run else config
    kept = Workdir(log) if log else None
    step, row = outside.scores(config, policy, run, kept, progress, keeper, same_policy)
    return {"step": step} | with_caveats(row)


def evaluated(
    config: Config | None,
    workdir: str | os.PathLike | None,
    step: int | str | None,
    progress: bool,
    keeper: Keeper | None = None,
    reuse: startup.Reuse | None = None,
) -> tuple[int, Scores]:
    """Returns the step and the scores of our own sampler."""
    if config is None:
        raise LamerError("Give a workdir to evaluate a checkpoint, or only a config.")
    keeper, run = keeper or Keeper(), None if workdir is None else Workdir(workdir)

    def play(config: Config) -> tuple[int, Scores]:
        with loaded(config, workdir, step, progress, reuse=reuse) as (mix, model, found):
            shown = mix.first.compiler.announces = progress and hosts.leads()
            notes = [*environment_notes(mix.first.members), *mix.first.limit_notes]
            for note in notes if shown else ():
                console.say(note)
            trained = overlap.training_tasks(mix.first, run)
            keeper.start()
            scores, _ = evaluate_all(
                mix, sampled(model), found, shown, failures.show, trained, keeper.keep
            )
            keeper.finish(mix, scores.metrics)
            for name, experiment in mix.experiments.items():
                if shared := overlap.note(experiment.tasks, trained):
                    hosts.say(f"{name}: {shared}".removeprefix(": "))
            with_caveats(scores.metrics)
            return found, scores

    return limits.growing(config, play)


def with_caveats(metrics: dict[str, Any]) -> dict[str, Any]:
    """Says what a reader of the metrics has to know, whether or not progress is shown."""
    for caveat in caveats(metrics):
        hosts.say(caveat)
    return metrics


@contextlib.contextmanager
def loaded(
    config: Config,
    workdir: str | os.PathLike | None,
    step: int | str | None,
    progress: bool,
    **options: Any,
) -> Iterator[tuple[Mix, Decoder, int]]:
    """What `evaluate` evaluates, and its step. `options` are those of `startup.prepared`."""
    run = None if workdir is None else Workdir(workdir)
    if run is not None:
        config = _config_for(run, config)
    if run is None and step is not None:
        raise LamerError("Give a workdir to evaluate a checkpoint, or only a config.")
    with startup.running(config), startup.prepared(config, run, **options) as (mix, digests):
        if run is None:
            yield mix, first_model(mix, progress and hosts.leads())[0], 0
        else:
            yield mix, *_restore(run, mix, digests, step)


def _config_for(run: Workdir, config: Config) -> Config:
    trained, config = run.config(), run.completed(config)
    model: tuple[str, ...] = ("model.name", "model.revision", "model.scratch.", "model.lora.")
    if "ppo" in (trained.credit.estimator, config.credit.estimator):
        model += ("credit.estimator",)  # Only PPO's model has a value head.
    if changed := differences(run.pinned(trained), run.pinned(config), only=model):
        raise LamerError(f"{run.path} holds another model ({changed}). Leave those as they are.")
    if changed := differences(trained, config, but=("mesh.", "cluster.", "unset")):
        console.say(f"Evaluating with other settings than {run.path}: {changed}.")
    # These are for training, and their code need not be here.
    train = config.train.model_copy(
        update={"filter": None, "filter_share": TrainConfig().filter_share}
    )
    return config.model_copy(update={"loss": LossConfig(), "optim": OptimConfig(), "train": train})


def _restore(
    run: Workdir, mix: Mix, digests: dict[str, str], step: int | str | None
) -> tuple[Decoder, int]:
    changed, experiment = run.changed(digests), mix.first
    digests_of.check_model(changed, experiment.config.model, run.path)
    # Other settings of the environment have been pointed out already.
    if not differences(run.config(), mix.config, only=("env.",), but=ADJUSTABLE):
        for warning in digests_of.warnings(changed, run.path):
            hosts.say(warning)
    with out_of_memory.explained(experiment.config, "weights"):
        chosen, trained = store.restore_model(run, step, experiment.abstract_state().model)
    return startup.completed(experiment, trained), chosen
