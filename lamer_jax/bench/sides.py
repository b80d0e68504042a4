"""Runs each side of a comparison in a process of its own, and checks that their work is equal."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from lamer_jax.errors import LamerError

Figures = dict[str, Any]
# No side reports its use, logs online or finds compiled programs on disk.
_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_MODE": "disabled",
    "TRL_EXPERIMENTAL_SILENCE": "1",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
}
# PyTorch allocates each large tensor anew. This has glibc keep the memory, which saves page faults.
_KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def run(
    task: str, script: str, folder: Path, python: str = sys.executable, online: bool = False
) -> int:
    """Runs a script of this package in `folder`, and returns its process's peak memory in bytes.

    `task` is what the messages call the script's work. Unless it is `online`, the script cannot
    reach the Hugging Face hub. Raises a `LamerError` if the process fails.
    """
    print(f"{task}.", file=sys.stderr, flush=True)
    environment = os.environ | _ENVIRONMENT
    if script == "trl_side":
        environment = _KEEP_MEMORY | environment
    if not online:
        environment["HF_HUB_OFFLINE"] = "1"
    # TRL would use one GPU of several, and the others all of them.
    environment["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    root = Path(__file__).parents[2]
    if (root / "setup.cfg").exists():  # Time this checkout, even if another one is installed.
        paths = [str(root), os.getenv("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # With -P, the script's neighbours cannot hide a package of the same name.
    command = [python, "-P", str(Path(__file__).with_name(f"{script}.py"))]
    with subprocess.Popen(command, cwd=folder, env=environment) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode == -9:  # SIGKILL
        raise LamerError(
            f"{task} was killed, perhaps because it ran out of memory. Use fewer --layers."
        )
    if process.returncode:
        raise LamerError(f"{task} ended with status {process.returncode}. See its output above.")
    return usage.ru_maxrss if sys.platform == "darwin" else 1024 * usage.ru_maxrss


def measure(task: str, script: str, folder: Path, python: str = sys.executable) -> Figures:
    """Runs a side's script, and returns its figures with times from the start of its process."""
    start = time.time()
    process_bytes = run(task, script, folder, python)
    figures = json.loads((folder / "figures.json").read_text())
    ends = [step.pop("end") - start for step in figures["steps"]]
    figures["peak_bytes"] = figures["peak_bytes"] or process_bytes  # A peer on a CPU gives none.
    return figures | times(ends)


def times(ends: list[float]) -> Figures:
    """Returns the times that are compared, given the seconds at which each step has ended."""
    return {
        "step_ends": ends,
        "step_seconds": statistics.median(b - a for a, b in itertools.pairwise(ends)),
        "first_step_seconds": ends[0],
        "two_steps_seconds": ends[1],
    }


def check_same_work(ours: Figures, theirs: Figures, peer: str, same_prompts: bool) -> None:
    """Raises a `LamerError` unless a peer has done our work, as the ratios would mean nothing."""
    pairs = {name: (ours[name], theirs[name]) for name in ("trained_weights", "devices")}
    pairs["steps"] = len(ours["steps"]), len(theirs["steps"])
    counts = ["replies", "reply_tokens", "updates"]
    if same_prompts:
        counts.append("prompt_tokens")
    for number, (a, b) in enumerate(zip(ours["steps"], theirs["steps"], strict=False), 1):
        pairs |= {f"{name} of step {number}": (a[name], b[name]) for name in counts}
    for name, (a, b) in pairs.items():
        # A token or two may be miscounted, where a model has sampled a peer's padding token.
        if abs(a - b) > 0.001 * a:
            raise LamerError(
                f"The sides differ in {name.replace('_', ' ')}: lamer-jax has {a:,} and {peer} has "
                f"{b:,}, so their times are not comparable. Leave {peer} out of --against, and "
                "report this output."
            )
