"""One training step. The command line and `Run` both take it."""

import time
from typing import Any

import jax
import numpy as np

from lamer_jax.distributed import hosts
from lamer_jax.errors import Diverged
from lamer_jax.experiment import memory, transcripts
from lamer_jax.rollout import metrics
from lamer_jax.tasks.failures import RepeatedFailures
from lamer_jax.training.session import Rollout, Session


def train_step(
    run: Session,
    given: Rollout | None = None,
    advantage: jax.Array | None = None,
    more: bool = False,
) -> dict[str, Any] | None:
    """Returns the step's metrics, or None if a signal has come before the weights changed.

    A rollout or an advantage that is given takes the place of the step's own. If `more` steps
    follow, the next rollout runs while this one is logged.
    """
    experiment, config, step = run.experiment, run.config, run.step + 1

    trials, rollout_seconds = given or run.rollout()
    if given is None:
        if run.interrupted():
            return None
        experiment.review_failures(trials.failed, run.failure_log(f"step {step}"))

    # The advantages and the update are one compiled program.
    start = time.perf_counter()
    with memory.explained(config, "update"):
        run.state, *results = experiment.learn(run.state, trials, step, advantage)
        run.step = step
        trials, learned, credit = hosts.fetch((trials, *results))
    seconds = rollout_seconds, time.perf_counter() - start
    learned["zero_advantage"] = np.mean(credit[trials.live] == 0)
    totals = experiment.totals(trials, experiment.training.trial.attempts)
    row = {"step": step} | metrics.of_step(totals, learned, *seconds)
    row["time/peak_bytes"] = memory.peak_bytes()

    evaluates, saves = run.evaluation_is_due, step % config.checkpoint.every == 0
    try:
        run.watch(row)
        row |= run.evaluate() if evaluates else {}
    except (RepeatedFailures, Diverged):
        run.store.log(row)
        raise

    if more and not (evaluates or saves):  # A save would queue up behind that rollout.
        run.start_rollout()
    shown = config.log.trials * (step == 1 or step % config.log.trials_every == 0)
    run.store.log(row, transcripts.of_training(experiment, trials, step, credit, shown))

    # Last, so that the log never lags behind a checkpoint, and a saved last step leaves no work.
    if evaluates or saves:
        run.store.report(final=step == config.last_step)
    if step == config.last_step or (saves and run.health.learning):
        run.save()
    return row
