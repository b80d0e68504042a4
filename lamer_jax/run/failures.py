"""What a run does about trials whose environment has raised, hung or died."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lamer_jax import console
from lamer_jax.config import EnvConfig
from lamer_jax.errors import LamerError, printable
from lamer_jax.run import hosts
from lamer_jax.run.experiment import Experiment
from lamer_jax.text.host_dialogue import HostDialogue


class RepeatedFailures(LamerError):
    """So many trials of one batch have failed that the run stops."""


def review(
    experiment: Experiment, failed: Any, report: Callable[[list[str]], Any], alone: bool = True
) -> None:
    """Takes `Trials.failed` of a whole batch, and has one process `report` all the causes.

    The batch is not `alone` if others of the same evaluation have trials, or may yet have.
    """
    if not isinstance(experiment.dialogue, HostDialogue):
        return
    trials = (failed if isinstance(failed, np.ndarray) else hosts.fetch(failed)).any(-1)
    if not trials.any():
        return
    causes = [c for each in hosts.gather(experiment.dialogue.bridge.take_failures()) for c in each]
    hosts.by_leader(report, causes)
    check(causes, experiment.config.env, everything=alone and bool(trials.all()))


def check(causes: list[str], env: EnvConfig, everything: bool) -> None:
    """Takes the causes of one batch's failures, and whether no trial at all is left."""
    if len(causes) >= env.max_failures or everything:
        mend = (
            "env.timeout" if len(causes) < env.max_failures else "env.timeout or env.max_failures"
        )
        raise RepeatedFailures(
            f"The environment failed in {len(causes)} trials of one batch, most recently with: "
            f"{gist(causes[-1])} Mend it, or raise {mend}."
        )


def show(causes: list[str]) -> None:
    """A `report` for when there is no workdir to write to."""
    console.say("\n\n".join(causes))


def gist(cause: str) -> str:
    """The last line of a traceback."""
    return printable(cause.splitlines()[-1][:300]).rstrip(".") + "."
