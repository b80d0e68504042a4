"""The training loop."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from lamer_jax import console
from lamer_jax.config import Config
from lamer_jax.config.notes import check_best
from lamer_jax.distributed import hosts
from lamer_jax.experiment import limits, startup
from lamer_jax.experiment.out_of_memory import WeightsLost
from lamer_jax.storage import store
from lamer_jax.storage.workdir import Workdir
from lamer_jax.training.callback import STOP, Callback, checked
from lamer_jax.training.session import Session
from lamer_jax.training.step import train_step
from lamer_jax.view.metric_names import prefixed


def train(
    config: Config,
    workdir: str | os.PathLike,
    progress: bool = True,
    callback: Callback | None = None,
) -> list[dict[str, Any]]:
    """Trains up to `train.steps`, resuming what `workdir` holds. Returns every step's metrics.

    On Ctrl-C or SIGTERM it saves the last whole step and raises a `KeyboardInterrupt`. With several
    processes each calls this alike, and the first writes the logs. A `callback` takes the place of
    `train.callback`.
    """
    return trained(config, workdir, progress, callback)


def trained(
    config: Config,
    workdir: str | os.PathLike,
    progress: bool,
    callback: Callback | None = None,
    reuse: startup.Reuse | None = None,
) -> list[dict[str, Any]]:
    check_best(config)
    folder = Workdir(workdir)

    def run_with(config: Config) -> list[dict[str, Any]]:
        with startup.running(config):
            store.check(folder, config, {}, unused=True)
            hook = checked(callback or config.train.callback)
            with (
                startup.prepared(config, folder, reuse) as (mix, digests),
                contextlib.closing(Session(mix, digests, folder, progress)) as run,
            ):
                train_until(run, mix.config, config.last_step, hook)
                return run.store.rows()

    return limits.growing(config, run_with)


def train_until(run: Session, config: Config, last: int, callback: Callback | None) -> None:
    """Trains up to step `last`. `config` is the experiment's, but for `train.steps`."""
    while True:
        try:
            return _train_until(run, config, last, callback)
        except WeightsLost:  # The sizes are smaller now, so this cannot go on for ever.
            hosts.say("The weights were lost with that update, and are read again.")


def _train_until(run: Session, config: Config, last: int, callback: Callback | None) -> None:
    shown, profiled = f"pass@{run.mix.first.training.trial.attempts}", config.log.profile_step
    rates: dict[str, str] = {}
    with (
        run.writing(config),
        console.progress_bar(
            run.progress, total=last, initial=run.step, desc="train", unit="step"
        ) as bar,
    ):
        while run.step < last and (run.playing or not run.interrupted()):
            step = run.step + 1
            with _profiled(run) if step == profiled else contextlib.nullcontext():
                more = step < last and profiled not in (step, step + 1)
                row = train_step(run, more=more, callback=callback)
            if row is None:
                break
            for key in prefixed({f"train/{shown}": None}, run.mix.at(step).name):
                rates[key] = f"{row[key]:.3f}"
            bar.set_postfix(rates, refresh=False)
            bar.update()
            if row.get(STOP):
                hosts.say(f"step {step}: the callback has stopped the run.")
                break
        run.save(final=True)
        if run.step == last and run.health.learning:  # No later step will tell.
            run.store.checkpoints.confirm(last)


@contextlib.contextmanager
def _profiled(run: Session) -> Iterator[None]:
    with run.store.profiled():
        yield
    run.say(f"step {run.step}: the profiler's trace is in {run.store.workdir.path / 'profile'}")
