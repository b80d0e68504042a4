"""Turns each metric of each arm into points to draw, with the names and units of the log."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lamer_jax.errors import printable
from lamer_jax.view.headline import is_headline
from lamer_jax.view.runs import Arm, Logged

MAX_POINTS = 800_000  # on a whole page
_NEVER_THINNED = 200  # A curve with no more points than this keeps them all.


class Series(NamedTuple):
    """One metric's curve, with or without a band around it."""

    steps: np.ndarray  # [points]
    values: np.ndarray  # [1 or 3, points]: the line, and any band's two edges


def series_of(arm: Arm) -> dict[str, Series]:
    """Returns the curve of each metric that an arm has logged.

    For a single run, a score's band is its 95% interval. For several seeds, the line is their mean
    and the band is their range, at the steps that all of them have.
    """
    runs = [_columns(run) for run in arm.runs]
    series = {}
    for metric in dict.fromkeys(name for run in runs for name in run):
        columns = [run[metric] for run in runs if metric in run]
        if len(runs) == 1 and is_headline(metric):
            for end in ("low", "high"):
                bound = runs[0].get(metric.replace("@", f"_{end}@"))
                if bound and bound.keys() == columns[0].keys():
                    columns.append(bound)
        steps = sorted(set(columns[0]).intersection(*columns[1:]))
        values = np.array([[column[step] for step in steps] for column in columns], float)
        if len(runs) > 1:
            values = np.stack([values.mean(0), values.min(0), values.max(0)])
        has_band = len(values) == 3
        series[metric] = Series(np.array(steps), values if has_band else values[:1])
    return series


def chart_data(
    arms: Sequence[Arm],
    series_by_arm: Sequence[Mapping[str, Series]],
    group_by_metric: Mapping[str, str],
) -> dict[str, Any]:
    """Returns the curves and line styles of all arms, in the form that `series.js` reads.

    There is a chart for each metric of `group_by_metric`, in its order. If they have more than
    `MAX_POINTS` points, long curves keep only every n-th, counted back from their last.
    """
    points = 0
    for series in series_by_arm:
        points += sum(series[name].values.size for name in group_by_metric if name in series)
    stride = math.ceil(points / MAX_POINTS)
    axes: dict[tuple, int] = {}  # Most metrics share their steps.
    charts = []
    for metric, group in group_by_metric.items():
        lines = []
        for number, series in enumerate(series_by_arm):
            if metric not in series:
                continue
            steps, values = series[metric]
            every = stride if len(steps) > _NEVER_THINNED else 1
            first = (len(steps) - 1) % every  # Starting here keeps the last point.
            steps = steps[first::every]
            values = values[:, first::every]
            axis = axes.setdefault(tuple(steps.tolist()), len(axes))
            lines.append({"arm": number, "axis": axis, "every": every, "values": _rounded(values)})
        charts.append({"metric": printable(metric), "group": group, "lines": lines})
    styles = [
        {"name": arm.name, "colour": arm.colour, "dashes": arm.dashes, "seeds": len(arm.runs)}
        for arm in arms
    ]
    return {"arms": styles, "axes": list(axes), "charts": charts}


def _columns(run: Logged) -> dict[str, dict[int, float]]:
    """Returns each metric's finite values by step."""
    columns: dict[str, dict[int, float]] = {}
    for row in run.rows:
        step = row["step"]
        for name, value in row.items():
            if name != "step":
                column = columns.setdefault(name, {})
                if type(value) in (int, float, bool) and math.isfinite(value):
                    column[step] = value
    return columns


def _rounded(values: np.ndarray) -> list[list[float]]:
    """Returns `values` as lists, with all but whole numbers rounded to six significant digits."""
    return [
        [int(x) if x.is_integer() else float(f"{x:.6g}") for x in row] for row in values.tolist()
    ]
