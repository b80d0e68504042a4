"""The `lamer` command."""

import json
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

import lamer_jax
from lamer_jax.errors import LamerError
from lamer_jax.run.config_files import load_config, presets
from lamer_jax.run.signals import Interrupted
from lamer_jax.run.workdir import Workdir

_USAGE = """\
usage: lamer train --config=NAME_OR_FILE [--workdir=DIR] [--config.KEY=VALUE ...]
       lamer eval --workdir=DIR [--step=N] [--config.KEY=VALUE ...]
       lamer eval --config=NAME_OR_FILE [--config.KEY=VALUE ...]

train  Trains, or resumes what the workdir holds. The default workdir is runs/NAME.
eval   Prints the held-out metrics of a checkpoint, or of a config's untrained model, as JSON.

An override looks like --config.train.steps=50.
Presets: {presets}"""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    command, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if {command, *args} & {"--help", "-h"}:
            print(_USAGE.format(presets=", ".join(presets())))
        elif command in _COMMANDS:
            _COMMANDS[command](args)
        else:
            raise LamerError(f"Unknown command {command!r}. Choose from {', '.join(_COMMANDS)}.")
    except LamerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and the disk.", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print(str(stop) or "Interrupted.", file=sys.stderr)
        return 128 + (stop.number if isinstance(stop, Interrupted) else signal.SIGINT)
    return 0


def _train(args: Sequence[str]) -> None:
    options, overrides = _parse(args, flags.FlagValues())
    source = options.config
    if not source:
        raise LamerError(f"Give --config: a YAML file, or one of {', '.join(presets())}.")
    config = load_config(source, overrides)
    workdir = options.workdir or Path("runs", Path(source).stem)
    Workdir(workdir).check(config)  # `train` checks too, but only after importing JAX.
    lamer_jax.train(config, workdir)


def _eval(args: Sequence[str]) -> None:
    options = flags.FlagValues()
    flags.DEFINE_integer("step", None, "The checkpoint to evaluate.", flag_values=options)
    options, overrides = _parse(args, options)
    source = options.config
    if options.workdir:
        run = Workdir(options.workdir)
        run.config()
        source = source or run.config_file
    if not source:
        raise LamerError("Give --workdir to evaluate a run, or --config for an untrained model.")
    config = load_config(source, overrides)
    for key in overrides:
        if key.startswith("sampling."):
            raise LamerError(f"{key} is for training. Use {key.replace('sampling', 'eval')}.")
    print(json.dumps(lamer_jax.evaluate(config, options.workdir, options.step)))


_COMMANDS = {"train": _train, "eval": _eval}


def _parse(
    args: Sequence[str], options: flags.FlagValues
) -> tuple[flags.FlagValues, dict[str, str]]:
    """Adds the flags that every command has, and parses. Returns the flags and the overrides."""
    names = [arg[2:].partition("=")[0] for arg in args if arg.startswith("--")]
    for name in names:
        if names.count(name) > 1:
            raise LamerError(f"--{name} is given twice. Keep one.")
    # The config's schema judges these keys, and can suggest the nearest.
    overridden = [name for name in names if name.startswith("config.")]
    try:
        for name in ("config", "workdir", *overridden):
            flags.DEFINE_string(name, None, "See `lamer --help`.", flag_values=options)
        _, *extra = options(["lamer", *args])
    except flags.UnrecognizedFlagError as error:
        raise LamerError(
            f"Unknown flag --{error.flagname}. A setting is given as --config.KEY=VALUE; "
            "see `lamer --help`."
        ) from None
    except flags.Error as error:
        raise LamerError(f"{error}. See `lamer --help`.") from None
    if extra:
        raise LamerError(f"Unexpected argument {extra[0]!r}. Flags look like --config=NAME.")
    return options, {name.removeprefix("config."): getattr(options, name) for name in overridden}
