"""Whether an evaluation's tasks are held out from the run that it scores."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lamer_jax.config import trust
from lamer_jax.config.files import environments
from lamer_jax.errors import LamerError
from lamer_jax.experiment.environments import Member, environment_digests, open_members
from lamer_jax.experiment.programs import Experiment
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tasks.identities import Tasks


class Trained(NamedTuple):
    """The tasks of one environment that weights have been trained on."""

    tasks: Tasks
    until: int | None = None  # the step of an earlier run; None is the step that is evaluated


def training_tasks(
    experiment: Experiment, run: Workdir | None, init_step: int | None = None
) -> list[Trained] | None:
    """Returns those of the model's run, and of each run that `train.init_from` leads back to.

    `run` is None for the experiment's own run, which then starts from `init_step` of the earlier
    one. The result is None if some of the tasks cannot be listed again.
    """
    config, members = experiment.config, experiment.members
    found: list[Trained] = []
    until, visited = None, set[str]()
    try:
        while True:
            if run is not None:
                if run.absolute in visited:  # A later run has taken the earlier one's place.
                    return None
                visited.add(run.absolute)
                config, members = run.config(), _members_of(run, experiment.members)
                init_step = init_step_of(run.rows())
            trained = [member for member in members if member.trains]
            if any(map(_imitates_listed_tasks, trained)):
                return None
            found += [Trained(member.tasks, until) for member in trained]
            if config.train.init_from is None:
                return found
            run = Workdir(config.train.init_from)
            until = init_step
            if until is None:  # Its weights are those of some step up to its latest.
                until = max((row["step"] for row in run.rows()), default=0)
    except LamerError:  # A workdir, its data or its code is gone, or has changed.
        return None


def init_step_of(rows: Sequence[Mapping[str, Any]]) -> int | None:
    """Returns the step of the earlier run that a run with these metrics has started from."""
    return rows[0].get("init_from/step") if rows else None


def count(
    played: np.ndarray, evaluation: Tasks, training: Sequence[Trained] | None, step: int
) -> int | None:
    """How many of the distinct tasks that were `played` had been trained on by `step`, if known."""
    related = _related(evaluation, training)
    if related is None:
        return None
    ids = [tasks.trained(step if until is None else until) for tasks, until in related]
    return int(np.isin(played, np.concatenate([np.zeros(0, np.uint64), *ids])).sum())


def note(evaluation: Tasks, training: Sequence[Trained] | None) -> str | None:
    """On tasks that the run may not have met yet, but that it draws from."""
    others = [tasks for tasks, _ in _related(evaluation, training) or () if tasks is not evaluation]
    splits = [tasks.environment.training_split() for tasks in others]
    if not (listed := [split for split in splits if split is not None]):
        return None
    tasks = np.unique(evaluation.evaluated)
    if not (shared := np.isin(tasks, np.concatenate(listed)).sum()):
        return None
    return f"{shared} of these {len(tasks)} tasks are in the run's training split."


def trust_others(run: Workdir, known: Sequence[Member]) -> None:
    """Raises an error unless the code of a run's environments is `known`, or the user's own."""
    named = set(trust.named_by(member.config for member in known))
    stored = trust.named_by(environments(run.config()).values(), trust.OF_TASKS)
    trust.check((code for code in stored if code not in named), run.absolute, trusted=False)


def _members_of(run: Workdir, known: Sequence[Member]) -> list[Member]:
    """Opens a run's environments, or raises an error if they are not as it has had them."""
    trust_others(run, known)
    members = open_members(run.config(), known=known)
    changed = run.changed(environment_digests(member for member in members if member.trains))
    if any("grader" not in name for name in changed):  # A grader decides no task.
        raise LamerError(f"The tasks of {run.path} have changed.")
    return members


def _imitates_listed_tasks(member: Member) -> bool:
    """Saved trials do not say which tasks they are of. Only a generator keeps those apart."""
    imitates = member.config.warm_steps and member.config.train.warm_start.trials
    return bool(imitates) and member.environment.count_tasks("train") is not None


def _related(evaluation: Tasks, training: Sequence[Trained] | None) -> list[Trained] | None:
    """Those that may have a task in common with it. None if their ids mean nothing there."""
    if training is None:
        return None
    ours, related = evaluation.environment, []
    of_the_run = any(tasks.environment.config == ours.config for tasks, _ in training)
    for trained in training:
        theirs = trained.tasks.environment
        if theirs.entry != ours.entry:
            # Built-in games have no task in common. A user's may be made from another.
            if not (of_the_run or (theirs.row.rules and ours.row.rules)):
                return None
        elif not theirs.shares_ids(ours):
            return None
        elif theirs.config != ours.config or not (ours.splits_are_apart and ours.holds_out):
            related.append(trained)
    return related
