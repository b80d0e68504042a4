"""A run's weights in memory, kept in step with its workdir."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax

from lamer_jax.config import Config, trust
from lamer_jax.config.files import environments
from lamer_jax.config.notes import method_notes, obstacles
from lamer_jax.distributed import hosts, mesh
from lamer_jax.distributed.signals import Interrupted, deferred_signals
from lamer_jax.errors import Diverged, Halt, LamerError
from lamer_jax.evaluation import overlap
from lamer_jax.evaluation.held_out import sampled
from lamer_jax.evaluation.suites import evaluate_all
from lamer_jax.experiment import out_of_memory, startup
from lamer_jax.experiment.environments import environment_notes
from lamer_jax.experiment.limits import Outgrown
from lamer_jax.experiment.mix import Mix
from lamer_jax.learn.update import TrainState
from lamer_jax.rollout.trials import Trials
from lamer_jax.storage.store import RunStore
from lamer_jax.storage.workdir import Workdir
from lamer_jax.training import warm_start
from lamer_jax.training.health import Health
from lamer_jax.view.caveats import caveats
from lamer_jax.view.metric_names import of_environment

T = TypeVar("T")

_RECALLED = 100  # rows, from which a resumed run knows for how long it has learned nothing


class Rollout(NamedTuple):
    trials: Trials
    seconds: float
    on_policy: bool = True  # The weights have not changed since they sampled it.


class Session:
    state: TrainState  # after `refresh`

    def __init__(
        self,
        mix: Mix,
        digests: dict[str, str],
        workdir: Workdir,
        progress: bool,
        pinned: int | str | None = None,
    ) -> None:
        """One that is `pinned` to a checkpoint stays at that, and never writes."""
        self.mix, self.config, self._pinned = mix, mix.config, pinned
        self.progress = progress and hosts.leads()
        self.compiler = mix.first.compiler
        self.compiler.announces = self.progress
        self.store = RunStore(workdir, self.config.log, digests, mix.first.source.files)
        self.health = Health(self.config.last_step)
        self.step = self._saved = 0
        self._stamp: str | None = None  # of the workdir, while `state` belongs to it
        self._begun = False
        self._origin: dict[str, float] = {}  # the metrics of a first model that this process made
        self._signals: list[int] = []
        self._playing: tuple[Trials, float] | None = None  # and when it started
        self._caveats: set[str] = set()
        self._trained: list[list[overlap.Trained] | None] = []  # empty until they are known

    def close(self) -> None:
        self.store.close()

    def forget(self) -> None:
        """Frees the weights."""
        self._stamp, self._begun = None, False
        vars(self).pop("state", None)

    def refresh(self) -> None:
        """Reads the latest checkpoint, unless the workdir is as it was. Writes nothing."""
        stamp = self.store.stamp() if self._pinned is None else "pinned"
        if stamp == self._stamp:
            return
        self.forget()  # There may be no room for two.
        experiment, self._origin = self.mix.first, {}
        with out_of_memory.explained(self.config, "weights"):
            found = self.store.restore(self.config, experiment.abstract_state(), self._pinned)
        if found:
            self.step, state = found
            self.state = state._replace(model=startup.completed(experiment, state.model))
        else:
            model, self._origin = warm_start.first_model(self.mix, self.progress)
            with out_of_memory.explained(self.config, "weights"):
                self.step, self.state = 0, jax.block_until_ready(experiment.start_state(model))
        saving = self.config.checkpoint
        worth_saving = not found and (self._origin or saving.best or saving.keeps(0))
        self._saved, self._stamp = -1 if worth_saving else self.step, stamp

    @property
    def has_updates(self) -> bool:
        return self.step > self._saved

    @property
    def unsaved(self) -> bool:
        """Whether it has updates, and its workdir is still as it has left it."""
        return self.has_updates and self._stamp == self.store.stamp()

    @contextlib.contextmanager
    def writing(self, config: Config) -> Iterator[None]:
        """Keeps other runs out. After a signal or a `Halt`, saves and raises.

        `config` is the experiment's, but for `train.steps`.
        """
        store, stop = self.store, None
        if self._pinned is not None:
            raise LamerError(
                f"This run was opened at step {self.step}, and training on would erase any later "
                "ones. Load it with no step, or branch off with train.init_from and init_step."
            )
        if config.last_step:
            self._check_trainable()
        if not store.exists():  # A new run reads its weights first, so a bad file leaves nothing.
            self.refresh()
        with store.locked(config):
            self.refresh()
            store.check_resumable(self.step, config.last_step, config.checkpoint)
            if not self._begun or config != self.config:
                store.write_config(config)
                trust.remember(environments(config).values())
            self.config, self._stamp = config, None  # After a fault, the weights are read again.
            with store.writing(config.checkpoint, self.step):
                if not self._begun:
                    self._begin()
                with deferred_signals() as self._signals:
                    try:
                        yield
                    except Halt as error:
                        stop = error
                    except Diverged as error:
                        raise self._given_up(error) from None
                    finally:
                        self._playing = None
                    if stop or self.interrupted():
                        self.save(final=True)
                    store.checkpoints.wait()
            self._stamp, self._begun = store.stamp(), True
        if isinstance(stop, Outgrown) and not self.interrupted():
            raise stop
        if stop:
            raise LamerError(f"{stop} The same command resumes from step {self.step}.") from None
        if number := self.interrupted():
            message = f"Saved step {self.step}. The same command resumes from there."
            raise Interrupted(number, message)

    def interrupted(self) -> int:
        """A signal that some process has had, or 0. So all of them stop at the same step."""
        return max(hosts.gather(self._signals[0] if self._signals else 0))

    def save(self, final: bool = False) -> None:
        """Within `writing`."""
        if self.step > self._saved:
            self.store.checkpoints.save(self.step, self.state)
            self._saved = self.step
        if final:
            self.store.report(final=True)

    def start_rollout(self) -> None:
        """Returns at once. It does nothing after a signal."""
        if not self.interrupted():
            self._playing = self._with_room(self._start)

    @property
    def playing(self) -> bool:
        return self._playing is not None

    def rollout(self) -> Rollout:
        """The next step's batch."""

        def finish() -> Rollout:
            started, self._playing = self._playing, None
            trials, start = started or self._start()
            return Rollout(jax.block_until_ready(trials), self.compiler.clock() - start)

        return self._with_room(finish)

    def watch(self, row: dict[str, Any]) -> None:
        """Says what a step's metrics call for, or raises `Diverged`."""
        for warning in self.health.check(row):
            hosts.say(warning)

    @property
    def evaluation_is_due(self) -> bool:
        every = self.config.eval.every
        return bool(every and (self.step % every == 0 or self.step == self.config.last_step))

    def evaluate(self) -> dict[str, Any]:
        step, start = self.step, self.compiler.clock()
        report = self.failure_log(f"evaluation at step {step}")
        (row, outcomes), some = evaluate_all(
            self.mix, sampled(self.state.model), step, self.progress, report, self.trained_tasks()
        )
        self.store.best.check(row)
        self.store.best.note({"step": step} | row)
        self.store.log_evaluation(step, some, outcomes.as_json())
        for name, experiment in self.mix.experiments.items():
            own, settings = of_environment(row, name), experiment.config.eval
            passes = [f"{k[5:]} {x:.3f}" for k, x in own.items() if k.startswith("eval/pass@")]
            held_out = experiment.environment.holds_out and not own.get("eval/trained_tasks")
            tasks = "held-out" if held_out else "all tasks, not held out:"
            tasks += "" if settings.memory == "own" else f" ({settings.memory} memory)"
            self.say(f"step {step}: {f'{name}, ' * bool(name)}{tasks} {', '.join(passes)}")
        for caveat in caveats(row):
            if caveat not in self._caveats:
                self._caveats.add(caveat)
                hosts.say(f"step {step}: {caveat}")
        return row | {"time/eval": self.compiler.clock() - start}

    def trained_tasks(self) -> list[overlap.Trained] | None:
        """Returns the tasks that the weights have been trained on, if those can be listed."""
        if not self._trained:
            init_step = None
            if self.config.train.init_from:
                init_step = overlap.init_step_of(
                    [self._origin] if self._origin else self.store.rows()
                )
            self._trained = [overlap.training_tasks(self.mix.first, None, init_step)]
        return self._trained[0]

    def failure_log(self, when: str) -> Callable[[list[str]], None]:
        def report(causes: list[str]) -> None:
            self.store.log_failures(when, causes)
            path = self.store.workdir.path / "failures.log"
            hosts.say(f"{when}: {len(causes)} trial(s) failed. See {path}")

        return report

    def say(self, text: str) -> None:
        """Only if progress is shown. A warning goes to `hosts.say`."""
        if self.progress:
            hosts.say(text)

    def _check_trainable(self) -> None:
        for experiment in self.mix.trained:
            experiment.environment.check_trainable()

    def _start(self) -> tuple[Trials, float]:
        self._check_trainable()
        start, step = self.compiler.clock(), self.step + 1
        return self.mix.at(step).train_rollout(self.state.model, step), start

    def _with_room(self, play: Callable[[], T]) -> T:
        experiment = self.mix.at(self.step + 1)
        return out_of_memory.retried(
            experiment, lambda: experiment.sizes.training, lambda _: play()
        )

    def _begin(self) -> None:
        """Says where the run stands, and makes up for an evaluation that is missing there."""
        config, step, store, experiment = self.config, self.step, self.store, self.mix.first
        warnings, rows = store.resume(step), store.rows(_RECALLED)
        store.checkpoints.prepare(self.state)
        self.health = Health(config.last_step, rows)
        self.say(
            f"{'Resuming at' if rows or step else 'Starting from'} step {step} of "
            f"{config.last_step} in {store.workdir.path}, on "
            f"{mesh.describe(experiment.hardware, jax.device_count())} in {experiment.dtype}, with "
            f"{experiment.hardware.kernels}. {self.mix.describe_sizes()}"
        )
        for note in (*method_notes(config), *environment_notes(experiment.members)):
            self.say(note)
        for note in experiment.limit_notes:
            self.say(note)
        for warning in (*obstacles(config), *warnings):
            hosts.say(warning)
        due = self.evaluation_is_due
        if (due or not step) and (not rows or rows[-1]["step"] != step):
            row = {"step": step} | self._origin | (self.evaluate() if due else {})
            store.log(row | {"time/compile": self.compiler.take_seconds()})
            store.report(final=False)
        elif due and "eval/pass@1" not in rows[-1]:
            store.amend(step, self.evaluate())
        self.save()  # a first model that is worth it

    def _given_up(self, error: Diverged) -> LamerError:
        """Nothing is saved, so no good checkpoint is replaced."""
        self.store.checkpoints.wait()
        self.store.report(final=True)
        if (kept := self.store.checkpoints.latest()) is None:
            return LamerError(f"{error} There is no checkpoint.")
        return LamerError(f"{error} The checkpoint of step {kept} is kept.")
