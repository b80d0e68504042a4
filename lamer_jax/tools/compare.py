"""`lamer compare`: two agents on the same tasks."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow.compute as pc

from lamer_jax import console
from lamer_jax.config import trust
from lamer_jax.config.comparing import arm_of
from lamer_jax.config.keys import ADJUSTABLE
from lamer_jax.config.loading import check_for_evaluation
from lamer_jax.errors import LamerError
from lamer_jax.evaluation.comparison import differences
from lamer_jax.storage.digests import changed, describe
from lamer_jax.storage.tables import Evaluation
from lamer_jax.storage.workdir import Workdir, find_workdirs
from lamer_jax.tools.evaluate import evaluated
from lamer_jax.tools.keeping import Keeper
from lamer_jax.view.caveats import TASK_KEYS, caveats
from lamer_jax.view.headline import headline, headline_metrics
from lamer_jax.view.metric_names import of_environment

Side = str | os.PathLike | Sequence[str | os.PathLike]
# These keys may differ: the digests compare what they name, and shaped rewards change no win.
_HARMLESS = ("env.data", "env.levels", "env.entry", "env.grader", "env.version", "env.reward")


def compare(
    a: Side,
    b: Side,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = True,
    trust_remote_code: bool = False,
) -> list[dict[str, Any]]:
    """Compares two runs or groups of runs, and returns the differences A minus B.

    The result has one dictionary for each metric. The differences are paired by task, and have 95%
    intervals.

    Each of `a` and `b` is a Parquet file of trials, a workdir, a folder of workdirs, or a list with
    one entry for each seed. For a workdir, the latest checkpoint is evaluated with `overrides`. For
    `trust_remote_code`, see `evaluate`.
    """
    sides = [_sources(a), _sources(b)]
    if overrides and not all(isinstance(source, Workdir) for side in sides for source in side):
        raise LamerError(
            "Overrides cannot change trials that are already saved in a Parquet file. Give "
            "workdirs on both sides, or remove the overrides."
        )
    check_for_evaluation(overrides or {}, restored=True, credited=False)
    runs_a, runs_b = map(len, sides)
    if runs_a != runs_b and 1 not in (runs_a, runs_b):
        raise LamerError(
            f"The sides have {runs_a} and {runs_b} runs. Give both sides the same seeds, or give "
            "one side a single run."
        )

    def by_seed(side: list[Any]) -> list[Evaluation]:
        evaluations = [
            _evaluation(source, overrides, progress, trust_remote_code) for source in side
        ]
        return sorted(evaluations, key=lambda evaluation: evaluation.settings["seed"])

    side_a, side_b = map(by_seed, sides)
    for side in (side_a, side_b):
        if len({evaluation.settings["seed"] for evaluation in side}) < len(side):
            raise LamerError(
                "One side has two runs with the same seed. Give that side one run for each seed."
            )
    both = [*side_a, *side_b]
    _check_alike(both)
    rows = []
    for name in _shared_environments(both):
        in_environment = pc.field("environment") == name
        tables_a = [evaluation.trials.filter(in_environment) for evaluation in side_a]
        tables_b = [evaluation.trials.filter(in_environment) for evaluation in side_b]
        metrics = [_metrics(evaluation, name) for evaluation in both]
        attempts = min(len(headline_metrics(row)) for row in metrics)
        has_wins = all(headline(row) == "pass" for row in metrics)
        found = differences(tables_a, tables_b, attempts, has_wins)
        rows += [{"environment": name} | row for row in found]
    return rows


def _shared_environments(evaluations: Sequence[Evaluation]) -> list[str]:
    """Returns the names of the environments that all have, or raises an error if there is none."""
    names = [evaluation.trials["environment"].unique().to_pylist() for evaluation in evaluations]
    shared = [name for name in names[0] if all(name in others for others in names)]
    if not shared:
        raise LamerError(
            "The two sides have no environment in common. Evaluate both with the same env."
        )
    return shared


def _sources(side: Side) -> list[Any]:
    """Returns a side's Parquet files and its `Workdir`s, which may differ only in their seeds."""
    paths = [side] if isinstance(side, str | os.PathLike) else list(side)
    files = [path for path in paths if str(path).lower().endswith(".parquet")]
    folders = [path for path in paths if path not in files]
    runs = find_workdirs(folders) if folders or not files else []
    arms = [arm_of(run.config()) for run in runs]
    for run, arm in zip(runs, arms, strict=True):
        if arm != arms[0]:
            raise LamerError(
                f"{runs[0].path} and {run.path} differ in more than their seeds. The runs on one "
                "side must have the same settings, apart from the seed."
            )
    return [*files, *runs]


def _evaluation(
    source: Any, overrides: Mapping[str, Any] | None, progress: bool, trusted: bool
) -> Evaluation:
    """Evaluates a workdir's latest checkpoint, or reads an evaluation from a Parquet file."""
    if isinstance(source, Workdir):
        keeper = Keeper(in_memory=True)
        trained = source.config()
        has_checkpoint = trained.last_step or trained.starts_trained
        code = trust.OF_EVALUATION if has_checkpoint else trust.OF_TRAINING
        config = source.config_here(overrides, trusted, code)
        workdir = source.absolute if has_checkpoint else None
        step, _ = evaluated(config, workdir, None, progress, keeper)
        if step != trained.last_step:
            console.say(
                f"Warning: {source.path} is at step {step} of {trained.last_step}, so its training "
                "is unfinished."
            )
        return keeper.evaluation
    evaluation = Evaluation.read(source)
    for caveat in caveats(evaluation.metrics):
        console.say(f"{source}: {caveat}")
    return evaluation


def _metrics(evaluation: Evaluation, name: str) -> dict[str, Any]:
    """Returns the metrics of one environment, under their plain names."""
    has_own_metrics = f"eval/{name}/distinct_tasks" in evaluation.metrics
    return of_environment(evaluation.metrics, name if has_own_metrics else "")


def _check_alike(evaluations: Sequence[Evaluation]) -> None:
    """Raises an error if the data, the scoring or the game differs. Warns of other differences."""
    first, *others = evaluations
    for other in others:
        different = changed(first.digests, other.digests)
        if any(key.partition(":")[0] == "tasks" for key in different):
            raise LamerError(
                "The two sides were evaluated on different data, so the same id may stand for "
                "different tasks. Evaluate both with the same env."
            )
        if different:
            raise LamerError(
                "The two sides were not scored alike, because this differs between them: "
                f"{describe(different)}. Evaluate both with the same env."
            )
    unlike = []
    for key, value in first.settings.items():
        if not key.startswith(TASK_KEYS) or key in ADJUSTABLE:
            continue
        if any(other.settings.get(key, value) != value for other in others):
            unlike.append(key)
    of_the_game = [key for key in unlike if key.startswith("env.") and key not in _HARMLESS]
    if of_the_game:
        raise LamerError(
            "The two sides played different games, because they differ in "
            f"{', '.join(of_the_game)}. Evaluate both with the same env."
        )
    if unlike:
        console.say(
            "Warning: the two sides are not scored alike, because they differ in "
            f"{', '.join(unlike)}."
        )
