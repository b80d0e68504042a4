"""One training step. The command line and `Run` both take it."""

from typing import Any

import jax
import numpy as np

from lamer_jax.distributed import hosts
from lamer_jax.errors import LamerError
from lamer_jax.experiment import out_of_memory, transcripts
from lamer_jax.experiment.programs import Experiment
from lamer_jax.learn.microbatch import Microbatching
from lamer_jax.rollout import metrics
from lamer_jax.rollout.trials import Trials
from lamer_jax.training.callback import STOP, Callback, call
from lamer_jax.training.session import Rollout, Session
from lamer_jax.view.metric_names import prefixed

_OF_THE_WEIGHTS = (
    *("loss", "logprob_gap", "grad_norm", "learning_rate"),
    *("largest_weight", "skipped_updates"),
)


def train_step(
    run: Session,
    given: Rollout | None = None,
    advantage: jax.Array | None = None,
    more: bool = False,
    callback: Callback | None = None,
) -> dict[str, Any] | None:
    """Returns the step's metrics, or None if a signal has come before the weights changed.

    A rollout or an advantage that is given takes the place of the step's own. If `more` steps
    follow, the next rollout runs while this one is logged.
    """
    config, step = run.config, run.step + 1
    experiment = run.mix.at(step)

    trials, rollout_seconds, on_policy = given or run.rollout()
    if given is None:
        if run.interrupted():
            return None
        experiment.review(trials, run.failure_log(f"step {step}"))

    def learn(microbatching: Microbatching) -> list:
        """The advantages and the update are one compiled program."""
        inputs = run.state, trials, step, advantage, on_policy
        run.state, *results = jax.block_until_ready(
            experiment.learn(*inputs, microbatching=microbatching)
        )
        return results

    start = run.compiler.clock()
    results = out_of_memory.retried(
        experiment, lambda: experiment.microbatch_for(trials), learn, donated=run.state
    )
    run.step = step
    trials, learned, credit = hosts.fetch((trials, *results))
    update_seconds = run.compiler.clock() - start
    row = _row(experiment, step, trials, learned, credit, rollout_seconds, update_seconds)

    try:
        if np.isfinite(learned["grad_norm"]):
            run.store.checkpoints.confirm(step - 1)
        run.watch(row)
        row |= run.evaluate() if run.evaluation_is_due else {}
        row["time/compile"] = run.compiler.take_seconds()
        row |= call(callback, row, trials) if callback else {}
        if row.get(STOP) and config.eval.every and not run.evaluation_is_due:
            row |= run.evaluate()
    except LamerError:
        run.store.log(row)
        raise

    last, evaluated = step == config.last_step or row.get(STOP), "time/eval" in row
    saves = step % config.checkpoint.every == 0 or run.store.is_best(step)
    saves |= config.checkpoint.keeps(step)
    shown = config.log.trials * run.mix.shows_trials(step, config.log.trials_every)
    some = transcripts.of_training(experiment, trials, step, credit, shown)
    if more and not (last or evaluated or saves):  # A save would queue up behind that rollout.
        run.start_rollout()
    run.store.log(row, some)

    # Last, so that the log never lags behind a checkpoint, and a saved last step leaves no work.
    if evaluated or saves:
        run.store.report(final=bool(last))
    if last or (saves and run.health.learning):
        run.save()
    return row


def _row(
    experiment: Experiment,
    step: int,
    trials: Trials,
    learned: dict[str, np.ndarray],
    advantage: np.ndarray,
    *seconds: float,
) -> dict[str, Any]:
    """In a mix, metrics go under the environment's name, and a few also stand without it."""
    learned["zero_advantage"] = np.mean(advantage[trials.live] == 0)
    totals = experiment.totals(trials, experiment.training.trial.attempts)
    row = metrics.of_step(totals, learned, *seconds)
    if not experiment.follows_rate:
        row["train/learning_rate"] = None
    common = {k: v for k, v in row.items() if k.startswith("time/") or k[6:] in _OF_THE_WEIGHTS}
    named = prefixed(row, experiment.name) | common
    return {"step": step} | named | {"time/peak_bytes": out_of_memory.peak_bytes()}
