"""Whether an evaluation's tasks are held out from the run that it scores."""

from collections.abc import Sequence

import numpy as np

from lamer_jax.errors import LamerError
from lamer_jax.experiment.environments import environment_digests, open_members
from lamer_jax.experiment.programs import Experiment
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tasks.identities import Tasks


def training_tasks(experiment: Experiment, run: Workdir | None) -> list[Tasks] | None:
    """Of each environment that the run trains on. None if they cannot be listed again."""
    members = experiment.members
    if run is not None:
        try:
            members = open_members(run.config(), known=members)
            if run.changed(environment_digests(m for m in members if m.trains)):
                return None
        except LamerError:  # Its data or its code is gone.
            return None
    return [member.tasks for member in members if member.trains]


def count(
    played: np.ndarray, evaluation: Tasks, training: Sequence[Tasks] | None, step: int
) -> int | None:
    """How many of the distinct tasks that were `played` had been trained on by `step`, if known."""
    if (related := _related(evaluation, training)) is None:
        return None
    trained = [np.zeros(0, np.uint64), *(tasks.trained(step) for tasks in related)]
    return int(np.isin(played, np.concatenate(trained)).sum())


def note(evaluation: Tasks, training: Sequence[Tasks] | None) -> str | None:
    """On tasks that the run may not have met yet, but that it draws from."""
    others = [tasks for tasks in _related(evaluation, training) or () if tasks is not evaluation]
    splits = [tasks.environment.training_split() for tasks in others]
    if not (listed := [split for split in splits if split is not None]):
        return None
    tasks = np.unique(evaluation.evaluated)
    if not (shared := np.isin(tasks, np.concatenate(listed)).sum()):
        return None
    return f"{shared} of these {len(tasks)} tasks are in the run's training split."


def _related(evaluation: Tasks, training: Sequence[Tasks] | None) -> list[Tasks] | None:
    """Those that may have a task in common with it. None if their ids mean nothing there."""
    if training is None:
        return None
    ours, related = evaluation.environment, []
    of_the_run = any(tasks.environment.config == ours.config for tasks in training)
    for tasks in training:
        theirs = tasks.environment
        if theirs.entry != ours.entry:
            # Built-in games have no task in common. A user's may be made from another.
            if not (of_the_run or (theirs.row.rules and ours.row.rules)):
                return None
        elif not theirs.shares_ids(ours):
            return None
        elif theirs.config != ours.config or not (ours.splits_are_apart and ours.holds_out):
            related.append(tasks)
    return related
