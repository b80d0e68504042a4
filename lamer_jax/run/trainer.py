"""The training loop: roll out, learn, evaluate, log, save."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from lamer_jax.config import PROMPTING_METHODS, RL_METHODS, Config
from lamer_jax.errors import LamerError
from lamer_jax.learn.update import Learner
from lamer_jax.rollout.trials import Trials
from lamer_jax.run import failures, games, hosts, memory, mesh, metrics, startup
from lamer_jax.run.checkpoints import Checkpoints
from lamer_jax.run.evaluation import held_out
from lamer_jax.run.experiment import Experiment
from lamer_jax.run.signals import Interrupted, deferred_signals
from lamer_jax.run.transcripts import transcript
from lamer_jax.run.workdir import Workdir


def train(
    config: Config, workdir: str | os.PathLike, progress: bool = True
) -> list[dict[str, Any]]:
    """Trains up to `train.steps`, resuming what `workdir` holds. Returns every step's metrics.

    On Ctrl-C or SIGTERM it saves the last whole step and raises a `KeyboardInterrupt`. With several
    processes each calls this alike, and the first writes the logs.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(startup.running(config))
        run = Workdir(workdir)
        hosts.by_leader(run.check, config)
        experiment, digests = stack.enter_context(startup.prepared(config))
        new = not hosts.by_leader(run.config_file.exists)
        # A new run reads its weights before it writes anything, so a bad file leaves no workdir.
        learner = _first_learner(experiment) if new else None
        hosts.by_leader(stack.enter_context, run.claim(config, digests))
        with hosts.together():
            run.check_shared(config.cluster.timeout)
        checkpoints = stack.enter_context(Checkpoints(run.checkpoints, config.checkpoint.keep))
        saved = hosts.by_leader(checkpoints.latest)
        hosts.by_leader(_check_resumable, run, saved, config.last_step)
        if saved is not None:
            with memory.explained(config, "weights"):
                learner = checkpoints.restore(saved, experiment.abstract_learner())
            learner = learner._replace(model=startup.completed(experiment, learner.model))
        trainer = _Trainer(experiment, run, learner or _first_learner(experiment), progress)
        del learner
        hosts.by_leader(run.rewind, saved or 0)
        hosts.by_leader(run.write_config, config)
        trainer.train_from(saved or 0, checkpoints)
        return hosts.by_leader(run.rows)


def _first_learner(experiment: Experiment) -> Learner:
    model = startup.initial_model(experiment)
    with memory.explained(experiment.config, "weights"):
        return jax.block_until_ready(experiment.start_learner(model))


def _check_resumable(run: Workdir, saved: int | None, steps: int) -> None:
    rows = run.rows()
    if saved is None:
        # A save waits for the one before, so a kill cannot leave the log further ahead than this.
        if rows and rows[-1]["step"] > 2 * run.config().checkpoint.every:
            raise LamerError(
                f"{run.path} has metrics up to step {rows[-1]['step']} but no checkpoint, and "
                "starting again would erase them. Put checkpoints/ back, or use another --workdir."
            )
        return
    if steps < saved:
        raise LamerError(
            f"{run.path} has already reached step {saved}. Raise train.steps above that, "
            "or evaluate it with `lamer eval`."
        )


def _notes(config: Config) -> Iterator[str]:
    """What the method makes of the settings, where that is not plain from them."""
    if config.method in PROMPTING_METHODS:
        yield f"{config.method} does not train: the model is evaluated as it is."
    elif config.method in RL_METHODS:
        yield (
            f"{config.method} trains on {config.for_training().train.trials_per_task} single "
            f"attempts a task, and is evaluated as {config.trial.attempts} independent tries."
        )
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
    learned: dict[str, np.ndarray]
    advantage: np.ndarray
    rollout: float  # seconds
    update: float


class _Trainer:
    def __init__(
        self, experiment: Experiment, run: Workdir, learner: Learner, progress: bool
    ) -> None:
        self.experiment = experiment
        self.config = experiment.config
        self.run = run
        self.learner = learner
        self.progress = progress and hosts.leads()

    def train_from(self, saved: int, checkpoints: Checkpoints) -> None:
        """A step is logged before it is saved, so the log never lags behind a checkpoint."""
        config, last = self.config, self.config.last_step
        rows = hosts.by_leader(lambda: self.run.rows()[-1:])
        devices = mesh.describe(self.experiment.hardware, jax.device_count())
        self._say(
            f"{'Resuming at' if rows else 'Starting from'} step {saved} of {last} in "
            f"{self.run.path}, on {devices} in {self.experiment.dtype}."
        )
        for note in (*_notes(config), *games.notes(config, self.experiment.dialogue.text)):
            self._say(note)
        if saved == 0 and not rows:
            hosts.by_leader(self.run.log, {"step": 0} | self._evaluate(0))
        elif (
            rows and rows[0]["step"] == saved and self._due(saved) and "eval/pass@1" not in rows[0]
        ):
            hosts.by_leader(self.run.amend, self._evaluate(saved))
        with (
            deferred_signals() as signals,
            tqdm(
                total=last,
                initial=saved,
                desc="train",
                unit="step",
                mininterval=0.2 if sys.stderr.isatty() else 10,
                disable=not self.progress,
            ) as bar,
        ):
            step, playing, stop = saved, None, None
            while step < last and (playing or not _agreed(signals)):
                with self._profiled(step + 1):
                    trials, seconds = self._finish(*playing or self._start(step + 1))
                    if _agreed(signals):  # The weights are still those of `step`: save at once.
                        break
                    try:
                        report = self._reporter(f"step {step + 1}")
                        failures.review(self.experiment, trials.failed, report)
                    except failures.RepeatedFailures as error:
                        stop = error
                        break
                    step, playing = step + 1, None
                    outcome = self._learn(step, trials, seconds)
                try:
                    scores = self._evaluate(step) if self._due(step) else {}
                except failures.RepeatedFailures as error:
                    hosts.by_leader(self._log, step, outcome, {})
                    stop = error
                    break
                saving = step % config.checkpoint.every == 0
                # The next rollout runs while this step is logged. A save would queue up behind it.
                waits = saving or step in (last, (config.log.profile_step or 0) - 1)
                if not waits and not _agreed(signals):
                    playing = self._start(step + 1)
                row = hosts.by_leader(self._log, step, outcome, scores)
                shown = f"train/pass@{self.experiment.training.trial.attempts}"
                bar.set_postfix({shown: f"{row[shown]:.3f}"}, refresh=False)
                bar.update()
                if saving:
                    checkpoints.save(saved := step, self.learner)
            if step > saved:
                checkpoints.save(step, self.learner)
            checkpoints.wait()
        if stop:
            raise LamerError(f"{stop} The same command resumes from step {step}.") from None
        if number := _agreed(signals):
            raise Interrupted(number, f"Saved step {step}. The same command resumes from there.")

    def _due(self, step: int) -> bool:
        """Whether the step is evaluated."""
        return step % self.config.eval.every == 0 or step == self.config.last_step

    def _start(self, step: int) -> tuple[Trials, float]:
        """Returns at once, with the time."""
        start = time.perf_counter()
        with memory.explained(self.config, "rollout"):
            return self.experiment.train_rollout(self.learner.model, step), start

    def _finish(self, trials: Trials, start: float) -> tuple[Trials, float]:
        with memory.explained(self.config, "rollout"):
            return jax.block_until_ready(trials), time.perf_counter() - start

    def _learn(self, step: int, trials: Trials, rollout_seconds: float) -> _Outcome:
        start = time.perf_counter()
        with memory.explained(self.config, "update"):
            self.learner, learned, advantage = self.experiment.learn(self.learner, trials, step)
            trials, learned, advantage = hosts.fetch((trials, learned, advantage))
        return _Outcome(trials, learned, advantage, rollout_seconds, time.perf_counter() - start)

    def _log(self, step: int, outcome: _Outcome, scores: dict[str, Any]) -> dict[str, Any]:
        trials, log = outcome.trials, self.config.log
        if step == 1 or step % log.trials_every == 0:
            words = self.experiment.dialogue.vocabulary
            text = transcript(trials, words, log.trials, outcome.advantage)
            self.run.write_trials(step, "train", text)
        if skipped := outcome.learned["skipped_updates"]:
            self._say(f"step {step}: skipped {skipped} update(s) with a non-finite gradient")
        sums = self.experiment.totals(trials, self.experiment.training.trial.attempts)
        figures = metrics.of_step(sums, outcome.learned, outcome.rollout, outcome.update)
        row = {"step": step} | figures | {"time/peak_bytes": memory.peak_bytes()} | scores
        self.run.log(row)
        return row

    @contextlib.contextmanager
    def _profiled(self, step: int) -> Iterator[None]:
        if step != self.config.log.profile_step or not hosts.leads():
            yield
            return
        with jax.profiler.trace(str(self.run.path / "profile")):
            yield
        self._say(f"step {step}: the profiler's trace is in {self.run.path / 'profile'}")

    def _evaluate(self, step: int) -> dict[str, Any]:
        start = time.perf_counter()
        row, text = held_out(
            self.experiment,
            self.learner.model,
            step,
            self.progress,
            self._reporter(f"evaluation at step {step}"),
        )
        hosts.by_leader(self.run.write_trials, step, "eval", text)
        passes = [
            f"{name[5:]} {value:.3f}"
            for name, value in row.items()
            if name.startswith("eval/pass@")
        ]
        tasks = "all tasks, not held out:" if self.config.eval.split == "all" else "held-out"
        kind = self.config.eval.memory
        tasks += "" if kind == "own" else f" ({kind} memory)"
        self._say(f"step {step}: {tasks} {', '.join(passes)}")
        return row | {"time/eval": time.perf_counter() - start}

    def _reporter(self, when: str) -> Callable[[list[str]], None]:
        def report(causes: list[str]) -> None:
            text = "".join(f"# In {when}\n{failures.printable(cause)}\n\n" for cause in causes)
            path = self.run.log_failures(text)
            self._say(f"{when}: {len(causes)} trial(s) failed, and are left out. See {path}")

        return report

    def _say(self, text: str) -> None:
        if self.progress:
            tqdm.write(text, file=sys.stderr)
