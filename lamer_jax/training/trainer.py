"""The training loop."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from lamer_jax import console
from lamer_jax.config import Config
from lamer_jax.experiment import startup
from lamer_jax.storage import store
from lamer_jax.storage.workdir import Workdir
from lamer_jax.training.session import Session
from lamer_jax.training.step import train_step


def train(
    config: Config, workdir: str | os.PathLike, progress: bool = True
) -> list[dict[str, Any]]:
    """Trains up to `train.steps`, resuming what `workdir` holds. Returns every step's metrics.

    On Ctrl-C or SIGTERM it saves the last whole step and raises a `KeyboardInterrupt`. With several
    processes each calls this alike, and the first writes the logs.
    """
    with startup.running(config):
        folder = Workdir(workdir)
        store.check(folder, config, {}, unused=True)
        with (
            startup.prepared(config, folder) as (experiment, digests),
            contextlib.closing(Session(experiment, digests, folder, progress)) as run,
        ):
            train_until(run, config, config.last_step)
            return run.store.rows()


def train_until(run: Session, config: Config, last: int) -> None:
    """`config` is the experiment's, but for `train.steps`."""
    shown, profiled = (
        f"train/pass@{run.experiment.training.trial.attempts}",
        config.log.profile_step,
    )
    with (
        run.writing(config),
        console.progress_bar(
            run.progress, total=last, initial=run.step, desc="train", unit="step"
        ) as bar,
    ):
        while run.step < last and (run.playing or not run.interrupted()):
            step = run.step + 1
            with _profiled(run) if step == profiled else contextlib.nullcontext():
                row = train_step(run, more=step < last and profiled not in (step, step + 1))
            if row is None:
                break
            bar.set_postfix({shown: f"{row[shown]:.3f}"}, refresh=False)
            bar.update()
        run.save(final=True)


@contextlib.contextmanager
def _profiled(run: Session) -> Iterator[None]:
    with run.store.profiled():
        yield
    run.say(f"step {run.step}: the profiler's trace is in {run.store.workdir.path / 'profile'}")
