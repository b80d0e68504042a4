"""What a run does about trials whose environment has raised, hung or died."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from lamer_jax.errors import LamerError, printable
from lamer_jax.run import hosts
from lamer_jax.run.experiment import Experiment
from lamer_jax.text.host_dialogue import HostDialogue


class RepeatedFailures(LamerError):
    """So many trials of one batch have failed that the run stops."""


def review(experiment: Experiment, failed: Any, report: Callable[[list[str]], Any]) -> None:
    """Takes `Trials.failed` of a whole batch, and has one process `report` all the causes."""
    if not isinstance(experiment.dialogue, HostDialogue):
        return
    trials = (failed if isinstance(failed, np.ndarray) else hosts.fetch(failed)).any(-1)
    if not trials.any():
        return
    causes = [c for each in hosts.gather(experiment.dialogue.bridge.take_failures()) for c in each]
    hosts.by_leader(report, causes)
    if trials.sum() >= min(experiment.config.env.max_failures, trials.size):
        raise RepeatedFailures(
            f"The environment failed in {len(causes)} trials of one batch, most recently with: "
            f"{gist(causes[-1])} Mend it, or raise env.timeout or env.max_failures."
        )


def show(causes: list[str]) -> None:
    """A `report` for when there is no workdir to write to."""
    print(*map(printable, causes), sep="\n\n", file=sys.stderr)


def gist(cause: str) -> str:
    """The last line of a traceback."""
    return printable(cause.splitlines()[-1][:300]).rstrip(".") + "."
