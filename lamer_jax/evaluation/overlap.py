"""Whether an evaluation's tasks are held out from the run that it scores."""

import numpy as np

from lamer_jax.config.keys import ADJUSTABLE
from lamer_jax.errors import LamerError
from lamer_jax.experiment.environments import list_tasks, open_environment
from lamer_jax.experiment.programs import Experiment
from lamer_jax.storage.workdir import Workdir, differences
from lamer_jax.tasks.identities import Tasks


def training_tasks(experiment: Experiment, run: Workdir | None) -> Tasks | None:
    """None if they cannot be listed again, or their ids mean nothing in the experiment."""
    if run is None:
        return experiment.tasks
    config, ours = run.config(), experiment.environment
    try:
        same = not differences(config, experiment.config, only=("env.",), but=ADJUSTABLE)
        theirs = ours if same else open_environment(config)
        if run.changed(theirs.digests()):
            return None
    except LamerError:  # Its data or its code is gone.
        return None
    if theirs.entry == ours.entry:
        comparable = theirs.shares_ids(ours)
    else:  # Built-in games have no task in common. A user's may be made from another.
        comparable = bool(theirs.row.rules and ours.row.rules)
    return list_tasks(config, theirs) if comparable else None


def count(played: np.ndarray, evaluation: Tasks, training: Tasks | None, step: int) -> int | None:
    """How many of the distinct tasks that were `played` had been trained on by `step`."""
    if training is None:
        return None
    return 0 if _apart(evaluation, training) else int(np.isin(played, training.trained(step)).sum())


def note(evaluation: Tasks, training: Tasks | None) -> str | None:
    """On tasks that the run may not have met yet, but that it draws from."""
    if training is None or training is evaluation or _apart(evaluation, training):
        return None
    tasks, listed = np.unique(evaluation.evaluated), training.environment.training_split()
    if listed is None or not (shared := np.isin(tasks, listed).sum()):
        return None
    return f"{shared} of these {len(tasks)} tasks are in the run's training split."


def _apart(evaluation: Tasks, training: Tasks) -> bool:
    ours, theirs = evaluation.environment, training.environment
    if ours is theirs:
        return ours.splits_are_apart and evaluation.eval.split != "all"
    return ours.entry != theirs.entry
