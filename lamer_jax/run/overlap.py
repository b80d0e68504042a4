"""Whether an evaluation's tasks are held out from the run that it scores."""

import numpy as np

from lamer_jax.config.keys import ADJUSTABLE
from lamer_jax.errors import LamerError
from lamer_jax.run import games, plugins
from lamer_jax.run.experiment import Experiment
from lamer_jax.run.tasks import Tasks
from lamer_jax.run.workdir import Workdir, differences
from lamer_jax.text.custom import CustomText
from lamer_jax.text.host_game import HostGame

_OF_THE_TASKS = {"levels", "tasks", "splits", "env.entry", "environment"}


def training_tasks(experiment: Experiment, run: Workdir | None) -> Tasks | None:
    """None if they cannot be listed again, or their ids mean nothing in the experiment."""
    if run is None:
        return experiment.tasks
    config, ours = run.config(), experiment.dialogue.text
    try:
        same = not differences(config, experiment.config, only=("env.",), but=ADJUSTABLE)
        text = ours if same else games.text_game(config)
        digests = games.digests(text) | plugins.digests(experiment.config if same else config)
    except LamerError:  # Its data or its code is gone.
        return None
    if run.changed(digests) & _OF_THE_TASKS:
        return None
    env, other = config.env, experiment.config.env
    if (env.name, env.entry) != (other.name, other.entry):
        return None if "custom" in (env.name, other.name) else Tasks(config, text)
    if isinstance(text, HostGame) and isinstance(ours, HostGame):
        # A task is a number, which means another in other data.
        return Tasks(config, text) if text.env.digest() == ours.env.digest() else None
    return Tasks(config, text)


def count(played: np.ndarray, evaluation: Tasks, training: Tasks | None, step: int) -> int | None:
    """How many of the distinct tasks that were `played` had been trained on by `step`."""
    if training is None:
        return None
    if training.config.env.name != evaluation.config.env.name or _apart(evaluation, training):
        return 0
    return int(np.isin(played, training.trained(step)).sum())


def note(evaluation: Tasks, training: Tasks | None) -> str | None:
    """On tasks that the run may not have met yet, but that it draws from."""
    if training is None or _apart(evaluation, training) or training is evaluation:
        return None
    tasks, listed = np.unique(evaluation.evaluated), training.in_training_split()
    if listed is None or training.config.env.name != evaluation.config.env.name:
        return None
    shared = np.isin(tasks, listed).sum()
    return (
        f"{shared} of these {len(tasks)} tasks are in the run's training split." if shared else None
    )


def _apart(evaluation: Tasks, training: Tasks) -> bool:
    """One environment's splits share no task. Of a user's game only a sample has shown that."""
    one = evaluation.text is training.text and not isinstance(training.text, CustomText)
    return one and evaluation.config.eval.split != "all"
