"""A run as an object, for notebooks and scripts."""

import contextlib
import math
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar

import jax

from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.algorithm.core import Algorithm
from lamer_jax.algorithm.hook_checks import check_advantage_shape
from lamer_jax.algorithm.limits import Outgrown
from lamer_jax.config import PROMPTING_METHODS, Config, trust
from lamer_jax.config.loading import check_for_evaluation, load_config, refuse_idle
from lamer_jax.config.notes import check_best
from lamer_jax.config.overrides import flatten, with_overrides
from lamer_jax.distributed import hosts
from lamer_jax.errors import LamerError
from lamer_jax.evaluation import transcripts
from lamer_jax.evaluation.players import ModelPlayer, show_failures
from lamer_jax.evaluation.suites import evaluate_all
from lamer_jax.learn.update import TrainState
from lamer_jax.rollout.trials import Trials
from lamer_jax.runtime import startup
from lamer_jax.runtime.growing import grown
from lamer_jax.storage import store
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tools import evaluate as evaluation
from lamer_jax.tools import play
from lamer_jax.tools.keeping import Keeper
from lamer_jax.training.batches import Batches, PlayedBatch
from lamer_jax.training.callback import Callback, checked
from lamer_jax.training.log import RunLog
from lamer_jax.training.loop import train_steps
from lamer_jax.training.session import Session
from lamer_jax.training.trainer import train_until
from lamer_jax.view.transcript import Transcript

T = TypeVar("T")

_RUNS = "runs"  # the folder for runs that are given no workdir


def _new_workdir(config: Config) -> str:
    """Returns a folder that no run has. It is made when something is written."""
    return f"{_RUNS}/{config.env.name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def _before_exit(call: Callable[[], Any]) -> None:
    """`atexit` is too late: by then Python has stopped the threads that write checkpoints."""
    owner = os.getpid()  # A forked child runs these calls too.
    threading._register_atexit(lambda: os.getpid() == owner and call())  # type: ignore[attr-defined]


def _save(session: Session, log: RunLog) -> None:
    """Writes a checkpoint, if there have been updates since the last one."""
    if session.has_updates:
        with startup.running(session.config):
            if session.unsaved:
                with session.writing(session.config, log.begin):
                    session.save(final=True)


class Run:
    """An experiment that keeps its weights and compiled programs between calls.

    `config` is a `Config`, the name of a preset, or the path of a YAML file. If `workdir` already
    holds this experiment, the run resumes it. Without a `workdir`, the run trains in a new folder
    under `runs/`. The workdir is locked only during a call. Unsaved updates are saved when the run
    is closed or deleted, and when Python exits.

    If you give a `step`, which is a step number or "best", the run is opened at that checkpoint.
    Such a run can do everything except train.
    """

    def __init__(
        self,
        config: Config | str | os.PathLike,
        workdir: str | os.PathLike | None = None,
        progress: bool = True,
        step: int | str | None = None,
    ) -> None:
        config = config if isinstance(config, Config) else load_config(config)
        check_best(config)
        if workdir is None:
            with startup.running(config):
                workdir = hosts.gather(_new_workdir(config))[0]
        self._workdir = Workdir(Workdir(workdir).absolute)
        self._progress, self._pinned = progress, step
        self._open(config)

    @classmethod
    def load(
        cls,
        workdir: str | os.PathLike,
        overrides: Mapping[str, Any] | None = None,
        progress: bool = True,
        step: int | str | None = None,
        trust_remote_code: bool = False,
    ) -> Self:
        """Opens the run in `workdir` on this machine's devices.

        Another process may be training the run at the same time. `overrides` changes keys of the
        stored config. For `trust_remote_code`, see `evaluate`.
        """
        config = Workdir(workdir).config_here(overrides, trust_remote_code, trust.OF_TRAINING)
        return cls(config, workdir, progress, step)

    def _open(self, config: Config) -> None:
        with contextlib.ExitStack() as stack:
            with startup.running(config):
                store.check(self._workdir, config, {})
                self._callback = checked(config.train.callback)
                algorithm, digests = stack.enter_context(startup.prepared(config, self._workdir))
                store.check(self._workdir, config, digests)
            self._session = Session(algorithm, digests, self._workdir, self._progress, self._pinned)
            self._log = RunLog(self._session)
            stack.callback(self._session.close)
            if self._pinned is not None:  # Now, before the run that trains there replaces it.
                with startup.running(config):
                    self._session.refresh()
            stack.callback(_save, self._session, self._log)
            self._release = weakref.finalize(self, stack.pop_all().close)
        _before_exit(self._release)
        # By the id of a batch's rewards, while they exist: its seconds and its step.
        self._rolled_out: dict[int, tuple[float, int]] = {}

    def _grow(self, error: Outgrown) -> None:
        """Opens the run again, with the larger limits that a text needs."""
        config = grown(self.config, error)
        self.close()
        self._open(config)

    def _growing(self, call: Callable[[], T]) -> T:
        """Returns `call()`, which is begun again whenever a text outgrows a limit."""
        while True:
            try:
                with self._current():
                    return call()
            except Outgrown as error:
                self._grow(error)

    @property
    def algorithm(self) -> Algorithm:
        """The `Algorithm` that the run trains with, as `build` returns it."""
        return self._session.algorithm

    @property
    def state(self) -> TrainState:
        """A copy of the run's `TrainState`, which you can pass to the functions of `algorithm`."""
        with self._current():
            return jax.device_put(self._session.state, may_alias=False)

    @property
    def config(self) -> Config:
        """The run's config, including any token limits that were measured at start-up."""
        return self._session.config

    @property
    def workdir(self) -> str:
        """The absolute path of the run's workdir."""
        return self._workdir.absolute

    @property
    def step(self) -> int:
        """The number of batches that the weights have been trained on."""
        with self._current():
            return self._session.step

    @property
    def environment(self) -> str:
        """The name in `train.mix` of the next step's environment, or "" if there is no mix."""
        with self._current():
            return self._session.next_environment.name

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The logged metrics, as one flat dictionary for each step.

        You can pass the list to `pandas.DataFrame`.
        """
        return self._workdir.rows()

    def transcripts(self, step: int | None = None) -> list[Transcript]:
        """Returns the trials that were logged at `step`, by default the latest step with any."""
        steps = self._workdir.trial_steps()
        if step is not None and step not in steps:
            raise LamerError(f"No trials were logged at step {step}. Choose from {steps}.")
        return self._workdir.transcripts(steps[-1] if step is None else step) if steps else []

    def train(self, steps: int | None = None, callback: Callback | None = None) -> Self:
        """Trains for `steps` more steps, or by default up to `train.steps`, and returns the run.

        The run saves a checkpoint at the end, and also when it is interrupted. If you pass a
        `callback`, it replaces `train.callback`.
        """
        if steps is not None and (
            type(steps) is bool or not hasattr(steps, "__index__") or steps < 0
        ):
            raise LamerError(
                f"Cannot train for {steps!r} steps. Give a whole number that is 0 or more."
            )
        now = self.step
        until = max(self.config.last_step, now) if steps is None else now + int(steps)
        hook = checked(callback) or self._callback
        self._growing(
            lambda: train_until(self._session, self._log, self._reaching(until), until, hook)
        )
        return self

    def rollout(self) -> Trials:
        """Plays the batch of the next step, and returns its `Trials`.

        Repeated calls return the same batch until the next update.
        """

        def play() -> PlayedBatch:
            return Batches(self._session, lambda _, causes: show_failures(causes)).play()

        trials, seconds, _ = self._growing(play)
        self._rolled_out[id(trials.reward)] = seconds, self._session.step + 1
        weakref.finalize(trials.reward, self._rolled_out.pop, id(trials.reward), None)
        return trials

    def advantages(self, trials: Trials) -> jax.Array:
        """Returns the advantage of each step of `trials`, float[tasks, trials, steps].

        It uses `credit.advantage_function` if that is set, and otherwise `credit.estimator`.
        """
        with self._current():
            return self.algorithm.advantages(trials, self._origin(trials)[0].name)

    def update(self, trials: Trials, advantage: Any = None) -> dict[str, Any]:
        """Trains on a batch from `rollout`, and returns the metrics of that step.

        Like `train`, it also evaluates and saves when those are due. `advantage` defaults to
        `advantages(trials)`. To give each token its own advantage, pass an array with the shape of
        `trials.log_probs`.
        """
        with self._current():
            run, log, step = self._session, self._log, self._session.step + 1
            env, seconds, _ = self._origin(trials)
            if env is not run.next_environment:
                raise LamerError(
                    f"These trials are of {env.name}, and the next step trains on "
                    f"{run.next_environment.name}. Call rollout() again. To train on one batch "
                    "several times, set train.epochs."
                )
            if advantage is not None:
                check_advantage_shape("The advantage", advantage, trials)
            batches = Batches(run, log.failures, PlayedBatch(trials, seconds, advantage))
            try:
                with run.writing(self._reaching(step), log.begin):
                    (row,) = train_steps(run, log, batches, step, self._callback)
                return row
            except Outgrown as error:  # in the evaluation, which `train` then makes up for
                self._grow(error)
        if self.step != step:
            raise LamerError(
                "The token limits have grown, so these trials no longer fit the run. Call "
                "rollout() again."
            )
        return self.train(0).metrics[-1]

    def read(self, trials: Trials, advantage: Any = None) -> list[Transcript]:
        """Converts a batch from `rollout` into a list of readable `Transcript` objects.

        The list begins with the first trial of each task.
        """
        with self._current():
            env, _, step = self._origin(trials)
            if advantage is not None:
                check_advantage_shape("The advantage", advantage, trials)
            trials, advantage = hosts.fetch((trials, advantage))
        return transcripts.of_training(env, trials, step, advantage)

    def evaluate(
        self, overrides: Mapping[str, Any] | None = None, out: str | os.PathLike | None = None
    ) -> dict[str, Any]:
        """Evaluates the current weights on held-out tasks, and returns the metrics.

        The metrics are not logged. If you pass `overrides`, such as `{"trial.attempts": 6}`, the
        run first saves a checkpoint and then compiles new programs. `out` is the path of a new
        Parquet file that receives all trials.
        """
        keeper = Keeper(out)

        def as_it_is() -> dict[str, Any]:
            now, environments = self._session, self.algorithm.environments
            player = ModelPlayer(now.state.params, now.key)
            keeper.start()
            inputs = player, now.step, now.progress, show_failures, now.trained_tasks
            scores, _ = evaluate_all(environments, *inputs, keeper.keep)
            keeper.finish(self.algorithm, scores.metrics)
            return {"step": now.step} | evaluation.with_caveats(scores.metrics)

        if not overrides:
            return self._growing(as_it_is)
        with self._current():
            now, progress = self._session, self._session.progress
            check_for_evaluation(overrides, restored=True, credited=out is not None)
            config = with_overrides(self.config, overrides)
            refuse_idle(config, overrides)
            self.save()
        if not now.step and not self.config.starts_trained:
            return evaluation.evaluate(config, progress=progress, out=out)
        return evaluation.evaluate(config, self.workdir, now.step, progress, out=out)

    def play(self, task: Any = 1, environment: str | None = None, start: Any = None) -> Transcript:
        """Plays one trial with the current weights, and returns its `Transcript`.

        `task` is the number of a held-out task, counted from 1. The trial is the same one that an
        evaluation plays on that task.

        To play your own task, pass `start` instead. It can be a board written as text, a game's
        state, a text environment's task or task id, or a row of a dataset.

        `environment` is a name in `train.mix` or `eval.suites`. It defaults to the first
        environment that the run trains on.
        """

        def by_model() -> Transcript:
            now, env = self._session, self.algorithm.environments.named(environment)
            return play.by_model(env, now.state.params, now.step, task, start)

        return self._growing(by_model)

    def save(self) -> None:
        """Writes a checkpoint, if there have been updates since the last one."""
        with self._running():
            _save(self._session, self._log)

    def close(self) -> None:
        """Saves any updates, and stops the loggers and the workers of text environments."""
        try:
            self._release()
        finally:
            self._session.forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Run of {self.algorithm.title}, in {self.workdir}>"

    def _repr_html_(self) -> str:
        from lamer_jax.view import curves, pages, runs, summary

        name = self._workdir.path.name
        arm = runs.Arm(name, [runs.Logged(name, flatten(self.config), self.metrics)])
        return pages.render("cell.html", summary=summary.summary([arm]), charts=curves.charts(arm))

    def _running(self) -> contextlib.AbstractContextManager[None]:
        if not self._release.alive:
            raise LamerError("This run is closed. Open its workdir again with Run.load.")
        return startup.running(self.config)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with self._running():
            self._session.refresh()
            yield

    def _reaching(self, step: int) -> Config:
        """The config, with `train.steps` raised if need be."""
        if step <= self.config.last_step:
            return self.config
        if self.config.method in PROMPTING_METHODS:
            raise LamerError(
                f"The method {self.config.method} does not train. Evaluate the run instead, or set "
                "method to one that trains."
            )
        return with_overrides(self.config, {"train.steps": step})

    def _origin(self, trials: Trials) -> tuple[BoundEnvironment, float, int]:
        """Checks a batch, and returns its environment, its rollout's seconds and its step.

        A batch that `rollout` has not made is taken for the next step's.
        """
        env = self._session.next_environment
        if isinstance(trials, Trials) and len(self.algorithm.environments) > 1:
            env = self.algorithm.environments[int(hosts.fetch(trials.environment).max())]
        expected = env.trial_shapes()
        # The tokens are left out, as prompts that a user has replaced may be longer.
        if not isinstance(trials, Trials) or any(
            getattr(ours, "shape", None) != theirs.shape
            for ours, theirs in zip(trials._replace(tokens=expected.tokens), expected, strict=True)
        ):
            raise LamerError(
                f"This run takes only whole batches, of shape {expected.reward.shape}. Pass the "
                "Trials that its rollout() returns."
            )
        return env, *self._rolled_out.get(id(trials.reward), (math.nan, self._session.step + 1))
