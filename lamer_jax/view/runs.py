"""Groups the runs of a report into arms. Runs that differ only in their seed are one arm."""

import functools
import os
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from matplotlib.colors import TABLEAU_COLORS

from lamer_jax.config import mix
from lamer_jax.config.files import presets, read_config
from lamer_jax.config.overrides import flatten
from lamer_jax.view.headline import is_evaluation
from lamer_jax.view.metric_names import of_environment

_COLOURS = list(map(str, TABLEAU_COLORS.values()))  # These can be told apart on white and on black.
_DASHES = ("solid", "dashed", "dotted")


class Logged(NamedTuple):
    """One run: its name, its flattened config and the rows of its log."""

    name: str
    settings: dict[str, Any]
    rows: list[dict[str, Any]]
    label: str = ""  # the name of its arm in a study's tables

    @property
    def evaluated(self) -> dict[str, Any]:
        """The latest row that holds an evaluation, or an empty row if there is none."""
        for row in reversed(self.rows):
            if is_evaluation(row):
                return row
        return {}


class Arm(NamedTuple):
    """The runs of one experiment, one for each seed."""

    name: str
    runs: list[Logged]
    number: int = 0  # the arm's index in its report

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of the first run, with `seed` listing the seeds of all runs."""
        seeds = ", ".join(str(run.settings["seed"]) for run in self.runs)
        return self.runs[0].settings | {"seed": seeds}

    @property
    def colour(self) -> str:
        """The colour of the arm's curves."""
        return _COLOURS[self.number % len(_COLOURS)]

    @property
    def dashes(self) -> str:
        """The line style of the arm's curves, which changes each time the colours run out."""
        return _DASHES[self.number // len(_COLOURS) % len(_DASHES)]

    def by_environment(self) -> list["Arm"]:
        """Returns this arm, followed by an arm for each environment of its mix and its suites.

        The runs of the added arms hold only the latest evaluation.
        """
        arms = [self]
        settings = self.settings
        for key in mix.LISTS:
            for name, _, overrides in mix.read(key, settings[key]):
                runs = [
                    Logged(
                        run.name,
                        run.settings | overrides.copy(),
                        [of_environment(run.evaluated, name)],
                    )
                    for run in self.runs
                ]
                arms.append(Arm(f"{self.name}: {name}", runs, self.number))
        return arms


def arms_of(runs: Sequence[Logged], experiments: Sequence[Hashable]) -> list[Arm]:
    """Groups runs into arms.

    `experiments` has a value for each run, which is equal for runs that are seeds of one
    experiment. A run that repeats a seed of its experiment becomes an arm of its own.
    """
    groups: dict[Hashable, list[Logged]] = {}
    for run, experiment in zip(runs, experiments, strict=True):
        seeds = [other.settings["seed"] for other in groups.get(experiment, ())]
        key = run.name if run.settings["seed"] in seeds else experiment
        groups.setdefault(key, []).append(run)
    return [Arm(_arm_name(group), group, number) for number, group in enumerate(groups.values())]


def _arm_name(runs: Sequence[Logged]) -> str:
    """Returns a study's label, a single run's name, the runs' common prefix, or all names."""
    if runs[0].label:
        return runs[0].label
    if len(runs) == 1:
        return runs[0].name
    prefix = os.path.commonprefix([run.name for run in runs])  # noqa: RUF071
    return f"{prefix}*" if prefix else " + ".join(run.name for run in runs)


def nearest_preset(settings: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the name and the settings of the preset from which the fewest `settings` differ.

    A config does not record which preset it came from.
    """
    candidates = _presets()

    def differences(name: str) -> int:
        return sum(settings[key] != value for key, value in candidates[name].items())

    nearest = min(candidates, key=differences)
    return nearest, candidates[nearest]


@functools.cache
def _presets() -> dict[str, dict[str, Any]]:
    """Returns the flattened settings of each preset, by its name."""
    return {name: flatten(read_config(name, {})) for name in presets()}
