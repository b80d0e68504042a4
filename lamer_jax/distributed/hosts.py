"""What the processes of a run agree on. Every process calls these, in the same order."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from lamer_jax import console
from lamer_jax.distributed.cluster import RESUME, HostLost
from lamer_jax.errors import LamerError, first_line

T = TypeVar("T")
P = ParamSpec("P")

_ROOM = 4096  # messages are padded to a multiple of this, so that few sizes are compiled
_LINK_FAULT = re.compile("gloo|nccl|coordinat|heartbeat|barrier", re.I)


def leads() -> bool:
    """Whether this is the process that writes and prints."""
    return jax.process_index() == 0


def gather(value: T) -> list[T]:
    """Every process's `value`, which must survive JSON."""
    if jax.process_count() == 1:
        return [value]
    data = json.dumps(value).encode()
    size = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    padded = np.frombuffer(data.ljust(size + -size % _ROOM), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def fetch(tree: Any) -> Any:
    """Whole NumPy arrays on every process."""
    jax.block_until_ready(tree)  # Raises a program's failure, at which copying would abort.
    if jax.process_count() == 1:
        return jax.device_get(tree)
    return multihost_utils.process_allgather(tree, tiled=True)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """For work without collectives. A failure on one process stops them all."""
    try:
        yield
    except Exception as error:
        gather(str(error) or type(error).__name__)
        raise
    for process, fault in enumerate(gather(None)):
        if fault is not None:
            raise LamerError(f"On process {process}: {fault}")


def on_leader(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function run on one process, and give all of them its result or its error."""

    @functools.wraps(function)
    def shared(*args: P.args, **kwargs: P.kwargs) -> Any:
        with together():
            result = function(*args, **kwargs) if leads() else None
        return gather(result)[0]

    return shared


def say(text: str) -> None:
    """Once for all processes."""
    if leads():
        console.say(text)


def show(result: str) -> None:
    """The same, on standard output."""
    if leads():
        print(result)


def check_same(settings: dict[str, Any]) -> None:
    """Processes that differ would hang, or train on a mixture."""
    first, *others = gather(settings)
    for process, theirs in enumerate(others, 1):
        for key in first.keys() | theirs.keys() if theirs != first else ():
            if first.get(key) != theirs.get(key):
                raise LamerError(
                    f"{key} is {first.get(key)} on process 0, but {theirs.get(key)} on process "
                    f"{process}. Give every host the same command, files and software."
                )


def is_loss(error: Exception) -> bool:
    """A collective or a barrier fails when a process is gone."""
    return jax.process_count() > 1 and bool(_LINK_FAULT.search(str(error)))


@contextlib.contextmanager
def losses_explained() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not is_loss(error):
            raise
        raise HostLost(
            f"Another process of the run has died or cannot be reached "
            f"({first_line(error)[:200]}). {RESUME}"
        ) from error
