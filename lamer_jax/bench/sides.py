"""Runs each side of a comparison in a process of its own. They share no memory or threads."""

import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

from lamer_jax.errors import LamerError


class NoBaseline(LamerError):
    """PyTorch cannot use the device that our side has used."""


def run(side: str, module: str, folder: Path) -> None:
    """Runs a module of this package in a new process, and raises if that process fails.

    The module finds its task in `folder`. `side` is what the messages call it.
    """
    print(f"Timing {side}.", file=sys.stderr, flush=True)
    command = [sys.executable, "-m", f"lamer_jax.bench.{module}", str(folder)]
    status = subprocess.run(command).returncode
    if status == -9:  # SIGKILL
        raise LamerError(f"Timing {side} was killed, perhaps for its memory. Use fewer --layers.")
    if status:
        raise LamerError(f"Timing {side} ended with status {status}; see above.")


def baseline(folder: Path, ours: dict[str, Any]) -> dict[str, Any]:
    """Times PyTorch on the step that our side has left in `folder`, and returns its figures."""
    (folder / "ours.json").write_text(json.dumps(ours))
    run("the baseline", "torch_baseline", folder)
    theirs = json.loads((folder / "baseline.json").read_text())
    if "unable" in theirs:
        raise NoBaseline(f"{theirs['unable']}. Install a build that can, or use --against=none.")
    check_agreement(ours, theirs)
    return theirs


def check_agreement(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    """Raises unless both sides have computed the same step, within their dtype's tolerance.

    Otherwise the ratio of their times would mean nothing.
    """
    tolerance = 2e-3 if ours["dtype"] == "float32" else 0.1
    pairs = {name: (ours[name], theirs[name]) for name in ("reply_tokens", "loss", "grad_norm")}
    pairs["log-probabilities"] = (0, theirs["gap_to_ours"])
    for name, (a, b) in pairs.items():
        if not math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance / 2):
            raise LamerError(
                f"The sides differ in {name} ({a:g} and {b:g}), so their times do not compare. "
                "A large optim.learning_rate magnifies rounding; otherwise this is an error."
            )
