"""A few still charts, for a notebook's cell, where no script runs."""

import io
from collections.abc import Iterator

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lamer_jax.view.pages import data_url
from lamer_jax.view.runs import Arm
from lamer_jax.view.series import series_of


def charts(arm: Arm) -> Iterator[tuple[str, str]]:
    """The metric and the URL of each that has a point."""
    last, found = arm.settings["trial.attempts"], series_of(arm)
    scores = (f"{section}/pass@{k}" for section in ("eval", "train") for k in (last, 1))
    for metric in dict.fromkeys([*scores, "train/reward", "train/entropy"]):
        if metric not in found or not len(found[metric].steps):
            continue
        steps, (line, *band) = found[metric]
        figure = Figure(figsize=(4, 2.4))
        axes = figure.add_axes((0.16, 0.19, 0.8, 0.73), xlabel="step")
        axes.plot(steps, line, marker="o" if len(steps) < 20 else None, markersize=3)
        if band:
            axes.fill_between(steps, *band, alpha=0.2, linewidth=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        yield metric, data_url("svg+xml", svg.getvalue())
