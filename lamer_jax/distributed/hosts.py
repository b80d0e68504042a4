"""Keeps the processes of a run in agreement.

Every process calls these functions, in the same order.
"""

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

_PADDING_BYTES = 4096  # Messages are padded to a multiple of this, so that few sizes are compiled.
_CONNECTION_ERROR = re.compile("gloo|nccl|coordinat|heartbeat|barrier", re.I)


def leads() -> bool:
    """Returns whether this is process 0, which writes the files and prints."""
    return jax.process_index() == 0


def gather(value: T) -> list[T]:
    """Returns every process's `value`, in order of process. The value must survive JSON."""
    if jax.process_count() == 1:
        return [value]
    data = json.dumps(value).encode()
    size = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    padding = -size % _PADDING_BYTES
    padded = np.frombuffer(data.ljust(size + padding), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def fetch(tree: Any) -> Any:
    """Returns the arrays of `tree` as whole NumPy arrays, on every process."""
    jax.block_until_ready(tree)  # Raises a program's failure, at which copying would abort.
    if jax.process_count() == 1:
        return jax.device_get(tree)
    return multihost_utils.process_allgather(tree, tiled=True)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Makes an error in the block on one process stop all processes.

    The block must not contain collectives.
    """
    try:
        yield
    except Exception as error:
        gather(str(error) or type(error).__name__)
        raise
    for process, message in enumerate(gather(None)):
        if message is not None:
            raise LamerError(f"On process {process}: {message}")


def on_leader(function: Callable[P, T]) -> Callable[P, T]:
    """Wraps `function` to run on process 0 only, and give all processes its result or error."""

    @functools.wraps(function)
    def shared(*args: P.args, **kwargs: P.kwargs) -> Any:
        with together():
            result = function(*args, **kwargs) if leads() else None
        return gather(result)[0]

    return shared


def say(text: str) -> None:
    """Writes a note to standard error, once for all processes."""
    if leads():
        console.say(text)


def show(result: str) -> None:
    """Prints a result to standard output, once for all processes."""
    if leads():
        print(result)


def check_same(settings: dict[str, Any]) -> None:
    """Raises unless all processes have the same `settings`.

    Processes that differ would hang, or train on a mixture.
    """
    first, *others = gather(settings)
    for process, other in enumerate(others, 1):
        if other == first:
            continue
        for key in first.keys() | other.keys():
            if first.get(key) != other.get(key):
                raise LamerError(
                    f"{key} is {first.get(key)} on process 0, but {other.get(key)} on process "
                    f"{process}. Give every host the same command, files and software."
                )


def is_loss(error: Exception) -> bool:
    """Returns whether `error` is a collective or barrier that failed because of a lost process."""
    return jax.process_count() > 1 and bool(_CONNECTION_ERROR.search(str(error)))


@contextlib.contextmanager
def losses_explained() -> Iterator[None]:
    """Turns the errors that a lost process causes within the block into `HostLost`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not is_loss(error):
            raise
        raise HostLost(
            f"Another process of the run has died or cannot be reached "
            f"({first_line(error)[:200]}). {RESUME}"
        ) from error
