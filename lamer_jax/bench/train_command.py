"""The command `lamer bench train`. It leaves the device to the processes that it starts."""

import importlib.util
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from lamer_jax.bench import sides, step_report, train_report, workload
from lamer_jax.config.flags import flag_names, parse_flags
from lamer_jax.errors import LamerError


def run(args: Sequence[str]) -> None:
    """Times our side and then the baseline, each in its own process, and prints the figures."""
    start = time.perf_counter()
    options, overrides = _parse(args)
    all_layers = _all_layers(options.model, options.layers)
    result = {
        "model": options.model,
        "layers": options.layers or all_layers,
        "all_layers": all_layers,
        "overrides": overrides,
        "error": None,
        "baseline": None,
        "speedup": None,
        "speedup_without_old_pass": None,
    }
    out = sys.stderr if options.json else sys.stdout
    with tempfile.TemporaryDirectory(prefix="lamer-bench-") as name:
        folder = Path(name)
        (folder / "result.json").write_text(json.dumps(result))
        (folder / "options.json").write_text(json.dumps({"to_stderr": options.json}))
        try:
            try:
                sides.run("lamer-jax", "train", folder)
            finally:
                result = json.loads((folder / "result.json").read_text())
            if result["error"] is None:
                result |= _baseline(folder, result["step"], options.against)
                print(train_report.baseline(result), file=out)
        except LamerError as error:
            result["error"] = str(error)
    result["seconds_in_all"] = time.perf_counter() - start
    if result["error"] is None:
        print(train_report.line("in all", f"{result['seconds_in_all']:.0f} s"), file=out)
    if options.json:  # Also after a failure, with what has been measured until then.
        print(json.dumps(result))
    if result["error"]:
        raise LamerError(result["error"])


def _parse(args: Sequence[str]) -> tuple[flags.FlagValues, dict[str, Any]]:
    """Returns the flags, and the config overrides among them."""
    options = flags.FlagValues()
    flags.DEFINE_integer("layers", None, "Keep only so many layers.", flag_values=options)
    flags.DEFINE_enum("against", "torch", ["torch", "none"], "The baseline.", flag_values=options)
    flags.DEFINE_bool("json", False, "Print one object.", flag_values=options)
    names = [name for name in flag_names(args) if name.startswith("config.")]
    help_by_flag = {"model": f"One of {', '.join(workload.MODELS)}."} | dict.fromkeys(names, "")
    parse_flags(args, options, help_by_flag)
    overrides = {name.removeprefix("config."): options[name].value for name in names}
    for key in overrides:
        if key not in workload.KEYS:
            raise LamerError(
                f"The benchmark cannot vary {key}. Choose from {', '.join(workload.KEYS)}."
            )
    # Which workload applies depends on the device. What suits neither is refused at once.
    workloads = (workload.ACCELERATOR, workload.CPU)
    errors = []
    for candidate in workloads:
        try:
            candidate.config(overrides)
        except LamerError as error:
            errors.append(error)
    if len(errors) == len(workloads):
        raise errors[0]
    return options, overrides


def _all_layers(model: str | None, layers: int | None) -> int:
    """Checks `--model` and `--layers`, and returns how many layers the whole model has."""
    if model not in workload.MODELS:
        cause = "Give --model" if model is None else f"Unknown --model {model!r}"
        raise LamerError(f"{cause}. Choose from {', '.join(workload.MODELS)}.")
    from lamer_jax.algorithm.models import known_shapes  # JAX is slow to import.

    all_layers = known_shapes()[workload.MODELS[model]].layers
    if layers is not None and not 1 <= layers <= all_layers:
        raise LamerError(f"--layers is {layers}: for {model}, use 1 to {all_layers}.")
    return all_layers


def _baseline(folder: Path, ours: dict[str, Any], against: str) -> dict[str, Any]:
    """Returns the baseline's figures and our speedups, or the reason why there is no baseline."""
    if against == "none":
        return {"no_baseline": "--against is none."}
    if importlib.util.find_spec("torch") is None:
        return {"no_baseline": "torch is not installed."}
    try:
        baseline = sides.baseline(folder, ours)
    except sides.NoBaseline as reason:
        return {"no_baseline": str(reason)}
    return {"baseline": baseline} | step_report.speedups(ours, baseline)
