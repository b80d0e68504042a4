"""Each metric of each arm as points to draw, under the names and in the units of the log."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lamer_jax.view.runs import Arm, Logged

MAX_POINTS, _NEVER_THINNED = 800_000, 200  # of a whole page, and of one curve
_SECTIONS = ("eval", "train")


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray  # [1 or 3, points]: the line, and any band's two edges


def series_of(arm: Arm) -> dict[str, Series]:
    """A band is a single run's 95% interval, or the seeds' range at the steps that all have."""
    runs = [_columns(run) for run in arm.runs]
    found = {}
    for metric in dict.fromkeys(name for run in runs for name in run):
        own = [run[metric] for run in runs if metric in run]
        if len(runs) == 1:
            ends = (runs[0].get(re.sub("/pass@", f"/pass_{e}@", metric)) for e in ("low", "high"))
            own += [
                end for end in ends if "/pass@" in metric and end and end.keys() == own[0].keys()
            ]
        steps = sorted(set(own[0]).intersection(*own[1:]))
        values = np.array([[each[step] for step in steps] for each in own], float)
        if len(runs) > 1:
            values = np.stack([values.mean(0), values.min(0), values.max(0)])
        found[metric] = Series(np.array(steps), values[: 3 if len(values) == 3 else 1])
    return found


def chart_data(arms: Sequence[Arm]) -> dict[str, Any]:
    """For `charts.js`. Past `MAX_POINTS`, long curves keep every so many points, and their last."""
    each = [series_of(arm) for arm in arms]
    stride = math.ceil(sum(s.values.size for arm in each for s in arm.values()) / MAX_POINTS)
    axes: dict[tuple, int] = {}  # Most metrics share their steps.
    charts = []
    for metric in sorted(dict.fromkeys(name for arm in each for name in arm), key=_order):
        lines = []
        for number, (steps, values) in ((n, a[metric]) for n, a in enumerate(each) if metric in a):
            every = stride if len(steps) > _NEVER_THINNED else 1
            steps, values = steps[::-every][::-1], values[:, ::-every][:, ::-1]
            axis = axes.setdefault(tuple(steps.tolist()), len(axes))
            lines.append({"arm": number, "axis": axis, "every": every, "values": _rounded(values)})
        charts.append({"metric": metric, "lines": lines})
    styles = [
        {"name": arm.name, "colour": arm.colour, "dashes": arm.dashes, "seeds": len(arm.runs)}
        for arm in arms
    ]
    return {"arms": styles, "axes": list(axes), "charts": charts}


def _columns(run: Logged) -> dict[str, dict[int, float]]:
    found: dict[str, dict[int, float]] = {}
    for row in run.rows:
        step = row["step"]
        for name, value in row.items():
            if name != "step":
                column = found.setdefault(name, {})
                if type(value) in (int, float, bool) and math.isfinite(value):
                    column[step] = value
    return found


def _rounded(values: np.ndarray) -> list[list[float]]:
    """To six digits, but for whole numbers."""
    return [
        [int(x) if x.is_integer() else float(f"{x:.6g}") for x in row] for row in values.tolist()
    ]


def _order(metric: str) -> tuple:
    """Scores first, and the ends of their intervals last."""
    section = metric.partition("/")[0]
    rank = 0 if "/pass@" in metric else 2 if re.search("/pass_(low|high)@", metric) else 1
    place = _SECTIONS.index(section) if section in _SECTIONS else len(_SECTIONS)
    return rank, place, [part.zfill(3) for part in metric.split("@")]
