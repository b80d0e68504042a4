"""A workdir as the processes of a run share it. Each makes every call, and the first one writes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from lamer_jax.config import CheckpointConfig, Config, LogConfig
from lamer_jax.distributed import hosts
from lamer_jax.distributed.hosts import on_leader
from lamer_jax.errors import LamerError, printable
from lamer_jax.learn.update import TrainState
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.files import ModelFiles
from lamer_jax.storage import digests
from lamer_jax.storage.best import Best
from lamer_jax.storage.checkpoints import Checkpoints
from lamer_jax.storage.metrics_writer import MetricsWriter
from lamer_jax.storage.replies import POLICY
from lamer_jax.storage.workdir import Workdir
from lamer_jax.view.transcript import Transcript

Row = dict[str, Any]


@on_leader
def check(workdir: Workdir, config: Config, found: dict[str, str], unused: bool = False) -> None:
    """Raises an error if the folder holds anything but this experiment, whose digests are `found`.

    With `unused`, it also raises an error if another run is using the folder.
    """
    if (workdir.path / POLICY).exists():
        raise LamerError(f"{workdir.path} holds a policy's evaluation. Choose another --workdir.")
    if unused:
        workdir.check(config, found)
    else:
        workdir.check_content(config, found)


def choose(workdir: Workdir, checkpoints: Checkpoints, step: int | str | None) -> int:
    """Returns the step of a checkpoint, given as a number, as "best", or as None for the latest."""
    if not isinstance(step, str):
        return checkpoints.choose(step)
    if step != "best":
        raise LamerError(
            f"There is no checkpoint {step!r}. Give the number of a step, or the word best."
        )
    best = Best(workdir.config().checkpoint, workdir.rows()).among(checkpoints.steps())
    if best is None:
        raise LamerError(f"{workdir.path} has no best checkpoint. Train with checkpoint.best set.")
    return best


def restore_model(workdir: Workdir, step: int | str | None, like: Decoder) -> tuple[int, Decoder]:
    """Returns the step that `choose` gives, and the trained weights of that step."""
    with Checkpoints(workdir.checkpoints) as checkpoints:
        chosen = on_leader(choose)(workdir, checkpoints, step)
        return chosen, checkpoints.restore_model(chosen, like)


class RunStore:
    """Reads and writes a run's metrics, trials and checkpoints, for all of its processes.

    The workdir is locked only within `locked`. In between, anything may happen to it.
    """

    # `writing` sets both of these.
    checkpoints: Checkpoints
    best: Best

    def __init__(
        self, workdir: Workdir, log: LogConfig, found: dict[str, str], model: ModelFiles | None
    ) -> None:
        """`found` are the experiment's digests."""
        self.workdir = workdir
        self._digests = found
        self._model = model
        self._writer = MetricsWriter(workdir, log)

    def close(self) -> None:
        """Closes the loggers."""
        self._writer.close()

    @on_leader
    def exists(self) -> bool:
        """Returns whether the workdir holds a run."""
        return self.workdir.config_file.exists()

    @on_leader
    def stamp(self) -> str:
        """Returns a string that changes whenever a step is logged or saved."""
        return self.workdir.stamp()

    @on_leader
    def rows(self, last: int | None = None) -> list[Row]:
        """Returns the rows of metrics, or only that many of the `last` ones."""
        rows = self.workdir.rows()
        return rows[-last:] if last else rows

    def restore(
        self, config: Config, like: TrainState, wanted: int | str | None = None
    ) -> tuple[int, TrainState] | None:
        """Returns the step and the state of the `wanted` checkpoint, as `choose` selects it.

        If `wanted` is None and there is no checkpoint yet, the result is None.
        """
        check(self.workdir, config, self._digests)
        if wanted is None and not on_leader(self.workdir.checkpoints.exists)():
            return None
        with Checkpoints(self.workdir.checkpoints) as checkpoints:
            step = on_leader(checkpoints.latest)()
            if wanted is not None:
                step = on_leader(choose)(self.workdir, checkpoints, wanted)
            if step is None:
                return None
            return step, checkpoints.restore(step, like)

    @contextlib.contextmanager
    def locked(self, config: Config) -> Iterator[None]:
        """Creates the workdir if need be, and keeps other runs out."""
        with contextlib.ExitStack() as stack:
            on_leader(stack.enter_context)(self.workdir.claim(config, self._digests))
            with hosts.together():
                self.workdir.check_shared(config.cluster.timeout)
            yield

    @on_leader
    def check_resumable(self, step: int, last_step: int, saving: CheckpointConfig) -> None:
        """Raises an error if resuming from `step` would lose checkpoints or metrics.

        It also raises one if `step` is beyond `last_step`, the step at which training is to end.
        """
        workdir = self.workdir
        stored = workdir.config().checkpoint
        best_has_changed = (stored.best, stored.best_mode) != (saving.best, saving.best_mode)
        if step and stored.best and best_has_changed:
            raise LamerError(
                f"{workdir.path} keeps its best checkpoint by the {stored.best_mode} of "
                f"{stored.best}, and would now lose it because checkpoint.best or "
                "checkpoint.best_mode has changed. Restore those settings, or export that "
                f"checkpoint and then change them in {workdir.config_file} too."
            )
        if stored.keep_every and step >= stored.keep_every and not saving.keeps(stored.keep_every):
            raise LamerError(
                f"{workdir.path} keeps a checkpoint every {stored.keep_every} steps, and would now "
                "lose some because checkpoint.keep_every has changed. Restore that setting. If "
                f"those checkpoints may be deleted, change it in {workdir.config_file} too."
            )
        if last_step < step:
            raise LamerError(
                f"{workdir.path} has already reached step {step}. Raise train.steps above {step} "
                "to train further, or evaluate the run with `lamer eval`."
            )
        rows = [] if step else workdir.rows()
        # A save waits for the one before, so a kill cannot leave the log further ahead than this.
        if rows and rows[-1]["step"] > 2 * stored.every:
            raise LamerError(
                f"{workdir.path} has metrics up to step {rows[-1]['step']} but no checkpoint, and "
                "starting again would erase them. Put checkpoints/ back, or use another --workdir."
            )

    @on_leader
    def resume(self, step: int) -> list[str]:
        """Forgets what was logged after `step`. Returns warnings on what has changed or is gone."""
        workdir = self.workdir
        self._writer.close()
        logged = {row["step"] for row in workdir.rewind(step)}
        if self._model and not workdir.has_base_model:
            workdir.keep_base_model(self._model.small())
        warnings = list(digests.warnings(workdir.changed(self._digests), workdir.path))
        missing = sorted(set(range(step + 1)) - logged)
        if step and missing:
            warnings.append(
                f"Warning: {workdir.path / 'metrics.jsonl'} lacks {len(missing)} step(s) up to the "
                f"checkpoint, from {missing[0]} to {missing[-1]}. These steps are not repeated, so "
                "the curves will have a gap unless you restore the complete file."
            )
        return warnings

    @on_leader
    def write_config(self, config: Config) -> None:
        """Replaces the run's stored config."""
        self.workdir.write_config(config)

    @contextlib.contextmanager
    def writing(self, config: CheckpointConfig, step: int) -> Iterator[None]:
        """Opens `checkpoints` for saving, and sets `best`, for a run that goes on from `step`."""
        self.best = Best(config, self._scores(config.best, step) if config.best else ())
        with Checkpoints(self.workdir.checkpoints, config, self.best) as self.checkpoints:
            self.checkpoints.confirm(self._last_sound(step))
            yield

    @on_leader
    def _last_sound(self, last: int) -> int:
        """Returns the last step before `last` whose weights have given a finite gradient."""
        steps = self.checkpoints.steps()
        if len(steps) <= 1:  # There is nothing to decide, and the metrics may be long.
            return -1
        rows = (row for row in self.workdir.rows() if row.get("train/grad_norm") is not None)
        return max((row["step"] - 1 for row in rows if row["step"] <= last), default=-1)

    def is_best(self, step: int) -> bool:
        """Returns whether the evaluation of `step` beats that of every checkpoint."""
        return self.best.among([*self.checkpoints.steps(), step]) == step

    @on_leader
    def _scores(self, metric: str, last: int) -> list[Row]:
        """Returns the rows up to step `last` that have `metric`, with only that and the step."""
        rows = (row for row in self.workdir.rows() if metric in row and row["step"] <= last)
        return [{"step": row["step"], metric: row[metric]} for row in rows]

    @on_leader
    def log(self, row: Row, trials: Sequence[Transcript] = ()) -> None:
        """Writes a training step's row of metrics, and the transcripts of its `trials`."""
        self.workdir.write_trials(row["step"], "train", trials)
        self._writer.log(row)

    @on_leader
    def amend(self, step: int, figures: Row) -> None:
        """Adds `figures` to the last row of metrics, which is that of `step`."""
        self._writer.amend(step, figures)

    @on_leader
    def log_evaluation(self, step: int, trials: Sequence[Transcript], outcomes: Row) -> None:
        """Writes the transcripts of an evaluation, and its outcomes by task."""
        self.workdir.write_trials(step, "eval", trials)
        self.workdir.write_outcomes(step, outcomes)

    @on_leader
    def log_failures(self, when: str, causes: list[str]) -> None:
        """Appends the causes of failed trials to `failures.log`, each headed by `when`."""
        text = "".join(f"# In {when}\n{printable(cause)}\n\n" for cause in causes)
        self.workdir.append("failures.log", text.encode())

    @on_leader
    def report(self, final: bool) -> None:
        """Rewrites `report.html` when it is due. See `MetricsWriter.report`."""
        self._writer.report(final)

    @contextlib.contextmanager
    def profiled(self) -> Iterator[None]:
        """Records a JAX profile of the context on process 0, in the workdir's `profile` folder."""
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # It hooks into every thread, and a save may be running.
        trace = jax.profiler.trace(str(self.workdir.path / "profile"), profiler_options=options)
        with trace if hosts.leads() else contextlib.nullcontext():
            yield
