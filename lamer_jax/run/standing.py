"""Where a run stands: its weights in memory, kept in step with its workdir."""

import contextlib
from collections.abc import Iterator

import jax

from lamer_jax.config import Config
from lamer_jax.errors import LamerError
from lamer_jax.learn.update import Learner
from lamer_jax.run import digests as digests_of
from lamer_jax.run import hosts, memory, startup, warm_start
from lamer_jax.run.checkpoints import Checkpoints
from lamer_jax.run.experiment import Experiment
from lamer_jax.run.logbook import Logbook
from lamer_jax.run.workdir import Workdir


class Standing:
    """The workdir is locked only while it is claimed. In between, anything may happen to it."""

    learner: Learner  # after `refresh`

    def __init__(
        self, experiment: Experiment, digests: dict[str, str], workdir: Workdir, progress: bool
    ) -> None:
        self._progress = progress
        self.warmed: dict[str, float] = {}  # the metrics of a warm start that this process made
        self._experiment, self._digests, self._workdir = experiment, digests, workdir
        self.config = experiment.config
        self.logbook = Logbook(workdir, self.config)
        self.step = self._saved = 0
        self._stamp: str | None = None  # of the workdir, while `learner` belongs to it
        self._resumed = False

    @property
    def unsaved(self) -> bool:
        return self.step > self._saved and self._stamp == hosts.by_leader(self._workdir.stamp)

    def forget(self) -> None:
        """Frees the weights."""
        self._stamp, self._resumed = None, False
        vars(self).pop("learner", None)

    def refresh(self) -> None:
        """Reads the latest checkpoint, unless the workdir is as it was. Writes nothing."""
        stamp = hosts.by_leader(self._workdir.stamp)
        if stamp == self._stamp:
            return
        self.forget()  # There may be no room for two.
        hosts.by_leader(self._workdir.check_content, self.config, self._digests)
        self.warmed = {}
        self.step, self.learner = self._latest()
        self._saved, self._stamp = -1 if self.warmed else self.step, stamp

    @contextlib.contextmanager
    def claimed(self, config: Config) -> Iterator[tuple[Checkpoints, bool]]:
        """Keeps other runs out. Also yields whether the run starts or resumes here."""
        workdir = self._workdir
        # A new run reads its weights before it writes anything, so a bad file leaves no workdir.
        if not hosts.by_leader(workdir.config_file.exists):
            self.refresh()
        with contextlib.ExitStack() as stack:
            hosts.by_leader(stack.enter_context, workdir.claim(config, self._digests))
            with hosts.together():
                workdir.check_shared(config.cluster.timeout)
            self.refresh()
            hosts.by_leader(self._check_resumable, config.last_step)
            resumed, changed = not self._resumed, config != self.config
            self.config, self._stamp = config, None  # After a fault, the weights are read again.
            if resumed:
                self.logbook.close()
                hosts.by_leader(workdir.rewind, self.step)
                files = self._experiment.source.files
                hosts.by_leader(lambda: workdir.keep_base_model(files.small() if files else {}))
            if resumed or changed:
                hosts.by_leader(workdir.write_config, config)
            with Checkpoints(workdir.checkpoints, config.checkpoint) as checkpoints:
                if resumed:
                    checkpoints.prepare(self.learner)
                yield checkpoints, resumed
            self._stamp, self._resumed = hosts.by_leader(workdir.stamp), True

    def warnings(self) -> list[str]:
        """What has changed since the run began, or is missing from its log."""
        workdir = self._workdir
        found = list(digests_of.warnings(workdir.changed(self._digests), workdir.path))
        logged = {row["step"] for row in workdir.rows()}
        if self.step and (missing := sorted(set(range(self.step + 1)) - logged)):
            found.append(
                f"Warning: {workdir.path / 'metrics.jsonl'} lacks {len(missing)} step(s) up to the "
                f"checkpoint, from {missing[0]} to {missing[-1]}. They are not done again: put the "
                "whole file back, or the curves keep that gap."
            )
        return found

    def save(self, checkpoints: Checkpoints) -> None:
        if self.step > self._saved:
            checkpoints.save(self.step, self.learner)
            self._saved = self.step

    def _latest(self) -> tuple[int, Learner]:
        experiment, folder = self._experiment, self._workdir.checkpoints
        if hosts.by_leader(folder.exists):
            with Checkpoints(folder) as checkpoints:
                if (step := hosts.by_leader(checkpoints.latest)) is not None:
                    with memory.explained(self.config, "weights"):
                        learner = checkpoints.restore(step, experiment.abstract_learner())
                    return step, learner._replace(
                        model=startup.completed(experiment, learner.model)
                    )
        model, self.warmed = warm_start.first_model(experiment, self._progress)
        with memory.explained(self.config, "weights"):
            return 0, jax.block_until_ready(experiment.start_learner(model))

    def _check_resumable(self, steps: int) -> None:
        workdir = self._workdir
        if steps < self.step:
            raise LamerError(
                f"{workdir.path} has already reached step {self.step}. Raise train.steps above "
                "that, or evaluate it with `lamer eval`."
            )
        rows = [] if self.step else workdir.rows()
        # A save waits for the one before, so a kill cannot leave the log further ahead than this.
        if rows and rows[-1]["step"] > 2 * workdir.config().checkpoint.every:
            raise LamerError(
                f"{workdir.path} has metrics up to step {rows[-1]['step']} but no checkpoint, and "
                "starting again would erase them. Put checkpoints/ back, or use another --workdir."
            )
