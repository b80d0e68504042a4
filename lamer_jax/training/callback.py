"""The user's function that is called after each step."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lamer_jax.distributed import hosts
from lamer_jax.errors import Halt, LamerError
from lamer_jax.experiment import hooks
from lamer_jax.rollout.trials import Trials

Callback = Callable[[dict[str, Any], Trials], Mapping[str, Any] | None]
STOP = "callback/stop"


def checked(given: Callback | str | None) -> Callback | None:
    """From a function or its name."""
    return None if given is None else hooks.users("train.callback", given, "metrics", "trials")


def call(callback: Callback, row: dict[str, Any], trials: Trials) -> dict[str, float]:
    """Its metrics. It runs in one process, so that what it prints or writes is there once."""
    try:
        return hosts.on_leader(lambda: _as_metrics(callback(dict(row), trials)))()
    except LamerError as error:
        raise Halt(str(error)) from error


def _as_metrics(found: Any) -> dict[str, float]:
    try:
        figures = {} if found is None else {k: np.asarray(v) for k, v in found.items()}
        if all(x.shape == () and x.dtype.kind not in "OSUc" for x in figures.values()):
            return {f"callback/{name}": float(value) for name, value in figures.items()}
    except (AttributeError, ValueError):
        pass
    raise LamerError(
        f"train.callback has returned {repr(found)[:80]}. Return None or a dictionary of numbers, "
        'such as {"stop": True}.'
    )
