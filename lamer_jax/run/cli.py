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
from lamer_jax.run.flag_parsing import flag_names, parse_flags
from lamer_jax.run.signals import Interrupted
from lamer_jax.run.workdir import Workdir

_USAGE = """\
usage: lamer train --config=NAME_OR_FILE [--workdir=DIR] [--config.KEY=VALUE ...]
       lamer eval --workdir=DIR [--step=N] [--config.KEY=VALUE ...]
       lamer eval --config=NAME_OR_FILE [--config.KEY=VALUE ...]
       lamer bench env [--games=NAMES] [--batch=SIZES] [--devices=COUNTS] [--levels=FILE]
                       [--seconds=S] [--nopeers] [--json] [--plot=FILE]

train  Trains, or resumes what the workdir holds. The default workdir is runs/NAME.
eval   Prints the held-out metrics of a checkpoint, or of a config's untrained model, as JSON.
bench  Measures the games' steps and resets per second, beside the peers that are installed.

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


def _bench(args: Sequence[str]) -> None:
    if not args or args[0] != "env":
        raise LamerError("Say what to measure: `lamer bench env`.")
    from lamer_jax.bench import command

    command.run(args[1:])


_COMMANDS = {"train": _train, "eval": _eval, "bench": _bench}


def _parse(
    args: Sequence[str], options: flags.FlagValues
) -> tuple[flags.FlagValues, dict[str, str]]:
    """Adds the flags of a run, and parses. Returns the flags and the overrides."""
    # The config's schema judges these keys, and can suggest the nearest.
    overridden = [name for name in flag_names(args) if name.startswith("config.")]
    names = ("config", "workdir", *overridden)
    parse_flags(args, options, names, "A setting is given as --config.KEY=VALUE; see")
    return options, {name.removeprefix("config."): getattr(options, name) for name in overridden}
