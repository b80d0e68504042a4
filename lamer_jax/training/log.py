"""What a run records and says about its steps: metrics, evaluations, trials and warnings."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.algorithm.environments import environment_notes
from lamer_jax.config import mix
from lamer_jax.config.notes import method_notes, obstacles
from lamer_jax.distributed import hosts, mesh
from lamer_jax.errors import LamerError
from lamer_jax.evaluation import reply_checks
from lamer_jax.evaluation.players import ModelPlayer
from lamer_jax.evaluation.suites import evaluate_all
from lamer_jax.evaluation.totals import totals
from lamer_jax.evaluation.transcripts import of_training
from lamer_jax.rollout import metrics as metrics_of
from lamer_jax.rollout.trials import Trials
from lamer_jax.runtime import out_of_memory
from lamer_jax.training.batches import PlayedBatch
from lamer_jax.training.health import Health
from lamer_jax.training.session import Session
from lamer_jax.view.caveats import caveats
from lamer_jax.view.headline import is_evaluation, scores_in_words
from lamer_jax.view.metric_names import of_environment, prefixed
from lamer_jax.view.transcript import Transcript

Row = dict[str, Any]

_FIRST_STEPS = 3  # whose replies are checked for their format
_RECALLED = 100  # rows, from which a resumed run knows for how long it has learned nothing
# In a mix these stand without an environment's name too.
_OF_THE_WEIGHTS = (
    *("loss", "logprob_gap", "grad_norm", "learning_rate"),
    *("largest_weight", "skipped_updates"),
)


class Outcome(NamedTuple):
    """What a training step has computed, on the host."""

    env: BoundEnvironment
    trials: Trials
    advantages: np.ndarray  # one for each step, or for each token
    metrics: dict[str, np.ndarray]  # of the update
    seconds: tuple[float, float]  # of the rollout, and of the update

    @classmethod
    def fetch(
        cls,
        env: BoundEnvironment,
        batch: PlayedBatch,
        advantages: Any,
        metrics: Any,
        seconds: float,
    ) -> Self:
        """Copies a step's arrays to the host. `seconds` are those of the update."""
        trials, metrics = hosts.fetch((batch.trials, metrics))
        if isinstance(advantages, jax.Array):
            advantages = hosts.fetch(advantages)
        return cls(env, trials, advantages, metrics, (batch.seconds, seconds))


class RunLog:
    """The log of one session. Its methods need the session to be `writing`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.health = Health(session.config.last_step)
        self._caveats: set[str] = set()  # those that have been said
        self._steps = collections.Counter[str]()  # of this session, by environment

    def begin(self) -> None:
        """Says where the run stands, and makes up for an evaluation that is missing there."""
        session, store, step = self._session, self._session.store, self._session.step
        warnings, rows = store.resume(step), store.rows(_RECALLED)
        store.checkpoints.prepare(session.state)
        self.health = Health(session.config.last_step, rows)
        self._introduce(resumes=bool(rows or step))
        for warning in (*obstacles(session.config), *warnings):
            hosts.say(warning)

        is_logged = bool(rows) and rows[-1]["step"] == step
        is_due = self.evaluation_is_due()
        if not is_logged and (is_due or step == 0):
            row = {"step": step} | session.origin
            if is_due:
                row |= self.evaluate()
            store.log(row | {"time/compile": session.algorithm.runner.take_seconds()})
            store.report(final=False)
        elif is_due and not is_evaluation(rows[-1]):
            store.amend(step, self.evaluate())

    def check_health(self, row: Row, outcome: Outcome) -> None:
        """Warns of a step that learns nothing, and raises an error if the run has diverged."""
        self._steps[outcome.env.name] += 1
        if self._steps[outcome.env.name] <= _FIRST_STEPS:
            reply_checks.warn(outcome.env, outcome.trials)
        if np.isfinite(row["train/grad_norm"]):
            self._session.store.checkpoints.confirm(self._session.step - 1)
        for warning in self.health.check(row):
            hosts.say(warning)

    @contextlib.contextmanager
    def keeping_on_error(self, row: Row) -> Iterator[None]:
        """Logs the row as it then stands, if the block raises a `LamerError`."""
        try:
            yield
        except LamerError:
            self._session.store.log(row)
            raise

    def transcripts(self, outcome: Outcome) -> list[Transcript]:
        """Returns the trials of a step that are to be written out. Most steps have none."""
        count = self._session.config.log.trials if self._shows_trials() else 0
        return of_training(
            outcome.env, outcome.trials, self._session.step, outcome.advantages, count
        )

    def write(self, row: Row, trials: list[Transcript], report: bool, final: bool) -> None:
        """Logs a step. With `report` it also writes the run's page, which is `final` at the end."""
        self._session.store.log(row, trials)
        if report:
            self._session.store.report(final=final)

    def failures(self, when: str, causes: list[str]) -> None:
        """Writes why trials have failed to failures.log, and says so."""
        store = self._session.store
        store.log_failures(when, causes)
        hosts.say(
            f"{when}: {len(causes)} trial(s) failed. See {store.workdir.path / 'failures.log'}"
        )

    @contextlib.contextmanager
    def profiled(self, step: int) -> Iterator[None]:
        """Records a step with JAX's profiler, if it is `log.profile_step`."""
        store = self._session.store
        if step != self._session.config.log.profile_step:
            yield
            return
        with store.profiled():
            yield
        self._say(f"step {step}: the profiler's trace is in {store.workdir.path / 'profile'}")

    def row(self, outcome: Outcome) -> Row:
        """Returns the metrics of a step's rollout and update."""
        env, trials, advantages, learned, seconds = outcome
        is_zero = advantages == 0
        if is_zero.ndim > trials.live.ndim:
            is_zero = is_zero.all(-1, where=trials.reply_mask)
        learned = learned | {"zero_advantage": np.mean(is_zero[trials.live])}
        sums = totals(env, trials, env.config.for_training().trial.attempts)
        row = metrics_of.of_step(sums, learned, *seconds)
        if not self._session.algorithm.follows_rate:
            row["train/learning_rate"] = None
        common = {
            key: value
            for key, value in row.items()
            if key.startswith("time/") or key.removeprefix("train/") in _OF_THE_WEIGHTS
        }
        peak = {"time/peak_bytes": out_of_memory.peak_bytes()}
        return {"step": self._session.step} | prefixed(row, env.name) | common | peak

    def _shows_trials(self) -> bool:
        """Trials are shown at each environment's first step since a multiple of `trials_every`."""
        step, environments = self._session.step, self._session.algorithm.environments
        since = max(step - step % self._session.config.log.trials_every, 1)
        env = environments.at(step)
        return all(environments.at(earlier) is not env for earlier in reversed(range(since, step)))

    def evaluation_is_due(self) -> bool:
        """Returns whether the config asks for an evaluation at this step."""
        step, config = self._session.step, self._session.config
        if not config.eval.every:
            return False
        return step % config.eval.every == 0 or step == config.last_step

    def evaluate(self) -> Row:
        """Scores the weights on held-out tasks, stores the outcomes, and returns the metrics."""
        session, step, clock = (
            self._session,
            self._session.step,
            self._session.algorithm.runner.clock,
        )
        start = clock()
        report = functools.partial(self.failures, f"evaluation at step {step}")
        player = ModelPlayer(session.state.params, session.key)
        (row, outcomes), some = evaluate_all(
            session.algorithm.environments,
            player,
            step,
            session.progress,
            report,
            session.trained_tasks,
        )
        session.store.best.check(row)
        session.store.best.note({"step": step} | row)
        session.store.log_evaluation(step, some, outcomes.as_json())
        for env in session.algorithm.environments:
            self._say(f"step {step}: {_with_conditions(env, of_environment(row, env.name))}")
        for caveat in caveats(row):
            if caveat not in self._caveats:
                self._caveats.add(caveat)
                hosts.say(f"step {step}: {caveat}")
        return row | {"time/eval": clock() - start}

    def _introduce(self, resumes: bool) -> None:
        session, model = self._session, self._session.algorithm.model
        environments = session.algorithm.environments
        sizes = [f"{mix.named('Sizes', env.name)}: {env.sizes}." for env in environments.trained]
        self._say(
            f"{'Resuming at' if resumes else 'Starting from'} step {session.step} of "
            f"{session.config.last_step} in {session.store.workdir.path}, on "
            f"{mesh.describe(model.hardware, jax.device_count())} in {model.dtype}, with "
            f"{model.hardware.kernels}. {' '.join(sizes)}"
        )
        of_tasks = environment_notes(environments.members)
        for note in (*method_notes(session.config), *of_tasks, *session.algorithm.notes):
            self._say(note)

    def _say(self, text: str) -> None:
        """Says it only if progress is shown. A warning goes to `hosts.say`."""
        if self._session.progress:
            hosts.say(text)


def _with_conditions(env: BoundEnvironment, row: Row) -> str:
    is_held_out = env.game.holds_out and not row.get("eval/trained_tasks")
    tasks = "held-out" if is_held_out else "all tasks, not held out:"
    if env.config.eval.memory != "own":
        tasks += f" ({env.config.eval.memory} memory)"
    return ", ".join(filter(None, [env.name, f"{tasks} {scores_in_words(row)}"]))
