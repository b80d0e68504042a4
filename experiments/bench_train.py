"""Times a training step beside a PyTorch host loop. docs/performance.md gives the method.

usage: python experiments/bench_train.py [--case=window|history|long] [--against=torch|rl|none]
           [--layers=N] [--repeats=N] [--json] [--profile=DIR] [--config.KEY=VALUE ...]
"""

import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from absl import flags

from lamer_jax import Config, LamerError, load_config
from lamer_jax.bench import sides, step_report
from lamer_jax.bench.short_model import write_first_layers
from lamer_jax.cli.script import run_script
from lamer_jax.config.files import to_yaml
from lamer_jax.config.flags import flag_names, parse_flags
from lamer_jax.config.overrides import with_overrides

_PRESET = "minesweeper_smol"
_COMMON = {
    "prompt.history_window": 2,
    "prompt.memory_window": 2,
    "prompt.reflect_window": None,
    "reply.reasoning": False,
    "train.tasks": 4,
    "train.trials_per_task": 8,
    "train.minibatch_trials": 8,
    "train.microbatch_tokens": 4096,
    "rollout.lanes": 16,
    "optim.learning_rate": 1e-6,
}
_LONG = {"reply.reasoning": True, "reply.max_tokens": 1024, "reply.reflection_tokens": 1024}
# Each case's settings, and the mean length of its replies if that is drawn.
_CASES: dict[str, tuple[dict[str, Any], int | None]] = {
    "window": ({}, None),
    "history": ({"prompt.history_window": 7}, None),
    "long": (_LONG | {"rollout.lanes": 4, "train.tasks": 2}, 200),
}
# Prefixes of the keys that may not be overridden, because the baseline or the method cannot follow.
_FIXED = ("model.lora.", "model.scratch.", "sampling.top_", "mesh.", "method", "loss.kl_weight")


def main(args: list[str]) -> None:
    """Times one case on our side and on the side that `--against` names, and prints the figures."""
    options, overrides = _parse(args)
    settings, mean_reply = _CASES[options.case]
    config = load_config(_PRESET, _COMMON | settings | overrides)
    if config.model.from_scratch or (mean_reply and config.reply.longest < 64):
        raise LamerError("The benchmark needs a pretrained model, and for long replies 64 tokens.")
    if config.credit.estimator == "ppo":
        raise LamerError("The benchmark has no value head. Use another credit.estimator.")
    if options.against == "torch" and importlib.util.find_spec("torch") is None:
        raise LamerError('The baseline needs torch: pip install ".[reference]", or --against=none.')

    with tempfile.TemporaryDirectory(prefix="lamer-bench-") as name:
        folder = Path(name)
        result: dict[str, Any] = {"case": options.case, "model": config.model.name}
        result["layers"] = write_first_layers(config.model.name, options.layers, folder / "model")
        config = with_overrides(config, {"model.name": str(folder / "model")})
        timing = {"mean_reply": mean_reply, "repeats": options.repeats, "profile": None}
        result["ours"] = _ours(folder, config, timing | {"profile": options.profile})
        if options.against == "torch":
            result["baseline"] = sides.baseline(folder, result["ours"])
        elif options.against == "rl":
            result["rl"] = _ours(folder, config, timing, config.credit.estimator)
    result = step_report.completed(result)
    print(step_report.table(result), file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps(result))


def _parse(args: list[str]) -> tuple[flags.FlagValues, dict[str, Any]]:
    """Returns the flags, and the config overrides among them."""
    options = flags.FlagValues()
    flags.DEFINE_enum("case", "window", list(_CASES), "", flag_values=options)
    flags.DEFINE_enum("against", "torch", ["torch", "rl", "none"], "", flag_values=options)
    flags.DEFINE_integer("layers", 4, "", lower_bound=1, flag_values=options)
    flags.DEFINE_integer("repeats", 2, "", lower_bound=1, flag_values=options)
    flags.DEFINE_bool("json", False, "", flag_values=options)
    names = [name for name in flag_names(args) if name.startswith("config.")]
    parse_flags(args, options, dict.fromkeys(["profile", *names], ""), command="bench_train.py")
    overrides = {name.removeprefix("config."): options[name].value for name in names}
    for key in overrides:
        if key.startswith(_FIXED):
            raise LamerError(f"The benchmark cannot vary {key}. Remove it.")
    return options, overrides


def _ours(
    folder: Path, config: Config, timing: dict[str, Any], method: str = "lamer"
) -> dict[str, Any]:
    """Times our training step with `method` in its own process, and returns its figures."""
    (folder / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
    (folder / "options.json").write_text(json.dumps(timing | {"method": method}))
    sides.run(f"lamer-jax with {method}", "step", folder)
    return json.loads((folder / "ours.json").read_text())


if __name__ == "__main__":
    run_script(main, __doc__)
