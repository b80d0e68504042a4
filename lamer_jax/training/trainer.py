"""`train`: opens a run, takes it through the loop, and shows its progress."""

import contextlib
import os

from lamer_jax import console
from lamer_jax.config import Config
from lamer_jax.config.notes import check_best
from lamer_jax.distributed import hosts
from lamer_jax.runtime import startup
from lamer_jax.runtime.growing import growing
from lamer_jax.runtime.out_of_memory import WeightsLost
from lamer_jax.storage import store
from lamer_jax.storage.workdir import Workdir
from lamer_jax.training.batches import Batches
from lamer_jax.training.callback import STOP, Callback, checked
from lamer_jax.training.log import Row, RunLog
from lamer_jax.training.loop import train_steps
from lamer_jax.training.session import Session
from lamer_jax.view.headline import headline_metrics
from lamer_jax.view.metric_names import of_environment, prefixed


def train(
    config: Config,
    workdir: str | os.PathLike,
    progress: bool = True,
    callback: Callback | None = None,
) -> list[Row]:
    """Trains up to `train.steps`, and returns the metrics of every step.

    If `workdir` already holds this experiment, training resumes from its latest checkpoint. On
    Ctrl-C or SIGTERM, the function saves the last complete step and raises `KeyboardInterrupt`. If
    you pass a `callback`, it replaces `train.callback`.

    In a run with several processes, every process makes the same call, and the first process writes
    the logs.
    """
    check_best(config)
    folder = Workdir(workdir)

    def run_with(config: Config) -> list[Row]:
        with startup.running(config):
            store.check(folder, config, {}, unused=True)
            hook = checked(callback or config.train.callback)
            with (
                startup.prepared(config, folder) as (algorithm, digests),
                contextlib.closing(Session(algorithm, digests, folder, progress)) as session,
            ):
                train_until(session, RunLog(session), algorithm.config, config.last_step, hook)
                return session.store.rows()

    return growing(config, run_with)


def train_until(
    session: Session, log: RunLog, config: Config, last_step: int, callback: Callback | None
) -> None:
    """Trains up to `last_step`, and saves. `config` is the algorithm's, but for `train.steps`."""
    while True:
        try:
            with session.writing(config, log.begin, last_step):
                _train_with_bar(session, log, last_step, callback)
                session.save(final=True)
                if session.step == last_step and log.health.learning:  # No later step will tell.
                    session.store.checkpoints.confirm(last_step)
            return
        except WeightsLost:  # The sizes are smaller now, so this cannot go on for ever.
            hosts.say(
                "The weights were lost when that update ran out of memory, so the run loads them "
                "again."
            )


def _train_with_bar(
    session: Session, log: RunLog, last_step: int, callback: Callback | None
) -> None:
    rates: dict[str, str] = {}
    options = {"total": last_step, "initial": session.step, "desc": "train", "unit": "step"}
    with console.progress_bar(session.progress, **options) as bar:
        for row in train_steps(session, log, Batches(session, log.failures), last_step, callback):
            name = session.algorithm.environments.at(session.step).name
            metric = headline_metrics(of_environment(row, name), "train")[-1]
            (key,) = prefixed({f"train/{metric}": None}, name)
            rates[key] = f"{row[key]:.3f}"
            bar.set_postfix(rates, refresh=False)
            bar.update()
            if row.get(STOP):
                hosts.say(f"step {session.step}: the callback has stopped the run.")
