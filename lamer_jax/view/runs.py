"""Runs as a report has them: those that differ only in their seed are one arm."""

import functools
import os
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from matplotlib.colors import TABLEAU_COLORS

from lamer_jax.config import mix
from lamer_jax.config.files import flatten, presets, read_config
from lamer_jax.view.metric_names import of_environment

_COLOURS = list(map(str, TABLEAU_COLORS.values()))  # These can be told apart on white and on black.
_DASHES = ("solid", "dashed", "dotted")


class Logged(NamedTuple):
    """One run."""

    name: str
    settings: dict[str, Any]
    rows: list[dict[str, Any]]

    @property
    def evaluated(self) -> dict[str, Any]:
        """The latest such row, or an empty one."""
        return next((row for row in reversed(self.rows) if "eval/pass@1" in row), {})


class Arm(NamedTuple):
    name: str
    runs: list[Logged]
    number: int = 0  # in its report

    @property
    def settings(self) -> dict[str, Any]:
        seeds = ", ".join(str(run.settings["seed"]) for run in self.runs)
        return self.runs[0].settings | {"seed": seeds}

    @property
    def colour(self) -> str:
        return _COLOURS[self.number % len(_COLOURS)]

    @property
    def dashes(self) -> str:
        return _DASHES[self.number // len(_COLOURS) % len(_DASHES)]

    def by_environment(self) -> list["Arm"]:
        """Itself, and then each of its mix and its suites as if that were an arm."""
        found, settings = [self], self.settings
        for name, _, own in (entry for key in mix.LISTS for entry in mix.read(key, settings[key])):
            runs = [
                Logged(run.name, run.settings | own, [of_environment(run.evaluated, name)])
                for run in self.runs
            ]
            found.append(Arm(f"{self.name}: {name}", runs, self.number))
        return found


def arms_of(runs: Sequence[Logged], experiments: Sequence[Hashable]) -> list[Arm]:
    """`experiments` has a value for each run, which is equal for runs that are seeds of one."""
    groups: dict[Hashable, list[Logged]] = {}
    for run, experiment in zip(runs, experiments, strict=True):
        taken = [each.settings["seed"] for each in groups.get(experiment, ())]
        groups.setdefault(run.name if run.settings["seed"] in taken else experiment, []).append(run)
    return [Arm(_name(group), group, number) for number, group in enumerate(groups.values())]


def _name(runs: Sequence[Logged]) -> str:
    if len(runs) == 1:
        return runs[0].name
    start = os.path.commonprefix([run.name for run in runs])  # noqa: RUF071
    return f"{start}*" if start else " + ".join(run.name for run in runs)


def nearest_preset(settings: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The one from which the fewest settings differ, and its own. A config names no origin."""
    return min(
        _presets().items(), key=lambda each: sum(settings[k] != v for k, v in each[1].items())
    )


@functools.cache
def _presets() -> dict[str, dict[str, Any]]:
    return {name: flatten(read_config(name, {})) for name in presets()}
