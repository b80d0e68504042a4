"""`lamer compare`: two agents on the same tasks."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow.compute as pc

from lamer_jax import console
from lamer_jax.config import trust
from lamer_jax.config.keys import ADJUSTABLE
from lamer_jax.config.loading import check_for_evaluation
from lamer_jax.errors import LamerError
from lamer_jax.evaluation.comparison import differences
from lamer_jax.experiment.startup import Reuse
from lamer_jax.storage.digests import changed, describe
from lamer_jax.storage.tables import Evaluation
from lamer_jax.storage.workdir import Workdir, arm_of, find_workdirs
from lamer_jax.tools.evaluate import evaluated
from lamer_jax.tools.keeping import Keeper
from lamer_jax.view.caveats import TASK_KEYS, caveats

Side = str | os.PathLike | Sequence[str | os.PathLike]
# The digests judge what these name. Shaped rewards change no win.
_HARMLESS = ("env.data", "env.levels", "env.entry", "env.grader", "env.version", "env.reward")


def compare(
    a: Side,
    b: Side,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = True,
    trust_remote_code: bool = False,
) -> list[dict[str, Any]]:
    """A's metrics less B's, paired by task, with 95% intervals: a dictionary for each metric.

    Each side is a Parquet file of trials, a workdir, a folder of workdirs, or a list, with one for
    each seed. A workdir's latest checkpoint is evaluated, with the `overrides`. For
    `trust_remote_code` see `evaluate`.
    """
    sources = [_sources(side) for side in (a, b)]
    if overrides and not all(isinstance(each, Workdir) for side in sources for each in side):
        raise LamerError("Overrides cannot change trials that were kept. Give workdirs, or none.")
    check_for_evaluation(overrides or {}, restored=True, credited=False)
    if len({len(side) for side in sources} - {1}) > 1:
        counts = " and ".join(str(len(side)) for side in sources)
        raise LamerError(
            f"The sides have {counts} runs. Give each the same seeds, or one a single."
        )
    with contextlib.closing(Reuse()) as reuse:
        ours, theirs = (
            sorted(
                (_evaluation(each, overrides, progress, reuse, trust_remote_code) for each in side),
                key=lambda evaluation: evaluation.settings["seed"],
            )
            for side in sources
        )
    for side in (ours, theirs):
        if len({each.settings["seed"] for each in side}) < len(side):
            raise LamerError("One side has a seed twice. Give it one run for each seed.")
    both = [*ours, *theirs]
    _check_alike(both)
    names = [each.trials["environment"].unique().to_pylist() for each in both]
    if not (shared := [name for name in names[0] if all(name in each for each in names)]):
        raise LamerError("They have no environment in common. Evaluate both with the same env.")
    rows = []
    for name in shared:
        tables, others = (
            [each.trials.filter(pc.field("environment") == name) for each in side]
            for side in (ours, theirs)
        )
        attempts = min(_attempts(each, name) for each in both)
        rows += [{"environment": name} | row for row in differences(tables, others, attempts)]
    return rows


def _sources(side: Side) -> list[Any]:
    named = [side] if isinstance(side, str | os.PathLike) else list(side)
    files = [each for each in named if str(each).lower().endswith(".parquet")]
    folders = [each for each in named if each not in files]
    runs = find_workdirs(folders) if folders or not files else []
    settings = [arm_of(run.config()) for run in runs]
    for run, own in zip(runs, settings, strict=True):
        if own != settings[0]:
            raise LamerError(
                f"{runs[0].path} and {run.path} differ in more than their seeds. Give each side "
                "the runs of one arm."
            )
    return [*files, *runs]


def _evaluation(
    source: Any, overrides: Mapping[str, Any] | None, progress: bool, reuse: Reuse, trusted: bool
) -> Evaluation:
    if isinstance(source, Workdir):
        keeper, trained = Keeper(in_memory=True), source.config()
        saved = trained.last_step or trained.starts_trained
        code = trust.OF_EVALUATION if saved else trust.OF_TRAINING
        config = source.config_here(overrides, trusted, code)
        workdir = source.absolute if saved else None
        step, _ = evaluated(config, workdir, None, progress, keeper, reuse)
        if step != trained.last_step:
            console.say(f"Warning: {source.path} is at step {step} of {trained.last_step}.")
        return keeper.evaluation
    found = Evaluation.read(source)
    for caveat in caveats(found.metrics):
        console.say(f"{source}: {caveat}")
    return found


def _attempts(evaluation: Evaluation, name: str) -> int:
    """Also those that no trial has needed."""
    own = f"eval/{name}/pass@" if f"eval/{name}/distinct_tasks" in evaluation.metrics else ""
    return sum(metric.startswith(own or "eval/pass@") for metric in evaluation.metrics)


def _check_alike(evaluations: Sequence[Evaluation]) -> None:
    first, *others = evaluations
    for other in others:
        if any(key.partition(":")[0] == "tasks" for key in changed(first.digests, other.digests)):
            raise LamerError(
                "They were evaluated on different data, where one id need not mean one task. "
                "Evaluate both with the same env."
            )
        if different := changed(first.digests, other.digests):
            raise LamerError(
                f"They were not scored alike, as this differs: {describe(different)}. Evaluate "
                "both with the same env."
            )
    keys = [key for key in first.settings if key.startswith(TASK_KEYS) and key not in ADJUSTABLE]
    unlike = [
        key
        for key in keys
        if any(
            other.settings.get(key, first.settings[key]) != first.settings[key] for other in others
        )
    ]
    of_the_game = [key for key in unlike if key.startswith("env.") and key not in _HARMLESS]
    if of_the_game:
        raise LamerError(
            f"They played different games, as they differ in {', '.join(of_the_game)}. Evaluate "
            "both with the same env."
        )
    if unlike:
        console.say(f"Warning: they are not scored alike, as they differ in {', '.join(unlike)}.")
