"""Times the compilation in a sweep, and the cost of saving the trials of an evaluation.

Usage: python experiments/bench_study.py
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import lamer_jax
from lamer_jax import console
from lamer_jax.algorithm import sharing

SHORT = {"train.steps": 5, "eval.tasks": 256, "cluster.compilation_cache": None}
GRID = {"optim.learning_rate": [3e-4, 1e-3], "credit.gamma_traj": [0.3, 0.6]}
REPEATS = 7


def compiling(work: Callable[[], Any]) -> float:
    """Runs `work`, and returns the seconds in which JAX traces, lowers or compiles.

    One trace may contain others, so overlapping spans count once.
    """
    spans: list[tuple[float, float]] = []

    def note(event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    sharing.forget()
    jax.clear_caches()
    jax.monitoring.register_event_time_span_listener(note)
    with console.output_diverted():
        work()
    total = 0.0
    counted_until = 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, counted_until), 0)
        counted_until = max(counted_until, end)
    return total


def seconds(work: Callable[[], Any]) -> float:
    """Runs `work`, and returns how many seconds it took."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(folder: Path) -> None:
    """Prints both measurements. The runs and the trials are written to `folder`."""

    def study(name: str, **options: Any) -> float:
        options |= {"overrides": SHORT, "out": folder / name}
        return compiling(lambda: lamer_jax.study(config="minesweeper_tiny", **options))

    sweep = study("sweep", vary=GRID, seeds=[0, 1, 2])
    one = study("one", seeds=[0])
    print(f"Compiling: 12 runs {sweep:.1f} s, one run {one:.1f} s, {sweep / one:.2f} times")

    out = folder / "trials.parquet"
    plain_seconds, kept_seconds = [], []
    with lamer_jax.Run("minesweeper_tiny", progress=False) as run:
        run.evaluate(out=out)  # This call compiles, so it is not timed.
        for _ in range(REPEATS):
            plain_seconds.append(seconds(run.evaluate))
            out.unlink()
            kept_seconds.append(seconds(lambda: run.evaluate(out=out)))
    plain = statistics.median(plain_seconds)
    kept = statistics.median(kept_seconds)
    print(f"2,048 trials: {plain:.2f} s, and kept {kept:.2f} s, {kept / plain - 1:+.0%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
