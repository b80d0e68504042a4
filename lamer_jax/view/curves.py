"""Draws a few static charts for a notebook's cell, where no script runs."""

import io
from collections.abc import Iterator

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lamer_jax.view.headline import headline
from lamer_jax.view.pages import data_url
from lamer_jax.view.runs import Arm
from lamer_jax.view.series import series_of


def charts(arm: Arm) -> Iterator[tuple[str, str]]:
    """Yields the name and the SVG chart, as a data URL, of each main metric that has a point."""
    attempts = arm.settings["trial.attempts"]
    series = series_of(arm)
    scores = [
        f"{section}/{headline(series, section)}@{k}"
        for section in ("eval", "train")
        for k in (attempts, 1)
    ]
    if arm.settings["trial.schedule"] != "until_win":
        scores.append(f"train/success@{attempts}")
    for metric in dict.fromkeys([*scores, "train/reward", "train/entropy"]):
        if metric not in series or not len(series[metric].steps):
            continue
        steps, (line, *band) = series[metric]
        figure = Figure(figsize=(4, 2.4))
        axes = figure.add_axes((0.16, 0.19, 0.8, 0.73), xlabel="step")
        axes.plot(steps, line, marker="o" if len(steps) < 20 else None, markersize=3)
        if band:
            axes.fill_between(steps, *band, alpha=0.2, linewidth=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        yield metric, data_url("svg+xml", svg.getvalue())
