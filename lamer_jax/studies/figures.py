"""A study's results as a picture: means over seeds, with their range as a band or a whisker.

With a single seed, a band is its 95% interval.
"""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lamer_jax.errors import printable
from lamer_jax.studies import exploration
from lamer_jax.studies.tables import Result, is_share

# Text stays editable in an SVG, and a PDF embeds TrueType fonts, because publishers often refuse
# Matplotlib's default of Type 3. The salt makes the same results give the same file.
_VECTOR_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "svg.hashsalt": "lamer",
}


def figures(
    kind: str,
    title: str,
    results: Sequence[Result],
    columns: Sequence[str] = (),
    optima: exploration.Optima | None = None,
) -> dict[str, bytes]:
    """Returns the results as a figure in each format: "pdf", "svg" and "png".

    `kind` is a value of `Design.figure`. Only the PNG has the title, since a paper has a caption.
    """
    picture = _draw(kind, results, columns, optima)
    with matplotlib.rc_context(_VECTOR_STYLE):
        pdf = _saved(picture, format="pdf", metadata={"CreationDate": None})
        svg = _saved(picture, format="svg", metadata={"Date": None})
    picture.suptitle(printable(title), parse_math=False)
    return {"pdf": pdf, "svg": svg, "png": _saved(picture, format="png", dpi=100)}


def _saved(picture: Figure, **options: Any) -> bytes:
    """Returns the file that `Figure.savefig` writes with these options."""
    file = io.BytesIO()
    picture.savefig(file, **options)
    return file.getvalue()


def _draw(
    kind: str,
    results: Sequence[Result],
    columns: Sequence[str],
    optima: exploration.Optima | None,
) -> Figure:
    """Draws the panels of one kind of figure, and their legend."""
    last = results[0].last
    height = max(3.6, 0.24 * len(results)) if kind != "optima" else 3.6
    picture = Figure(figsize=(9.5, height), layout="constrained")
    if kind == "bars":
        _bars(picture.subplots(), results, last)
    elif kind == "columns":
        metrics = columns[:2] or [last]
        panels = picture.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
        for axes, metric in zip(panels, metrics, strict=True):
            _bars(axes, results, metric)
    elif optima:
        left, right = picture.subplots(1, 2, sharey=True)
        _by_attempt(left, [result for result in results if not result.arm.condition])
        for name, passes, style in (("best", optima.best, "k--"), ("myopic", optima.myopic, "k:")):
            left.plot(range(1, len(passes) + 1), 100 * passes, style, label=f"{name} optimum")
        exploration.draw(right, results, optima)
        left.set_ylim(0, 103)
    elif kind == "conditions":
        for axes, metric in zip(
            picture.subplots(1, 2), (f"{results[0].headline}@1", last), strict=True
        ):
            _by_condition(axes, results, metric)
    else:
        has_curves = any(len(rows) > 1 for result in results for rows in result.curves.values())
        panels = picture.subplots(1, 2 if has_curves else 1, sharey=True, squeeze=False)[0]
        _by_attempt(panels[0], results)
        if has_curves:
            _by_step(panels[1], results, last)
    handles, labels = picture.axes[0].get_legend_handles_labels()
    if handles:
        picture.legend(handles, labels, loc="outside right center", frameon=False)
    for axes in picture.axes:
        axes.grid(alpha=0.3)
        axes.set_axisbelow(True)
        # Many bands on top of each other would hide the lines, so they get fainter.
        bands = [band for band in axes.collections if isinstance(band, PolyCollection)]
        for band in bands:
            band.set_alpha(min(0.2, 0.8 / len(bands)))
    return picture


def point(rows: Sequence[dict[str, Any]], metric: str) -> tuple[float, float, float]:
    """Returns the mean of a metric over the seeds, and the low and high ends of its band.

    `rows` has one evaluation for each seed.
    """
    key = f"eval/{metric}"
    values = [row[key] for row in rows if row.get(key) is not None] or [np.nan]
    low, high = min(values), max(values)
    if len(rows) == 1:
        interval_low = rows[0].get(key.replace("@", "_low@"))
        interval_high = rows[0].get(key.replace("@", "_high@"))
        if interval_low is not None:
            low = interval_low
        if interval_high is not None:
            high = interval_high
    return float(np.mean(values)), low, high


def _literal(text: str) -> str:
    """Escapes each $, because Matplotlib reads the text between two of them as a formula."""
    return printable(text).replace("$", r"\$")


def _line(axes: Any, x: Sequence, points: Sequence[tuple], result: Result, number: int) -> None:
    """Plots values of `point` as a line with a band. `number` picks the colour."""
    scale = 100 if is_share(result.last) else 1
    mean, low, high = scale * np.array(points).T
    if result.arm.scripted:
        style = "o:"
    elif number < 10:
        style = "o-"
    else:  # Matplotlib's colours repeat after ten.
        style = "o--"
    label = _literal(result.arm.agent if isinstance(x[0], str) else result.label)
    axes.plot(x, mean, style, color=f"C{number}", markersize=3, label=label)
    axes.fill_between(x, low, high, color=f"C{number}", linewidth=0)


def _label(axes: Any, metric: str) -> None:
    """Names the vertical axis. That of a share is in percent, and starts at 0."""
    if is_share(metric):
        axes.set(ylabel=f"{metric}, %")
        axes.autoscale()
        axes.set_ylim(bottom=0)
    else:
        axes.set(ylabel=metric)


def _by_attempt(axes: Any, results: Sequence[Result]) -> None:
    """Plots each arm's final headline over k."""
    for number, result in enumerate(results):
        ks = range(1, result.attempts + 1)
        _line(
            axes, ks, [point(result.finals, f"{result.headline}@{k}") for k in ks], result, number
        )
    axes.set(xlabel="attempts k")
    _label(axes, f"{results[0].headline}@k")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _by_step(axes: Any, results: Sequence[Result], metric: str) -> None:
    """Plots each arm's metric over the training steps at which all of its seeds have a value.

    A scripted player does not train, so it gets a horizontal line.
    """
    for number, result in enumerate(results):
        rows_by_step: dict[int, list[dict[str, Any]]] = {}
        for curve in result.curves.values():
            for row in curve:
                if row.get(f"eval/{metric}") is not None:
                    rows_by_step.setdefault(row.get("step", 0), []).append(row)
        seeds = len(result.curves)
        steps = sorted(step for step, rows in rows_by_step.items() if len(rows) == seeds)
        if len(steps) > 1:
            points = [point(rows_by_step[step], metric) for step in steps]
            _line(axes, steps, points, result, number)
        elif result.arm.scripted and result.values(metric):
            scale = 100 if is_share(metric) else 1
            axes.axhline(scale * result.values(metric)[0], color=f"C{number}", linestyle=":")
    axes.set(xlabel="training step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _label(axes, metric)


def _by_condition(axes: Any, results: Sequence[Result], metric: str) -> None:
    """Plots each agent's final metric over the conditions of its arms."""
    for number, agent in enumerate(dict.fromkeys(result.arm.agent for result in results)):
        agent_results = [result for result in results if result.arm.agent == agent]
        points = [point(result.finals, metric) for result in agent_results]
        conditions = [_literal(result.arm.condition) for result in agent_results]
        _line(axes, conditions, points, agent_results[0], number)
    _label(axes, metric)


def _bars(axes: Any, results: Sequence[Result], metric: str) -> None:
    """Draws a bar for each arm's final metric, with whiskers for the range of its seeds."""
    if is_share(metric):
        scale, unit = 100, ", %"
    elif metric == "diversity":
        scale, unit = 1, ", bits"
    else:
        scale, unit = 1, ""
    agents = list(dict.fromkeys(result.arm.agent for result in results))
    for place, result in enumerate(results):
        values = scale * np.array(result.values(metric))
        if len(values) == 0:
            continue
        mean = values.mean()
        colour = f"C{agents.index(result.arm.agent)}"
        whiskers = np.maximum([[mean - values.min()], [values.max() - mean]], 0)
        axes.barh(-place, mean, xerr=whiskers if len(values) > 1 else None, color=colour)
    axes.set_yticks(-np.arange(len(results)), [_literal(result.label) for result in results])
    axes.set(xlabel=f"{metric.replace('_', ' ')}{unit}")
