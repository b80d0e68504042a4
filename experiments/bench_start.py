"""Times how long a run takes to its first step, with an empty and with a full compilation cache.

Usage: python experiments/bench_start.py [PRESET [CHECKOUT]]

The default preset is minesweeper_tiny. CHECKOUT is the folder of another copy of this repository
to time instead of this one, such as a checkout of an earlier commit.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lamer_jax.cli.script import run_script
from lamer_jax.errors import LamerError


def seconds_to_first_step(preset: str, checkout: Path, cache: str) -> float:
    """Returns the time from the start of a new process until it has logged step 1."""
    variables = os.environ | {"PYTHONPATH": str(checkout)}
    variables.pop("JAX_COMPILATION_CACHE_DIR", None)
    with tempfile.TemporaryDirectory() as folder:
        workdir = Path(folder, "run")
        command = [sys.executable, "-m", "lamer_jax", "train", f"--config={preset}"]
        command += [f"--workdir={workdir}", f"--config.cluster.compilation_cache={cache}"]
        start = time.perf_counter()
        with subprocess.Popen(command, cwd=checkout, env=variables) as run:
            while not _has_trained(workdir / "metrics.jsonl"):
                if run.poll() is not None:
                    raise LamerError(f"The run of {preset} ended before its first step.")
                time.sleep(0.05)
            seconds = time.perf_counter() - start
            run.kill()
    return seconds


def _has_trained(metrics: Path) -> bool:
    if not metrics.exists():
        return False
    *whole_lines, _ = metrics.read_text().split("\n")
    return any(json.loads(line)["step"] >= 1 for line in whole_lines)


def main(args: list[str]) -> None:
    """Prints the seconds of a cold and of a warm start."""
    preset = args[0] if args else "minesweeper_tiny"
    checkout = Path(args[1]).resolve() if len(args) > 1 else Path(__file__).resolve().parents[1]
    with tempfile.TemporaryDirectory() as cache:
        cold = seconds_to_first_step(preset, checkout, cache)
        warm = seconds_to_first_step(preset, checkout, cache)
    print(f"\n{preset}: {cold:.1f} s cold, {warm:.1f} s warm")


if __name__ == "__main__":
    run_script(main, __doc__)
