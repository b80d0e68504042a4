"""A run's state in memory, kept in step with its workdir."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax

from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.algorithm.core import Algorithm
from lamer_jax.algorithm.limits import Outgrown
from lamer_jax.config import Config, trust
from lamer_jax.config.overrides import environments
from lamer_jax.distributed import hosts
from lamer_jax.distributed.signals import Interrupted, deferred_signals
from lamer_jax.errors import Diverged, Halt, LamerError
from lamer_jax.evaluation import overlap
from lamer_jax.learn.update import TrainState
from lamer_jax.runtime import out_of_memory, startup
from lamer_jax.storage.store import RunStore
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tasks import seeds
from lamer_jax.training import ahead, warm_start


class Session:
    """Reads a run's state from its workdir, and saves it there."""

    state: TrainState  # after `refresh`

    def __init__(
        self,
        algorithm: Algorithm,
        digests: dict[str, str],
        workdir: Workdir,
        progress: bool,
        pinned: int | str | None = None,
    ) -> None:
        """A session that is `pinned` to a checkpoint stays at that, and never writes."""
        self.algorithm, self.config = algorithm, algorithm.config
        self.key = seeds.root(self.config.seed)
        self.progress = progress and hosts.leads()
        if self.progress:
            algorithm.runner.announce = hosts.say
        self.store = RunStore(workdir, self.config.log, digests, algorithm.model.source.files)
        self.step = 0  # that of `state`, on the host
        self.origin: dict[str, float] = {}  # the metrics of a first model that this process made
        self._pinned = pinned
        self._saved = 0  # the latest step that needs no checkpoint
        self._stamp: str | None = None  # of the workdir, while `state` belongs to it
        self._begun = False
        self._signals: list[int] = []

    @property
    def next_environment(self) -> BoundEnvironment:
        """The environment that the next step trains on."""
        return self.algorithm.environments.at(self.step + 1)

    @property
    def has_updates(self) -> bool:
        """Whether the state is ahead of the latest checkpoint."""
        return self.step > self._saved

    @property
    def unsaved(self) -> bool:
        """Whether it has updates, and its workdir is still as it has left it."""
        return self.has_updates and self._stamp == self.store.stamp()

    def close(self) -> None:
        """Ends the loggers."""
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
        algorithm, self.origin = self.algorithm, {}
        with out_of_memory.explained(self.config, "weights"):
            restored = self.store.restore(self.config, algorithm.model.shapes, self._pinned)
        if restored is not None:
            self.step, state = restored
            self.state = state._replace(params=startup.with_frozen(algorithm, state.params))
            self._saved = self.step
        else:
            params, self.origin = warm_start.first_params(algorithm, self.progress)
            with out_of_memory.explained(self.config, "weights"):
                self.step, self.state = 0, jax.block_until_ready(algorithm.init(self.key, params))
            saving = self.config.checkpoint
            is_worth_saving = self.origin or saving.best or saving.keeps(0)
            self._saved = -1 if is_worth_saving else 0
        self._stamp = stamp

    @contextlib.contextmanager
    def writing(self, config: Config, begin: Callable[[], None], until: int = 0) -> Iterator[None]:
        """Keeps other runs out of the workdir. After a signal or a `Halt`, saves and raises.

        `config` is the algorithm's, but for `train.steps`. `begin` is called first whenever the
        state has been read anew. Programs are compiled ahead for the steps up to `until`.
        """
        store, halt = self.store, None
        self._check_writable(config)
        if not store.exists():  # A new run reads its weights first, so a bad file leaves nothing.
            ahead.compile_while_loading(self.algorithm, self.key, until)
            self.refresh()
        with store.locked(config):
            self.refresh()
            store.check_resumable(self.step, config.last_step, config.checkpoint)
            ahead.compile_for_steps(self.algorithm, self.key, self.step, until)
            if not self._begun or config != self.config:
                store.write_config(config)
                trust.remember(environments(config).values())
            self.config, self._stamp = config, None  # After an error, the weights are read again.
            with store.writing(config.checkpoint, self.step):
                if not self._begun:
                    begin()
                    self.save()  # a first model that is worth it
                with deferred_signals() as self._signals:
                    try:
                        yield
                    except Halt as error:
                        halt = error
                    except Diverged as error:
                        raise self._given_up(error) from None
                    if halt or self.interrupted():
                        self.save(final=True)
                    store.checkpoints.wait()
            self._stamp, self._begun = store.stamp(), True
        self._raise_if_stopped(halt)

    def interrupted(self) -> int:
        """Returns a signal that some process has had, or 0. So all stop at the same step."""
        return max(hosts.gather(self._signals[0] if self._signals else 0))

    def save_is_due(self) -> bool:
        """Returns whether the config asks for a checkpoint of this step."""
        saving, step = self.config.checkpoint, self.step
        return step % saving.every == 0 or saving.keeps(step) or self.store.is_best(step)

    def save(self, final: bool = False) -> None:
        """Writes a checkpoint if there are updates, and if `final` the report. It is `writing`."""
        if self.has_updates:
            self.store.checkpoints.save(self.step, self.state)
            self._saved = self.step
        if final:
            self.store.report(final=True)

    @functools.cached_property
    def trained_tasks(self) -> list[overlap.Trained] | None:
        """The tasks that the weights have been trained on, if those can be listed."""
        init_step = None
        if self.config.train.init_from:
            init_step = overlap.init_step_of([self.origin] if self.origin else self.store.rows())
        return overlap.training_tasks(self.algorithm, None, init_step)

    def _check_writable(self, config: Config) -> None:
        if self._pinned is not None:
            raise LamerError(
                f"This run was opened at step {self.step}, and further training would erase any "
                "later checkpoints. Load the run without a step, or start a new run from this "
                "checkpoint with train.init_from and train.init_step."
            )
        if config.last_step:
            for env in self.algorithm.environments.trained:
                env.game.check_trainable()

    def _raise_if_stopped(self, halt: Halt | None) -> None:
        signal = self.interrupted()
        if isinstance(halt, Outgrown) and not signal:
            raise halt
        if halt:
            raise LamerError(f"{halt} The same command resumes from step {self.step}.") from None
        if signal:
            message = f"Saved step {self.step}. The same command resumes from there."
            raise Interrupted(signal, message)

    def _given_up(self, error: Diverged) -> LamerError:
        """Nothing is saved, so no good checkpoint is replaced."""
        self.store.checkpoints.wait()
        self.store.report(final=True)
        kept = self.store.checkpoints.latest()
        if kept is None:
            return LamerError(f"{error} There is no checkpoint.")
        return LamerError(f"{error} The checkpoint of step {kept} is kept.")
