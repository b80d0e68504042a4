"""A study's results as a picture: means over seeds, with their range as a band or a whisker.

With a single seed, a band is its 95% interval.
"""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lamer_jax.studies import exploration
from lamer_jax.studies.tables import Result, is_share


def figure(
    kind: str,
    title: str,
    results: Sequence[Result],
    columns: Sequence[str] = (),
    optima: exploration.Optima | None = None,
) -> bytes:
    """A PNG, of a kind that `Design.figure` can name."""
    last = f"pass@{results[0].attempts}"
    height = max(3.6, 0.24 * len(results)) if kind != "optima" else 3.6
    picture = Figure(figsize=(9.5, height), layout="constrained")
    if kind == "bars":
        _bars(picture.subplots(), results, last)
    elif kind == "columns":
        shown = columns[:2] or [last]
        for axes, metric in zip(
            picture.subplots(1, len(shown), sharey=True, squeeze=False)[0], shown, strict=True
        ):
            _bars(axes, results, metric)
    elif optima:
        left, right = picture.subplots(1, 2, sharey=True)
        _by_attempt(left, [result for result in results if not result.arm.condition])
        for name, passes, style in (("best", optima.best, "k--"), ("myopic", optima.myopic, "k:")):
            left.plot(range(1, len(passes) + 1), 100 * passes, style, label=f"{name} optimum")
        exploration.draw(right, results, optima)
        left.set_ylim(0, 103)
    elif kind == "conditions":
        for axes, metric in zip(picture.subplots(1, 2), ("pass@1", last), strict=True):
            _by_condition(axes, results, metric)
    else:
        learning = any(len(rows) > 1 for result in results for rows in result.curves.values())
        left, *rest = picture.subplots(1, 1 + learning, sharey=True, squeeze=False)[0]
        _by_attempt(left, results)
        for right in rest:
            _by_step(right, results, last)
    if (legend := picture.axes[0].get_legend_handles_labels())[0]:
        picture.legend(*legend, loc="outside right center", frameon=False)
    for axes in picture.axes:
        axes.grid(alpha=0.3)
        axes.set_axisbelow(True)
    picture.suptitle(title, parse_math=False)
    picture.savefig(png := io.BytesIO(), format="png", dpi=100)
    return png.getvalue()


def point(rows: Sequence[dict[str, Any]], metric: str) -> tuple[float, float, float]:
    """The mean of a pass@k over the seeds' evaluations, and the two ends of its band."""
    values = [v for row in rows if (v := row.get(f"eval/{metric}")) is not None] or [np.nan]
    low, high = min(values), max(values)
    if len(rows) == 1:
        ends = [rows[0].get(f"eval/{metric.replace('@', end)}") for end in ("_low@", "_high@")]
        low, high = (low if end is None else end for end in ends)
    return float(np.mean(values)), low, high


def _literal(text: str) -> str:
    """Matplotlib reads what stands between two $ as a formula."""
    return text.replace("$", r"\$")


def _line(axes: Any, x: Sequence, points: Sequence[tuple], result: Result, number: int) -> None:
    mean, low, high = 100 * np.array(points).T
    style = "o" + (":" if result.arm.scripted else "-" if number < 10 else "--")
    label = _literal(result.arm.agent if isinstance(x[0], str) else result.label)
    axes.plot(x, mean, style, color=f"C{number}", markersize=3, label=label)
    axes.fill_between(x, low, high, color=f"C{number}", alpha=0.2, linewidth=0)


def _by_attempt(axes: Any, results: Sequence[Result]) -> None:
    for number, result in enumerate(results):
        ks = range(1, result.attempts + 1)
        _line(axes, ks, [point(result.finals, f"pass@{k}") for k in ks], result, number)
    axes.set(xlabel="attempts k", ylabel="pass@k, %", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _by_step(axes: Any, results: Sequence[Result], metric: str) -> None:
    for number, result in enumerate(results):
        points: dict[int, list[dict[str, Any]]] = {}
        for row in (row for rows in result.curves.values() for row in rows):
            if row.get(f"eval/{metric}") is not None:
                points.setdefault(row.get("step", 0), []).append(row)
        steps = sorted(step for step, seeds in points.items() if len(seeds) == len(result.curves))
        if len(steps) > 1:
            _line(axes, steps, [point(points[step], metric) for step in steps], result, number)
    axes.set(xlabel="training step", ylabel=f"{metric}, %")


def _by_condition(axes: Any, results: Sequence[Result], metric: str) -> None:
    for number, agent in enumerate(dict.fromkeys(result.arm.agent for result in results)):
        own = [result for result in results if result.arm.agent == agent]
        points = [point(result.finals, metric) for result in own]
        _line(axes, [_literal(result.arm.condition) for result in own], points, own[0], number)
    axes.set(ylabel=f"{metric}, %", ylim=(0, None))


def _bars(axes: Any, results: Sequence[Result], metric: str) -> None:
    scale, unit = (100, ", %") if is_share(metric) else (1, ", bits" * (metric == "diversity"))
    agents = list(dict.fromkeys(result.arm.agent for result in results))
    for place, result in enumerate(results):
        if len(values := scale * np.array(result.values(metric))):
            mean, colour = values.mean(), f"C{agents.index(result.arm.agent)}"
            reach = np.maximum([[mean - values.min()], [values.max() - mean]], 0)
            axes.barh(-place, mean, xerr=reach if len(values) > 1 else None, color=colour)
    axes.set_yticks(-np.arange(len(results)), [_literal(result.label) for result in results])
    axes.set(xlabel=f"{metric.replace('_', ' ')}{unit}")
