"""The command `lamer bench train`. It leaves the device to the processes that it starts."""

import functools
import importlib.util
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from lamer_jax.bench import sides, train_cases, train_report, workload
from lamer_jax.bench.comparison import Comparison
from lamer_jax.config import Config
from lamer_jax.config.flags import flag_names, parse_flags
from lamer_jax.errors import LamerError

_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TRL = ("trl", "peft", "torch")
# The packages that each peer needs, and how to get them.
_PEERS = {
    "trl": (_TRL, 'Run pip install ".[trl]"'),
    "trl-chat": (_TRL, 'Run pip install ".[trl]"'),
    "trl-vllm": ((*_TRL, "vllm"), 'Run pip install ".[trl]" "trl[vllm]"'),
    "tunix": (("tunix",), 'Install ".[tunix]" in another environment, and give --tunix-python'),
}
_HELP = {
    "model": (
        "The model to train, as a name on the Hugging Face hub or a folder. The default is "
        f"{_SMOL}. The names {', '.join(workload.MODELS)} stand for models with random weights, "
        "which need no network. With one of those, the command first checks the machine's "
        "attention kernels."
    ),
    "against": (
        f"The other trainers to compare with, separated by commas. Choose from {','.join(_PEERS)}, "
        "or give none. The default is all that are installed, except trl-vllm."
    ),
    "case": (
        "The workloads to time, separated by commas. The default is both of "
        f"{','.join(train_cases.CASES)}."
    ),
    "size": (
        "The size of each workload: small or large. The default is small on a CPU and large "
        "elsewhere."
    ),
    "tunix_python": "The Python interpreter of a virtual environment in which Tunix is installed.",
}


def run(args: Sequence[str]) -> None:
    """Checks the machine if the model has random weights, and then compares the trainers."""
    start = time.perf_counter()
    comparison, as_json = _parse(args)
    out = sys.stderr if as_json else sys.stdout
    result: dict[str, Any] = {"model": comparison.model, "overrides": comparison.overrides}
    result |= {"error": None, "cases": {}}
    with tempfile.TemporaryDirectory(prefix="lamer-bench-") as name:
        try:
            if comparison.model in workload.MODELS:
                _check_machine(result, comparison.layers, Path(name), as_json)
            if comparison.cases:
                for case in comparison.run(Path(name)):
                    result["cases"][case["case"]] = case
                    print(train_report.comparison(case), file=out, flush=True)
            failures = [text for case in result["cases"].values() for text in case["failures"]]
            result["error"] = " ".join(failures) or None
        except LamerError as error:
            result["error"] = str(error)
    result["seconds_in_all"] = time.perf_counter() - start
    if not result["error"]:
        print(train_report.line("in all", f"{result['seconds_in_all']:.0f} s"), file=out)
    if as_json:  # Also after a failure, with what has been measured until then.
        print(json.dumps(result))
    if result["error"]:
        raise LamerError(result["error"])


def _check_machine(result: dict[str, Any], layers: int | None, folder: Path, as_json: bool) -> None:
    """Checks and times the device, and adds the figures to `result`, even after a failure."""
    all_layers = _all_layers(result["model"])
    result |= {"layers": layers or all_layers, "all_layers": all_layers}
    (folder / "result.json").write_text(json.dumps(result))
    (folder / "options.json").write_text(json.dumps({"to_stderr": as_json}))
    try:
        sides.run("Checking the machine", "train", folder)
    finally:
        result |= json.loads((folder / "result.json").read_text())
    if result["error"]:
        raise LamerError(result["error"])


def _parse(args: Sequence[str]) -> tuple[Comparison, bool]:
    """Returns the comparison that the flags ask for, and whether they ask for JSON."""
    options = flags.FlagValues()
    for name, default, least, meaning in (
        ("layers", None, None, "Use only this many of the model's layers, instead of all."),
        ("steps", 2, 2, "The number of steps to run. The median of all but the first is reported."),
        ("peer_microbatch", None, 1, "Roughly how many tokens another trainer's microbatch holds."),
    ):
        flags.DEFINE_integer(name, default, meaning, lower_bound=least, flag_values=options)
    flags.DEFINE_bool(
        "json",
        False,
        "Print the results as one JSON object, and send the tables to standard error.",
        flag_values=options,
    )
    names = [name for name in flag_names(args) if name.startswith("config.")]
    parse_flags(args, options, _HELP | dict.fromkeys(names, ""))
    overrides = {name.removeprefix("config."): options[name].value for name in names}

    model = _model(options.model or _SMOL, options.layers)
    tunix_python = options.tunix_python and _interpreter(options.tunix_python)
    peers = _peers(options.against, tunix_python)
    cases = _choices("case", options.case, list(train_cases.CASES))
    if model in workload.MODELS and not peers and not options.case:
        cases = []  # The check of the machine has timed our side already.
    if options.size not in (None, *train_cases.SIZES):
        raise LamerError(f"Unknown --size {options.size!r}. Choose from small, large.")
    comparison = Comparison(
        model=model,
        layers=options.layers,
        cases=cases,
        peers=peers,
        size=options.size,
        steps=options.steps,
        overrides=overrides,
        peer_microbatch=options.peer_microbatch,
        tunix_python=tunix_python,
    )
    _check_overrides(comparison)
    if not peers and not options.against:
        print(
            f"No other trainer is installed. {_PEERS['trl'][1]} to compare with TRL.",
            file=sys.stderr,
        )
    return comparison, options.json


def _choices(flag: str, given: str | None, allowed: list[str]) -> list[str]:
    """Returns the names that a flag lists with commas, or without the flag all that are allowed."""
    chosen = allowed if given is None else list(dict.fromkeys(given.split(",")))
    for name in chosen:
        if name not in allowed:
            raise LamerError(f"Unknown --{flag} {name!r}. Choose from {', '.join(allowed)}.")
    return chosen


def _model(model: str, layers: int | None) -> str:
    """Checks `--model` and `--layers`, and returns the model, with a folder's path in full."""
    if model in workload.MODELS:
        if layers is not None and not 1 <= layers <= _all_layers(model):
            raise LamerError(f"--layers is {layers}: for {model}, use 1 to {_all_layers(model)}.")
        return model
    if layers is not None and layers < 1:
        raise LamerError(f"--layers is {layers}. Use 1 or more.")
    if os.path.isdir(model):
        return os.path.abspath(model)
    if "/" not in model:
        choices = ", ".join(workload.MODELS)
        raise LamerError(
            f"Unknown --model {model!r}. Give a name on the Hugging Face hub, a folder, or one of "
            f"{choices}."
        )
    return model


def _all_layers(model: str) -> int:
    """Returns how many layers one of `workload.MODELS` has."""
    from lamer_jax.algorithm.models import known_shapes  # JAX is slow to import.

    return known_shapes()[workload.MODELS[model]].layers


def _interpreter(python: str) -> str:
    """Returns the full path of `--tunix-python`, as the sides run in another folder."""
    found = shutil.which(os.path.expanduser(python))
    if found is None:
        raise LamerError(
            f"--tunix-python is {python}, but there is no program at that path. Give the "
            "bin/python of a virtual environment that has Tunix."
        )
    return os.path.abspath(found)


def _peers(against: str | None, tunix_python: str | None) -> list[str]:
    """Returns the peers that `--against` names, or without that flag all that are installed."""
    if against == "none":
        return []
    peers = []
    for peer in _choices("against", against, list(_PEERS)):
        if peer == "trl-vllm" and not against:  # It has never been run.
            continue
        packages, fix = _PEERS[peer]
        missing = [name for name in packages if importlib.util.find_spec(name) is None]
        if not missing or (peer == "tunix" and tunix_python):
            peers.append(peer)
        elif against:
            raise LamerError(f"--against={peer} needs {missing[0]}, which is not installed. {fix}.")
    return peers


def _check_overrides(comparison: Comparison) -> None:
    """Raises a `LamerError` for a `--config.KEY` that the benchmark or a peer cannot follow."""
    for key in comparison.overrides:
        if key not in workload.KEYS:
            raise LamerError(
                f"The benchmark cannot vary {key}. Choose from {', '.join(workload.KEYS)}."
            )
    if comparison.overrides.get("model.dtype") == "auto":
        raise LamerError(
            "model.dtype is auto, which the other trainers do not support. Use float32 or bfloat16."
        )
    if comparison.cases == ["questions"]:
        for key in comparison.overrides:
            if key.startswith(train_cases.TRIAL_KEYS):
                raise LamerError(f"{key} does nothing in --case=questions. Remove the key.")
    if comparison.model in workload.MODELS:
        _valid_configs(
            functools.partial(each.config, comparison.overrides)
            for each in (workload.ACCELERATOR, workload.CPU)
        )
    sizes = [comparison.size] if comparison.size else list(train_cases.SIZES)
    for case in comparison.cases:
        configs = _valid_configs(
            functools.partial(train_cases.case_config, case, size, comparison.overrides, Path())
            for size in sizes
        )
        one_update = any(each.train.minibatch_trials == each.train.trials for each in configs)
        if "tunix" in comparison.peers and not (one_update and configs[0].model.lora.rank):
            raise LamerError(
                "The benchmark runs Tunix only with LoRA and with one update in each step. Leave "
                "tunix out of --against, or remove your overrides of model.lora.rank and "
                "train.minibatch_trials."
            )


def _valid_configs(makers: Iterable[Callable[[], Config]]) -> list[Config]:
    """Returns the configs that can be made, or raises the first error if there is none.

    Which of them applies depends on the device, so only what suits none is refused at once.
    """
    configs, errors = [], []
    for make in makers:
        try:
            configs.append(make())
        except LamerError as error:
            errors.append(error)
    if not configs:
        raise errors[0]
    return configs
