"""The user's function that is called after each step."""

from collections.abc import Callable, Mapping
from typing import Any

from lamer_jax.algorithm import hooks
from lamer_jax.distributed import hosts
from lamer_jax.errors import Halt, LamerError
from lamer_jax.rollout.trials import Trials

Callback = Callable[[dict[str, Any], Trials], Mapping[str, Any] | None]
STOP = "callback/stop"


def checked(given: Callback | str | None) -> Callback | None:
    """Returns a callback, given as a function or by its name, with the checks of its hook."""
    return None if given is None else hooks.function("train.callback", given)


def call(callback: Callback, row: dict[str, Any], trials: Trials) -> dict[str, float]:
    """Returns a checked callback's metrics. It runs in one process only."""
    try:
        return hosts.on_leader(lambda: dict(callback(dict(row), trials) or {}))()
    except LamerError as error:
        raise Halt(str(error)) from error
