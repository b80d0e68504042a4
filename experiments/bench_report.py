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

STEPS = 10_000
EVAL_EVERY = 10
TRIALS_EVERY = 100
REPEATS = 5
OFFLINE = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]


def lengthened(source: Workdir, folder: Path) -> Workdir:
    """Writes a run of `STEPS` steps to `folder`, and returns its workdir.

    The run repeats the last metrics of `source`, with noise, and its last trials.
    """
    last_row = source.rows()[-1]
    eval_row = {name: value for name, value in last_row.items() if value}
    train_row = {name: value for name, value in eval_row.items() if "eval" not in name}
    rng = random.Random(0)
    trials = source.transcripts(source.trial_steps()[-1])
    run = Workdir(folder)
    with run.claim(source.config(), {}):
        lines = []
        for step in range(STEPS + 1):
            template = eval_row if step % EVAL_EVERY == 0 else train_row
            row = {name: value * rng.uniform(0.5, 1) for name, value in template.items()}
            lines.append(json.dumps(row | {"step": step}) + "\n")
            if step % TRIALS_EVERY == 0:
                copies = [dataclasses.replace(trial, train_step=step) for trial in trials]
                run.write_trials(step, "eval", copies)
        run.write(run.path / "metrics.jsonl", "".join(lines))
    return run


def main(workdir: str) -> None:
    """Prints the size of the long run's report, and the seconds to write it and to show it."""
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        run = lengthened(Workdir(workdir), Path(folder, "run"))
        start = time.perf_counter()
        file = lamer_jax.report(run.path, Path(folder, "report.html"))
        print(f"{file.stat().st_size / 1e6:.1f} MB, written in {time.perf_counter() - start:.1f} s")
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        for view, selector in (("curves", ".picture svg"), ("trials", "#trial .step")):
            seconds = []
            for _ in range(REPEATS):
                with browser.new_page() as page:
                    start = time.perf_counter()
                    page.goto(f"{file.as_uri()}#view={view}")
                    page.wait_for_selector(selector, state="attached")
                    seconds.append(time.perf_counter() - start)
            print(f"The first of its {view} shows after {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
