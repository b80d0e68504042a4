"""The training loop: roll out, learn, evaluate, log, save."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from lamer_jax import console
from lamer_jax.config import PROMPTING_METHODS, RL_METHODS, Config
from lamer_jax.errors import LamerError, printable
from lamer_jax.rollout.trials import Trials
from lamer_jax.run import (
    failures,
    games,
    health,
    hosts,
    memory,
    mesh,
    metrics,
    startup,
    transcripts,
)
from lamer_jax.run.checkpoints import Checkpoints
from lamer_jax.run.evaluation import held_out
from lamer_jax.run.experiment import Experiment
from lamer_jax.run.signals import Interrupted, deferred_signals
from lamer_jax.run.standing import Standing
from lamer_jax.run.workdir import Workdir
from lamer_jax.view.caveats import caveats

_RECALLED = 100  # rows, from which a resumed run knows for how long it has learned nothing


def train(
    config: Config, workdir: str | os.PathLike, progress: bool = True
) -> list[dict[str, Any]]:
    """Trains up to `train.steps`, resuming what `workdir` holds. Returns every step's metrics.

    On Ctrl-C or SIGTERM it saves the last whole step and raises a `KeyboardInterrupt`. With several
    processes each calls this alike, and the first writes the logs.
    """
    with startup.running(config):
        folder = Workdir(workdir)
        hosts.by_leader(folder.check, config)
        with (
            startup.prepared(config, folder) as (experiment, digests),
            contextlib.closing(Trainer(experiment, digests, folder, progress)) as trainer,
        ):
            trainer.train(config)
        return hosts.by_leader(folder.rows)


def _notes(config: Config) -> Iterator[str]:
    """What the method makes of the settings, where that is not plain from them."""
    if config.method in PROMPTING_METHODS:
        yield f"{config.method} does not train: the model is evaluated as it is."
    elif config.method in RL_METHODS:
        yield (
            f"{config.method} trains on {config.for_training().train.trials_per_task} single "
            f"attempts a task, and is evaluated as {config.trial.attempts} independent tries."
        )
    warm = config.train.warm_start
    if (warm.player or warm.trials) and not warm.steps:
        yield "There is no warm start, as train.warm_start.steps is 0."
    sparse = config.env.reward == "sparse" and config.env.name != "custom"
    if config.credit.attempt_reward == "improvement" and (sparse or config.method in RL_METHODS):
        yield (
            "credit.attempt_reward changes nothing here: it needs several attempts in training, "
            "and a reward for those that fail (env.reward: shaped)."
        )


def _agreed(signals: list[int]) -> int:
    """A signal that some process has had, or 0. So all of them stop at the same step."""
    return max(hosts.gather(signals[0] if signals else 0))


class _Outcome(NamedTuple):
    """Of a training step, on the host."""

    trials: Trials
    advantage: np.ndarray
    row: dict[str, Any]


class Trainer:
    """A step is logged before it is saved, so the log never lags behind a checkpoint."""

    def __init__(
        self, experiment: Experiment, digests: dict[str, str], workdir: Workdir, progress: bool
    ) -> None:
        self.experiment, self.workdir = experiment, workdir
        self.progress = progress and hosts.leads()
        self.now = Standing(experiment, digests, workdir, self.progress)
        self._health = health.Health(experiment.config)
        self._caveats: set[str] = set()

    @property
    def config(self) -> Config:
        return self.now.config

    def close(self) -> None:
        self.now.logbook.close()

    def train(self, config: Config, until: int | None = None) -> None:
        """`config` is the experiment's, but for `train.steps`, which is the default of `until`."""
        now, last = self.now, config.last_step if until is None else until
        with (
            self._writing(config) as (checkpoints, signals),
            console.progress_bar(
                self.progress, total=last, initial=now.step, desc="train", unit="step"
            ) as bar,
        ):
            playing = None
            while now.step < last and (playing or not _agreed(signals)):
                with self._profiled(now.step + 1):
                    trials, seconds = self._finish(*playing or self._start())
                    if _agreed(signals):  # The weights are still those of this step: save at once.
                        break
                    self._review(trials)
                    outcome, playing = self._learn(trials, None, seconds), None
                scores = self._scores(outcome)
                # The next rollout runs while this step is logged. A save would queue up behind it.
                pause = bool(scores) or now.step % config.checkpoint.every == 0
                waits = pause or now.step in (last, (config.log.profile_step or 0) - 1)
                if not waits and not _agreed(signals):
                    playing = self._start()
                row = hosts.by_leader(self._log, outcome, scores)
                shown = f"train/pass@{self.experiment.training.trial.attempts}"
                bar.set_postfix({shown: f"{row[shown]:.3f}"}, refresh=False)
                bar.update()
                if pause:
                    self._keep(checkpoints)
            self._save(checkpoints)

    def rollout(self) -> tuple[Trials, float]:
        """The next step's batch, and its seconds."""
        self.now.refresh()
        trials, seconds = self._finish(*self._start())
        failures.review(self.experiment, trials.failed, failures.show)
        return trials, seconds

    def update(
        self, config: Config, trials: Trials, advantage: jax.Array | None, seconds: float
    ) -> dict[str, Any]:
        """The rest of one step. Returns its metrics."""
        with self._writing(config) as (checkpoints, _):
            outcome = self._learn(trials, advantage, seconds)
            scores = self._scores(outcome)
            row = hosts.by_leader(self._log, outcome, scores)
            if scores or self.now.step % config.checkpoint.every == 0:
                self._keep(checkpoints)
        return row

    def save(self) -> None:
        if self.now.unsaved:
            with self._writing(self.config) as (checkpoints, _):
                self._save(checkpoints)

    @contextlib.contextmanager
    def _writing(self, config: Config) -> Iterator[tuple[Checkpoints, list[int]]]:
        """Yields the signals so far too. After one, or a broken environment, saves and raises."""
        stop = None
        with self.now.claimed(config) as (checkpoints, resumed):
            if resumed:
                self._begin()
                self.now.save(checkpoints)  # a warm start
            with deferred_signals() as signals:
                try:
                    yield checkpoints, signals
                except failures.RepeatedFailures as error:
                    stop = error
                except health.Diverged as error:  # Nothing is saved, so no good one is replaced.
                    checkpoints.wait()
                    hosts.by_leader(self.now.logbook.report, True)
                    kept = hosts.by_leader(checkpoints.latest)
                    where = (
                        "There is no checkpoint."
                        if kept is None
                        else f"The checkpoint of step {kept} is kept."
                    )
                    raise LamerError(f"{error} {where}") from None
                if stop or _agreed(signals):
                    self._save(checkpoints)
                checkpoints.wait()
        step = self.now.step
        if stop:
            raise LamerError(f"{stop} The same command resumes from step {step}.") from None
        if number := _agreed(signals):
            raise Interrupted(number, f"Saved step {step}. The same command resumes from there.")

    def _begin(self) -> None:
        """Says where the run stands, and makes up for an evaluation that is missing there."""
        config, step, logbook = self.config, self.now.step, self.now.logbook
        rows = hosts.by_leader(lambda: self.workdir.rows()[-_RECALLED:])
        self._health = health.Health(config, rows)
        verb = "Resuming at" if rows or step else "Starting from"
        devices = mesh.describe(self.experiment.hardware, jax.device_count())
        self._say(
            f"{verb} step {step} of {config.last_step} in "
            f"{self.workdir.path}, on {devices} in {self.experiment.dtype}, with "
            f"{self.experiment.hardware.kernels}."
        )
        for note in (*_notes(config), *games.notes(config, self.experiment.dialogue.text)):
            self._say(note)
        for warning in (*health.obstacles(config), *hosts.by_leader(self.now.warnings)):
            self._warn(warning)
        if not self._due():
            return
        if not rows or rows[-1]["step"] != step:
            hosts.by_leader(logbook.log, {"step": step} | self.now.warmed | self._evaluate())
            hosts.by_leader(logbook.report, False)
        elif "eval/pass@1" not in rows[-1]:
            hosts.by_leader(logbook.amend, step, self._evaluate())

    def _keep(self, checkpoints: Checkpoints) -> None:
        """After a step that was evaluated or is to be saved."""
        step, config = self.now.step, self.config
        # First, as a run whose last step is saved has nothing left to do.
        hosts.by_leader(self.now.logbook.report, step == config.last_step)
        # Weights that give no finite gradient must not push a good checkpoint out.
        due = step % config.checkpoint.every == 0 and not self._health.futile
        if due or step == config.last_step:
            self.now.save(checkpoints)

    def _save(self, checkpoints: Checkpoints) -> None:
        self.now.save(checkpoints)
        hosts.by_leader(self.now.logbook.report, True)

    def _due(self) -> bool:
        """Whether the step is evaluated."""
        return self.now.step % self.config.eval.every == 0 or self.now.step == self.config.last_step

    def _start(self) -> tuple[Trials, float]:
        """Returns at once, with the time."""
        start = time.perf_counter()
        with memory.explained(self.config, "rollout"):
            return self.experiment.train_rollout(self.now.learner.model, self.now.step + 1), start

    def _finish(self, trials: Trials, start: float) -> tuple[Trials, float]:
        with memory.explained(self.config, "rollout"):
            return jax.block_until_ready(trials), time.perf_counter() - start

    def _review(self, trials: Trials) -> None:
        failures.review(self.experiment, trials.failed, self._reporter(f"step {self.now.step + 1}"))

    def _learn(self, trials: Trials, advantage: jax.Array | None, rollout: float) -> _Outcome:
        now, start = self.now, time.perf_counter()
        with memory.explained(self.config, "update"):
            now.learner, *rest = self.experiment.learn(now.learner, trials, now.step + 1, advantage)
            now.step += 1
            trials, learned, credit = hosts.fetch((trials, *rest))
        seconds = time.perf_counter() - start
        sums = self.experiment.totals(trials, self.experiment.training.trial.attempts)
        learned["zero_advantage"] = np.mean(credit[trials.live] == 0)
        row = {"step": now.step} | metrics.of_step(sums, learned, rollout, seconds)
        return _Outcome(trials, credit, row)

    def _scores(self, outcome: _Outcome) -> dict[str, Any]:
        try:
            if note := self._health.check(outcome.row):
                self._warn(note)
            return self._evaluate() if self._due() else {}
        except (failures.RepeatedFailures, health.Diverged):
            hosts.by_leader(self._log, outcome, {})
            raise

    def _log(self, outcome: _Outcome, scores: dict[str, Any]) -> dict[str, Any]:
        step, trials, log = self.now.step, outcome.trials, self.config.log
        if step == 1 or step % log.trials_every == 0:
            some = transcripts.of_training(
                self.experiment, trials, step, outcome.advantage, log.trials
            )
            self.workdir.write_trials(step, "train", some)
        if skipped := outcome.row["train/skipped_updates"]:
            self._warn(f"step {step}: skipped {skipped} update(s) with a non-finite gradient")
        row = outcome.row | {"time/peak_bytes": memory.peak_bytes()} | scores
        self.now.logbook.log(row)
        return row

    @contextlib.contextmanager
    def _profiled(self, step: int) -> Iterator[None]:
        if step != self.config.log.profile_step or not hosts.leads():
            yield
            return
        with jax.profiler.trace(str(self.workdir.path / "profile")):
            yield
        self._say(f"step {step}: the profiler's trace is in {self.workdir.path / 'profile'}")

    def _evaluate(self) -> dict[str, Any]:
        step, start = self.now.step, time.perf_counter()
        (row, outcomes), some = held_out(
            self.experiment,
            self.now.learner.model,
            step,
            self.progress,
            self._reporter(f"evaluation at step {step}"),
        )
        hosts.by_leader(self.workdir.write_trials, step, "eval", some)
        hosts.by_leader(self.workdir.write_outcomes, step, outcomes.as_json())
        passes = [
            f"{name[5:]} {value:.3f}"
            for name, value in row.items()
            if name.startswith("eval/pass@")
        ]
        tasks = "all tasks, not held out:" if self.config.eval.split == "all" else "held-out"
        kind = self.config.eval.memory
        tasks += "" if kind == "own" else f" ({kind} memory)"
        self._say(f"step {step}: {tasks} {', '.join(passes)}")
        for caveat in caveats(row):
            if caveat not in self._caveats:
                self._caveats.add(caveat)
                self._warn(f"step {step}: {caveat}")
        return row | {"time/eval": time.perf_counter() - start}

    def _reporter(self, when: str) -> Callable[[list[str]], None]:
        def report(causes: list[str]) -> None:
            text = "".join(f"# In {when}\n{printable(cause)}\n\n" for cause in causes)
            self.workdir.append("failures.log", text.encode())
            path = self.workdir.path / "failures.log"
            self._warn(f"{when}: {len(causes)} trial(s) failed, and are left out. See {path}")

        return report

    def _say(self, text: str) -> None:
        if self.progress:
            console.say(text)

    def _warn(self, text: str) -> None:
        """Whether or not progress is shown."""
        if hosts.leads():
            console.say(text)
