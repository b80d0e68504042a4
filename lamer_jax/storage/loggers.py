"""Copies of the metrics for TensorBoard and for Weights & Biases."""

import importlib.util
import struct
import tempfile
import time
import uuid
from typing import Any, Protocol

from lamer_jax.config import LogConfig
from lamer_jax.config.overrides import flatten
from lamer_jax.errors import LamerError
from lamer_jax.storage.workdir import Workdir

_LOGIN_SECONDS = 30


class Logger(Protocol):
    """A destination for copies of a run's metrics."""

    def __init__(self, workdir: Workdir, config: LogConfig, first_step: int) -> None:
        """Opens the logger. What an earlier process has logged from `first_step` on is void."""

    def log(self, step: int, figures: dict[str, float]) -> None:
        """Records the figures of a step."""

    def close(self) -> None:
        """Finishes writing, and releases what the logger holds."""


class TensorBoard:
    """A logger that writes TensorBoard's event files at once, through the workdir.

    tensorboardX's own writer has a thread, whose failure would go unseen and block the run.
    """

    def __init__(self, workdir: Workdir, config: LogConfig, first_step: int) -> None:
        from tensorboardX.proto.event_pb2 import SessionLog

        self._workdir = workdir
        # TensorBoard reads a folder's files in the order of their names.
        self._name = f"events.out.tfevents.{time.time():.6f}"
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def log(self, step: int, figures: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in figures.items()]
        self._write(step=step, summary={"value": values})

    def close(self) -> None:
        """Does nothing, because no file is kept open."""

    def _write(self, **fields: Any) -> None:
        """Appends an event as a TFRecord: its length and its bytes, each with a checksum."""
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        event = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = struct.pack("<Q", len(event)), event
        record = b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
        self._workdir.append(self._name, record, durable=False)


class WeightsAndBiases:
    """A logger for Weights & Biases, where a workdir is one run however often it is resumed."""

    def __init__(self, workdir: Workdir, config: LogConfig, first_step: int) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise LamerError("it is not installed. Install the extra `wandb`")
        import wandb

        id_file = workdir.path / "wandb.id"
        if not id_file.exists():
            workdir.write(id_file, uuid.uuid4().hex)
        self._run = wandb.init(
            project=config.wandb_project,
            id=id_file.read_text().strip(),
            name=workdir.path.name,
            dir=tempfile.gettempdir() if workdir.in_bucket else str(workdir.path),
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(login_timeout=_LOGIN_SECONDS, console="off"),
        )
        self._run.config.update(flatten(workdir.config()), allow_val_change=True)
        # The step counter of wandb cannot go back, as the run's step does after a kill.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, figures: dict[str, float]) -> None:
        self._run.log({"step": step} | figures)

    def close(self) -> None:
        self._run.finish()


def chosen(config: LogConfig) -> dict[str, type[Logger]]:
    """Returns the classes of the loggers that `config` turns on, by their names in messages."""
    kinds: dict[str, type[Logger]] = {}
    if config.tensorboard:
        kinds["TensorBoard"] = TensorBoard
    if config.wandb_project:
        kinds["Weights & Biases"] = WeightsAndBiases
    return kinds
