"""LaMer in JAX: a language agent learns to explore first and exploit later."""

import importlib
from typing import TYPE_CHECKING, Any

from lamer_jax.config import Config
from lamer_jax.config.files import presets
from lamer_jax.config.loading import load_config
from lamer_jax.errors import LamerError

if TYPE_CHECKING:
    from lamer_jax.agent import Agent
    from lamer_jax.algorithm.build import build
    from lamer_jax.algorithm.core import Algorithm
    from lamer_jax.api import Run
    from lamer_jax.learn.advantages import advantages, step_returns
    from lamer_jax.learn.loss import ReplyTokens
    from lamer_jax.learn.update import TrainState
    from lamer_jax.rollout.trials import Trials
    from lamer_jax.storage.tables import load_runs
    from lamer_jax.studies.runner import study
    from lamer_jax.text.rules import Ending
    from lamer_jax.text.writer import Attempt, Writer
    from lamer_jax.tools.compare import compare
    from lamer_jax.tools.endpoint import Endpoint
    from lamer_jax.tools.evaluate import evaluate
    from lamer_jax.tools.export import export
    from lamer_jax.tools.report import report
    from lamer_jax.training.trainer import train
    from lamer_jax.view.step import Step
    from lamer_jax.view.transcript import Transcript

__all__ = [
    "Agent",
    "Algorithm",
    "Attempt",
    "Config",
    "Ending",
    "Endpoint",
    "LamerError",
    "ReplyTokens",
    "Run",
    "Step",
    "TrainState",
    "Transcript",
    "Trials",
    "Writer",
    "advantages",
    "build",
    "compare",
    "evaluate",
    "export",
    "load_config",
    "load_runs",
    "presets",
    "report",
    "step_returns",
    "study",
    "train",
]

# These are imported on first use. Most load JAX, which `--help` should not wait for.
_HOMES = {
    "Agent": "agent",
    "Algorithm": "algorithm.core",
    "Attempt": "text.writer",
    "Ending": "text.rules",
    "Writer": "text.writer",
    "Endpoint": "tools.endpoint",
    "ReplyTokens": "learn.loss",
    "Run": "api",
    "Step": "view.step",
    "TrainState": "learn.update",
    "Transcript": "view.transcript",
    "Trials": "rollout.trials",
    "advantages": "learn.advantages",
    "build": "algorithm.build",
    "compare": "tools.compare",
    "evaluate": "tools.evaluate",
    "export": "tools.export",
    "load_runs": "storage.tables",
    "report": "tools.report",
    "step_returns": "learn.advantages",
    "study": "studies.runner",
    "train": "training.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
