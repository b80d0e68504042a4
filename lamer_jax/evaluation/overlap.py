"""Whether an evaluation's tasks are held out from the run that it scores."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lamer_jax.algorithm.core import Algorithm
from lamer_jax.algorithm.environments import Member, environment_digests, open_members
from lamer_jax.config import trust
from lamer_jax.config.overrides import environments
from lamer_jax.errors import LamerError
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tasks.identities import Tasks


class Trained(NamedTuple):
    """The tasks of one environment that weights have been trained on."""

    tasks: Tasks
    until: int | None = None  # the step of an earlier run; None is the step that is evaluated


def training_tasks(
    algorithm: Algorithm, run: Workdir | None, init_step: int | None = None
) -> list[Trained] | None:
    """Returns the training tasks of a run, and of each run that `train.init_from` leads back to.

    `run` is None for the algorithm's own run, which then starts from `init_step` of the earlier
    one. The result is None if some of the tasks cannot be listed again.
    """
    config, members = algorithm.config, algorithm.environments.members
    training: list[Trained] = []
    until = None
    visited: set[str] = set()
    try:
        while True:
            if run is not None:
                if run.absolute in visited:  # A later run has taken the earlier one's place.
                    return None
                visited.add(run.absolute)
                config = run.config()
                members = _members_of(run, algorithm.environments.members)
                init_step = init_step_of(run.rows())
            trained = [member for member in members if member.trains]
            if any(map(_imitates_listed_tasks, trained)):
                return None
            training += [Trained(member.tasks, until) for member in trained]
            if config.train.init_from is None:
                return training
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
    """Returns how many of the `played` tasks had been trained on by `step`, or None if unknown.

    `played` is uint64[tasks], the ids of distinct tasks.
    """
    related = _related(evaluation, training)
    if related is None:
        return None
    ids = [tasks.trained(step if until is None else until) for tasks, until in related]
    return int(np.isin(played, np.concatenate([np.zeros(0, np.uint64), *ids])).sum())


def note(evaluation: Tasks, training: Sequence[Trained] | None) -> str | None:
    """Returns a note on the evaluation's tasks that are in a training split, or None if none are.

    The run draws from that split, though it may not have met these tasks yet.
    """
    splits = []
    for trained in _related(evaluation, training) or ():
        if trained.tasks is evaluation:
            continue
        split = trained.tasks.environment.training_split()
        if split is not None:
            splits.append(split)
    if not splits:
        return None
    tasks = np.unique(evaluation.evaluated)
    shared = np.isin(tasks, np.concatenate(splits)).sum()
    if not shared:
        return None
    return f"{shared} of these {len(tasks)} tasks are in the run's training split."


def trust_others(run: Workdir, known: Sequence[Member]) -> None:
    """Raises an error unless the code of a run's environments is `known`, or the user's own."""
    named = set(trust.named_by(member.config for member in known))
    stored = trust.named_by(environments(run.config()).values(), trust.OF_TASKS)
    trust.check((code for code in stored if code not in named), run.absolute, trusted=False)


def _members_of(run: Workdir, known: Sequence[Member]) -> list[Member]:
    """Opens a run's environments, or raises an error if their tasks have changed since."""
    trust_others(run, known)
    members = open_members(run.config(), known=known)
    changed = run.changed(environment_digests(member for member in members if member.trains))
    if any("grader" not in name for name in changed):  # A grader decides no task.
        raise LamerError(f"The tasks of {run.path} have changed.")
    return members


def _imitates_listed_tasks(member: Member) -> bool:
    """Returns whether the warm start imitates saved trials in an environment that lists its tasks.

    Saved trials do not say which tasks they are of. Only a generator keeps such tasks apart from
    the held-out ones.
    """
    imitates = member.config.warm_steps and member.config.train.warm_start.trials
    return bool(imitates) and member.game.count_tasks("train") is not None


def _related(evaluation: Tasks, training: Sequence[Trained] | None) -> list[Trained] | None:
    """Returns the entries of `training` that may have a task in common with the evaluation.

    The result is None if `training` is unknown, or if its ids cannot be compared with the
    evaluation's.
    """
    if training is None:
        return None
    evaluated = evaluation.environment
    related = []
    is_trained_on = any(tasks.environment.config == evaluated.config for tasks, _ in training)
    for trained in training:
        trained_on = trained.tasks.environment
        if trained_on.entry != evaluated.entry:
            # Built-in games have no task in common. A user's may be made from another.
            if not (is_trained_on or (trained_on.row.rules and evaluated.row.rules)):
                return None
        elif not trained_on.shares_ids(evaluated):
            return None
        elif trained_on.config != evaluated.config or not (
            evaluated.splits_are_apart and evaluated.holds_out
        ):
            related.append(trained)
    return related
