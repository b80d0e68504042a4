"""The size of a long run's report, and how long Chromium takes to show it.

python experiments/bench_report.py WORKDIR    # needs the extra `viewers`, and `chromium`

The workdir's steps are repeated, with noise, up to 10,000.
"""

import dataclasses
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import lamer_jax
from lamer_jax.storage.workdir import Workdir

STEPS, EVERY, REPEATS = 10_000, 10, 5
OFFLINE = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]


def lengthened(source: Workdir, folder: Path) -> Workdir:
    last, rng = source.rows()[-1], random.Random(0)
    trials = source.transcripts(source.trial_steps()[-1])
    with (run := Workdir(folder)).claim(source.config(), {}):
        lines = []
        for step in range(STEPS + 1):
            own = {k: v for k, v in last.items() if v and not (step % EVERY and "eval" in k)}
            row = {name: value * rng.uniform(0.5, 1) for name, value in own.items()}
            lines.append(json.dumps(row | {"step": step}) + "\n")
            if step % 100 == 0:
                run.write_trials(
                    step, "eval", [dataclasses.replace(t, train_step=step) for t in trials]
                )
        run.write(run.path / "metrics.jsonl", "".join(lines))
    return run


def main(workdir: str) -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        run, start = lengthened(Workdir(workdir), Path(folder, "run")), time.perf_counter()
        file = lamer_jax.report(run.path, Path(folder, "report.html"))
        print(f"{file.stat().st_size / 1e6:.1f} MB, written in {time.perf_counter() - start:.1f} s")
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        for view, shown in (("curves", "figure[data-ink]"), ("trials", "#trial .step")):
            seconds = []
            for _ in range(REPEATS):
                with browser.new_page() as page:
                    start = time.perf_counter()
                    page.goto(f"{file.as_uri()}#view={view}")
                    page.wait_for_selector(shown, state="attached")
                    seconds.append(time.perf_counter() - start)
            print(f"The first of its {view} shows after {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
