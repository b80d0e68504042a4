"""Shows the measurements of `lamer bench env` as a table, as ratios and as a plot."""

import itertools
from pathlib import Path
from typing import Any

from lamer_jax.bench.cases import COMPARISONS, OURS, WORKS

Row = dict[str, Any]  # game, library, work, devices, batch, and the fields of a `Timing`

_LINE = "{:<12} {:<12} {:<10} {:>7} {:>9} {:>14} {:>10} {:>11}"
HEADING = _LINE.format(
    "game", "library", "work", "devices", "batch", "per second", "compile s", "memory MiB"
)


def line(row: Row) -> str:
    """Formats one measurement as a line of the table under `HEADING`."""
    seconds, memory = row["compile_seconds"], row["memory_bytes"]
    return _LINE.format(
        *(row[name] for name in ("game", "library", "work", "devices")),
        f"{row['batch']:,}",
        f"{row['per_second']:,.0f}",
        "-" if seconds is None else f"{seconds:.2f}",
        "-" if memory is None else f"{memory / 2**20:.2f}",
    )


def ratios(rows: list[Row]) -> list[Row]:
    """Returns our rate over the peer's, for each comparison that has both measurements.

    Both sides use the same number of devices, and each uses its own best batch size.
    """
    best: dict[tuple, float] = {}
    for row in rows:
        key = row["game"], row["library"], row["work"], row["devices"]
        best[key] = max(best.get(key, 0), row["per_second"])
    comparisons = []
    for devices in sorted({row["devices"] for row in rows}):
        for game, work, peer_game, peer in COMPARISONS:
            our_rate = best.get((game, OURS, work, devices))
            peer_rate = best.get((peer_game, peer, work, devices))
            if our_rate and peer_rate:
                names = {"game": game, "work": work, "devices": devices}
                rates = {
                    "per_second": our_rate,
                    "peer_per_second": peer_rate,
                    "ratio": our_rate / peer_rate,
                }
                comparisons.append(names | {"peer": peer, "peer_game": peer_game} | rates)
    return comparisons


def ratio_line(ratio: Row) -> str:
    """Formats one entry of `ratios` as a line."""
    return (
        "{game} {work} on {devices} device(s): {ratio:,.1f}x {peer} {peer_game} "
        "({per_second:,.0f} against {peer_per_second:,.0f} a second)"
    ).format(**ratio)


def plot(rows: list[Row], title: str, path: Path) -> None:
    """Plots the rate of each kind of work against the batch size, and saves it to `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4.2), layout="constrained")
    colours = {game: f"C{i}" for i, game in enumerate(dict.fromkeys(r["game"] for r in rows))}
    markers = dict(zip(sorted({row["devices"] for row in rows}), itertools.cycle("os^Dv")))
    legend = {}
    for axes, work in zip(figure.subplots(1, len(WORKS)), WORKS, strict=True):
        curves: dict[tuple, list[tuple[int, float]]] = {}
        for row in rows:
            if row["work"] == work:
                key = row["game"], row["library"], row["devices"]
                curves.setdefault(key, []).append((row["batch"], row["per_second"]))
        for (game, library, devices), points in curves.items():
            label = f"{game}, {library}"
            if len(markers) > 1:
                label += f", {devices} device(s)"
            style = markers[devices] + ("-" if library == OURS else "--")
            xy = zip(*sorted(points), strict=True)
            (curve,) = axes.loglog(*xy, style, color=colours[game], markersize=4)
            legend[label] = curve
        unit = "steps with automatic resets," if work == "auto-reset" else work
        axes.set(xlabel="games in a batch", ylabel=f"{unit} per second")
        batches = sorted({row["batch"] for row in rows if row["work"] == work})
        axes.set_xticks(batches, [f"{batch:,}" for batch in batches])
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    figure.legend(legend.values(), legend.keys(), loc="outside right center", frameon=False)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=110)
