"""`lamer eval`: scores a checkpoint, or the model of step 0."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from lamer_jax import console
from lamer_jax.algorithm.core import Algorithm
from lamer_jax.algorithm.environments import environment_notes
from lamer_jax.config import Config, LossConfig, OptimConfig, TrainConfig, mix
from lamer_jax.config.comparing import differences
from lamer_jax.config.keys import ADJUSTABLE
from lamer_jax.distributed import hosts
from lamer_jax.errors import LamerError
from lamer_jax.evaluation import overlap
from lamer_jax.evaluation.exploration import Scores
from lamer_jax.evaluation.players import ModelPlayer, show_failures
from lamer_jax.evaluation.suites import evaluate_all
from lamer_jax.model.decoder import Decoder
from lamer_jax.runtime import out_of_memory, startup
from lamer_jax.runtime.growing import growing
from lamer_jax.storage import digests as digests_of
from lamer_jax.storage import store
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tasks import seeds
from lamer_jax.tools import outside
from lamer_jax.tools.keeping import Keeper
from lamer_jax.training.warm_start import first_params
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
    player: str | None = None,
) -> dict[str, Any]:
    """Evaluates a checkpoint, an outside policy or a scripted player, and returns the metrics.

    With a `workdir`, it evaluates the checkpoint of `step`, which is a step number or "best" and
    defaults to the latest. `config` then defaults to the workdir's config without its mesh. The
    workdir is only read, so the run may still be training. Without a `workdir`, it evaluates the
    model of step 0.

    A `policy` plays instead of the model. It is an `Endpoint`, or a function from chat messages to
    a reply. Several threads call the function. A scripted `player`, such as "RandomPlayer", can
    also play instead of the model.

    `log` is a folder for the results of a policy or a player. It stores a policy's replies, trials
    and metrics. If some of a policy's trials cannot be played, the scores are None, and repeating
    the call asks only for the missing replies. The repeated call first checks that the policy
    reproduces some of the stored replies. Pass `same_policy=True` to skip this check.

    `out` is the path of a new Parquet file that receives all trials, with one row for each step.

    A workdir's config can name Python code, such as a grader. If you have never run that code on
    this machine, it is run only with `trust_remote_code=True`.
    """
    keeper = Keeper(out)
    run = None if workdir is None else Workdir(workdir)
    if config is None and run is not None:
        config = run.config_here(trust_remote_code=trust_remote_code)
    if policy is None and player is None:
        if log is not None:
            raise LamerError(
                "A log folder stores the evaluation of an outside policy or a scripted player. "
                "Give a policy or a player, or leave out the log."
            )
        step, scores = evaluated(config, workdir, step, progress, keeper)
        return {"step": step} | scores.metrics
    if config is None or step is not None:
        raise LamerError(
            "To evaluate a policy or a player, give a config or a workdir, and do not give a step."
        )
    log_dir = Workdir(log) if log else None
    if policy is None:
        row = outside.script_scores(config, str(player), log_dir, progress, keeper)[0]
        return with_caveats(row)
    if player is not None:
        raise LamerError("Give a policy or a player, but not both.")
    config = _config_for(run, config) if run else config
    row = outside.policy_scores(config, policy, run, log_dir, progress, keeper, same_policy)
    return with_caveats(row)


def evaluated(
    config: Config | None,
    workdir: str | os.PathLike | None,
    step: int | str | None,
    progress: bool,
    keeper: Keeper | None = None,
) -> tuple[int, Scores]:
    """Evaluates a checkpoint or the model of step 0 with our sampler. Returns step and scores."""
    if config is None:
        raise LamerError(
            "Give a workdir to evaluate a checkpoint, or a config without a step to evaluate the "
            "initial model."
        )
    keeper = keeper or Keeper()
    run = None if workdir is None else Workdir(workdir)

    def play(config: Config) -> tuple[int, Scores]:
        with loaded(config, workdir, step, progress) as (algorithm, params, chosen_step):
            environments = algorithm.environments
            shows_progress = progress and hosts.leads()
            if shows_progress:
                algorithm.runner.announce = console.say
                for note in (*environment_notes(environments.members), *algorithm.notes):
                    console.say(note)
            trained = overlap.training_tasks(algorithm, run)
            player = ModelPlayer(params, seeds.root(config.seed))
            keeper.start()
            scores, _ = evaluate_all(
                environments,
                player,
                chosen_step,
                shows_progress,
                show_failures,
                trained,
                keeper.keep,
            )
            keeper.finish(algorithm, scores.metrics)
            for env in environments:
                shared = overlap.note(env.tasks, trained)
                if shared:
                    hosts.say(mix.about(env.name, shared))
            with_caveats(scores.metrics)
            return chosen_step, scores

    return growing(config, play)


def with_caveats(metrics: dict[str, Any]) -> dict[str, Any]:
    """Prints the metrics' caveats, whether or not progress is shown, and returns the metrics."""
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
) -> Iterator[tuple[Algorithm, Decoder, int]]:
    """Yields the algorithm, weights and step that `evaluate` scores.

    For `options` see `assemble`.
    """
    run = None if workdir is None else Workdir(workdir)
    if run is not None:
        config = _config_for(run, config)
    if run is None and step is not None:
        raise LamerError(
            "Give a workdir to evaluate a checkpoint, or a config without a step to evaluate the "
            "initial model."
        )
    with startup.running(config), startup.prepared(config, run, **options) as (algorithm, digests):
        if run is None:
            params = first_params(algorithm, progress and hosts.leads())[0]
            yield algorithm, params, 0
        else:
            yield algorithm, *_restore(run, algorithm, digests, step)


def _config_for(run: Workdir, config: Config) -> Config:
    """Returns the config for evaluating a run, or raises an error if it names another model."""
    trained = run.config()
    config = run.completed(config)
    model_keys: tuple[str, ...] = ("model.name", "model.revision", "model.scratch.", "model.lora.")
    if "ppo" in (trained.credit.estimator, config.credit.estimator):
        model_keys += ("credit.estimator",)  # Only PPO's model has a value head.
    changed = differences(run.pinned(trained), run.pinned(config), only=model_keys)
    if changed:
        raise LamerError(
            f"{run.path} holds another model ({changed}). Remove the overrides of these keys to "
            "evaluate its checkpoint."
        )
    changed = differences(trained, config, but=("mesh.", "cluster.", "unset"))
    if changed:
        console.say(
            f"This evaluation's settings differ from those of the run in {run.path}: {changed}."
        )
    # The filter, loss and optimizer serve only training, so a user's code for them may be absent.
    train = config.train.model_copy(
        update={"filter": None, "filter_share": TrainConfig().filter_share}
    )
    return config.model_copy(update={"loss": LossConfig(), "optim": OptimConfig(), "train": train})


def _restore(
    run: Workdir, algorithm: Algorithm, digests: dict[str, str], step: int | str | None
) -> tuple[Decoder, int]:
    """Returns a checkpoint's weights and step, after checking the run's digests against ours."""
    changed = run.changed(digests)
    digests_of.check_model(changed, algorithm.config.model, run.path)
    # Other settings of the environment have been pointed out already.
    if not differences(run.config(), algorithm.config, only=("env.",), but=ADJUSTABLE):
        for warning in digests_of.warnings(changed, run.path):
            hosts.say(warning)
    with out_of_memory.explained(algorithm.config, "weights"):
        chosen, trained = store.restore_model(run, step, algorithm.model.shapes.params)
    return startup.with_frozen(algorithm, trained), chosen
