"""Joins the processes of a pod or a Slurm job, and ends this one when another is lost.

JAX is imported only once there is a cluster to join.
"""

import atexit
import contextlib
import glob
import importlib.util
import os
import re
import subprocess
import sys
import threading
from typing import NamedTuple

from lamer_jax.config import ClusterConfig
from lamer_jax.distributed import backends, cuda
from lamer_jax.errors import LamerError, first_line

RESUME = "Start the same command again on every host: it resumes from the latest checkpoint."
_GRACE_SECONDS = 10


class HostLost(LamerError):
    """Another process of the run is gone."""


class Address(NamedTuple):
    """A process's place in a cluster, given by hand."""

    coordinator: str
    processes: int
    process_id: int

    @classmethod
    def parse(cls, *given: str | None) -> "Address | None":
        """Parses the values of `--coordinator`, `--processes` and `--process_id`, in that order.

        Returns None if none is given, and raises if only some are given or one is invalid.
        """
        if all(value is None for value in given):
            return None
        match = re.fullmatch(
            r"(?P<coordinator>\S+:(?P<port>\d{1,5})) (?P<processes>\d{1,6}) (?P<id>\d{1,6})",
            " ".join(map(str, given)),
        )
        if (
            not match
            or not 0 < int(match["port"]) < 2**16
            or int(match["id"]) >= int(match["processes"])
        ):
            raise LamerError(
                "Give all of --coordinator=HOST:PORT (the address of process 0), --processes=N and "
                "--process_id=I, with I from 0 to N - 1."
            )
        return cls(match["coordinator"], int(match["processes"]), int(match["id"]))


def detected(config: ClusterConfig) -> str | None:
    """Returns the kind of cluster that this process is in, "slurm" or "tpu", or else None.

    It looks only if `cluster.auto_detect` is set, and uses no network.
    """
    if not config.auto_detect:
        return None
    if "SLURM_STEP_NODELIST" in os.environ and os.environ.get("SLURM_NTASKS", "1") != "1":
        return "slurm"
    return "tpu" if _has_tpu() else None


def _has_tpu() -> bool:
    """Returns whether this host has TPU chips and libtpu, and `JAX_PLATFORMS` allows them."""
    chips = glob.glob("/dev/accel[0-9]*") + glob.glob("/dev/vfio/[0-9]*")
    wanted = "tpu" in (os.environ.get("JAX_PLATFORMS") or "tpu")
    return bool(chips and wanted and importlib.util.find_spec("libtpu"))


def join(config: ClusterConfig, address: Address | None = None) -> bool:
    """Joins the cluster and waits for all of its processes. Returns whether there is a cluster.

    Every run comes here before it uses JAX, so this also sets what the backends start with.
    """
    backends.add_cpu()
    cuda.preload_nvrtc_builtins()
    if not _has_tpu():  # These limits are not a TPU's, and libtpu has a parser of its own.
        backends.raise_limits()
    kind = detected(config)
    if address is None and kind is None:
        return False
    import jax

    if jax.distributed.is_initialized():
        return True
    options: dict = {}
    if kind == "slurm":
        options = {
            "cluster_detection_method": "slurm",
            "local_device_ids": cuda.gpus_of_slurm_task(),
        }
    if address is not None:
        local = address.coordinator.startswith(("127.", "localhost:", "[::1]:"))
        options = {
            "coordinator_address": address.coordinator,
            "num_processes": address.processes,
            "process_id": address.process_id,
            "cluster_detection_method": "deactivate",
            "coordinator_bind_address": address.coordinator if local else None,
        }
    # That service would swallow SIGTERM, on which the trainer saves and stops.
    jax.config.update("jax_enable_preemption_service", False)
    _last_words.set(
        f"error: Not every process joined within {3 * config.timeout} s. Check that every process "
        "was started and can reach the coordinator, and that the coordinator's port is free. If "
        "they only need more time, raise cluster.timeout."
    )
    try:
        jax.distributed.initialize(
            initialization_timeout=3 * config.timeout,
            heartbeat_timeout_seconds=config.timeout,
            **options,
        )
    except (RuntimeError, ValueError, LookupError) as error:
        _last_words.set("")
        raise LamerError(
            f"Cannot join the other processes: {first_line(error)}. Start the run before anything "
            "else uses JAX. If the cluster cannot be detected, give --coordinator, or set "
            "cluster.auto_detect to false to run a single process."
        ) from error
    _last_words.set(
        f"error: Process {jax.process_index()} ended abruptly: it was killed, or another process "
        f"of the run has died or cannot be reached. {RESUME}"
    )
    return True


def leave(status: int, message: str = "", at_once: bool = False) -> None:
    """Prints `message` before the process exits, and limits how long JAX waits for the others.

    In a cluster, the process ends with `status` after a grace period, or immediately with
    `at_once`. Outside a cluster, this only prints.
    """
    if at_once and _last_words.started:
        _last_words.set(message)  # Until the very end, JAX's threads may log the lost connection.
        sys.stdout.flush()
        os._exit(status)
    if message:
        print(message, file=sys.stderr)
    if not _last_words.started:
        return
    _last_words.set("")
    sys.stdout.flush()
    timer = threading.Timer(_GRACE_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()


class _LastWords:
    """A message that is printed if this process dies.

    When a process is lost, JAX aborts the others from C++, where no handler of ours can run. So a
    small child process keeps the latest line, and prints it when its input closes.
    """

    _CODE = "import sys; lines = ['', *sys.stdin]; sys.stderr.write(lines[-1].lstrip())"

    def __init__(self) -> None:
        self._child: subprocess.Popen | None = None

    @property
    def started(self) -> bool:
        """Whether a message has ever been set, which happens only when a cluster is joined."""
        return self._child is not None

    def set(self, line: str) -> None:
        """Replaces the message, and starts the child if needed. An empty line prints nothing."""
        if self._child is None:
            command = [sys.executable, "-I", "-S", "-c", self._CODE]
            self._child = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True
            )
            atexit.register(self.set, "")
        assert self._child.stdin is not None
        # A scheduler may have signalled the child too.
        with contextlib.suppress(OSError):
            self._child.stdin.write(f"{line}\n".encode())


_last_words = _LastWords()
