"""The `lamer` command."""

import importlib.metadata
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

import lamer_jax
from lamer_jax import console
from lamer_jax.cli.options import config_or_run, given_config, join, with_step
from lamer_jax.cli.quiet import hide_repeated_failures
from lamer_jax.config import keys
from lamer_jax.config.files import load_config, preset_text, presets, to_yaml
from lamer_jax.config.flags import ADDRESS, parse_flags, parse_with_config
from lamer_jax.errors import LamerError, printable
from lamer_jax.run import cluster
from lamer_jax.run.signals import Interrupted
from lamer_jax.run.workdir import Workdir

_USAGE = """\
usage: lamer train --config=NAME_OR_FILE [--workdir=DIR] [--config.KEY=VALUE ...]
       lamer eval --workdir=DIR [--step=N] [--config.KEY=VALUE ...]
       lamer eval --config=NAME_OR_FILE [--player=NAME] [--config.KEY=VALUE ...]
       lamer play --config=NAME_OR_FILE [--watch] [--task=N] [--gif=FILE] [--config.KEY=VALUE ...]
       lamer play --workdir=DIR [--step=N] [--task=N] [--gif=FILE] [--config.KEY=VALUE ...]
       lamer report DIR ... [--out=FILE]
       lamer study tune|main|gamma|memory|credit|warm_start|harder|attempts|diversity
                   --config=NAME_OR_FILE [--out=DIR] [--seeds=0,1,2] [--methods=lamer,gigpo]
                   [--tuned=FILE] [--list] [--config.KEY=VALUE ...]
       lamer export --workdir=DIR --out=DIR [--step=N] [--dtype=float32|bfloat16]
       lamer plan --config=NAME_OR_FILE --topology=h100:8|v5e:4x4|gpu:8x80GB [--layers=N]
                  [--dump=DIR] [--config.KEY=VALUE ...]
       lamer bench env [--games=NAMES] [--batch=SIZES] [--devices=COUNTS] [--levels=FILE]
                       [--data=DIR] [--products=COUNTS] [--seconds=S] [--nopeers] [--json]
                       [--plot=FILE]
       lamer bench train --model=qwen3-0.6b|qwen3-4b|qwen3-8b [--layers=N] [--against=torch|none]
                         [--json] [--config.KEY=VALUE ...]
       lamer presets [NAME [--resolved]]
       lamer keys
       lamer --version

train   Trains, or resumes what the workdir holds. The default workdir is runs/NAME.
eval    Prints the held-out metrics of a checkpoint, the model of step 0 or a scripted player.
play    Lets you play a trial and see the model's prompts, or shows a model playing.
report  Writes one HTML page with the runs' curves and trials.
study   Runs what is left of an experiment of the paper, and writes its table and figure.
export  Writes a checkpoint as a Hugging Face folder, with LoRA merged.
plan    Says whether a run fits H100s or a TPU slice (compiled), or other GPUs (estimated).
bench   Measures the games, or checks and times training on one device, beside installed peers.
presets Lists the presets or prints one; with --resolved, with every key.
keys    Describes every key of a config.

An override looks like --config.train.steps=50.
On many hosts, train, eval and study take --coordinator=HOST:PORT --processes=N --process_id=I."""
# Keeps libtpu from looking for chips, for other hosts and for a cloud's metadata service.
_COMPILER_ONLY = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-16",  # Any will do: the topology decides.
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    command, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    hide_repeated_failures()
    try:
        if {command, *args} & {"--help", "-h"}:
            print(_USAGE)
        elif command == "--version":
            print(importlib.metadata.version("lamer-jax"))
        elif command in _COMMANDS:
            _COMMANDS[command](args)
        else:
            raise LamerError(f"Unknown command {command!r}. Choose from {', '.join(_COMMANDS)}.")
    except LamerError as error:
        return _fail(f"error: {error}", 2, at_once=isinstance(error, cluster.HostLost))
    except BrokenPipeError:  # As in `lamer keys | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _fail("", 128 + signal.SIGPIPE)
    except OSError as error:
        return _fail(f"error: {error}. Check the path, its permissions and the disk.", 1)
    except KeyboardInterrupt as stop:
        number = stop.number if isinstance(stop, Interrupted) else signal.SIGINT
        return _fail(str(stop) or "Interrupted.", 128 + number)
    except Exception:  # A fault of ours. The other processes must not be kept waiting.
        cluster.leave(1)
        raise
    return 0


def _fail(message: str, status: int, at_once: bool = False) -> int:
    cluster.leave(status, printable(message), at_once)
    return status


def _train(args: Sequence[str]) -> None:
    options = flags.FlagValues()
    overrides = parse_with_config(args, options, "workdir", *ADDRESS)
    config = given_config(options, overrides)
    workdir = options.workdir or Path("runs", Path(options.config).stem)
    if not join(config, options):
        Workdir(workdir).check(config)  # `train` checks too, but only after importing JAX.
    lamer_jax.train(config, workdir)


def _eval(args: Sequence[str]) -> None:
    options = with_step()
    overrides = parse_with_config(args, options, "workdir", "player", *ADDRESS)
    config = config_or_run(options, overrides)
    if options.player is not None:
        if options.step is not None:
            raise LamerError("A scripted player has no checkpoints. Give --player or --step.")
        from lamer_jax.run.scripted import evaluate_player

        with console.output_diverted():
            row = evaluate_player(config, options.player)
        print(json.dumps(row))
        return
    join(config, options)
    with console.output_diverted():
        row = lamer_jax.evaluate(config, options.workdir, options.step)
    from lamer_jax.run import hosts

    if hosts.leads():
        print(json.dumps(row))


def _export(args: Sequence[str]) -> None:
    options = with_step()
    parse_flags(args, options, ("workdir", "out", "dtype"))
    if not options.workdir or not options.out:
        raise LamerError("Give --workdir, the run, and --out, a new folder.")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # The accelerators may be training.
    step = lamer_jax.export(options.workdir, options.out, options.step, options.dtype or "float32")
    print(f"Wrote step {step} to {options.out}.", file=sys.stderr)


def _plan(args: Sequence[str]) -> None:
    options = flags.FlagValues()
    flags.DEFINE_integer("layers", None, "", lower_bound=1, flag_values=options)
    overrides = parse_with_config(args, options, "topology", "dump")
    config = given_config(options, overrides)
    if not options.topology:
        raise LamerError("Give --topology, such as h100:8, v5e:4x4 or gpu:8x80GB.")
    os.environ.update(_COMPILER_ONLY)
    from lamer_jax.run.plan import plan

    plan(config, options.topology, options.layers, options.dump)


def _bench(args: Sequence[str]) -> None:
    if not args or args[0] not in ("env", "train"):
        raise LamerError("Say what to measure: `lamer bench env` or `lamer bench train`.")
    if args[0] == "env":
        from lamer_jax.bench.command import run
    else:
        from lamer_jax.bench.train_command import run

    run(args[1:])


def _study(args: Sequence[str]) -> None:
    from lamer_jax.cli import study

    study.run(args)


def _play(args: Sequence[str]) -> None:
    from lamer_jax.cli import play

    play.run(args)


def _report(args: Sequence[str]) -> None:
    options = flags.FlagValues()
    flags.DEFINE_string("out", "report.html", "", flag_values=options)
    workdirs = parse_flags(args, options, (), most_arguments=len(args))
    if not workdirs:
        raise LamerError("Name the runs' workdirs, as in `lamer report runs/a runs/b`.")
    print(f"Wrote {lamer_jax.report(workdirs, options.out)}.", file=sys.stderr)


def _presets(args: Sequence[str]) -> None:
    options = flags.FlagValues()
    flags.DEFINE_bool("resolved", False, "", flag_values=options)
    if names := parse_flags(args, options, (), most_arguments=1):
        text = preset_text(names[0])
        print(to_yaml(load_config(names[0])) if options.resolved else text, end="")
    elif options.resolved:
        raise LamerError("Name the preset, as in `lamer presets minesweeper_tiny --resolved`.")
    else:
        for name in presets():
            print(f"{name:27}{preset_text(name).splitlines()[0].removeprefix('# ')}")


def _keys(args: Sequence[str]) -> None:
    parse_flags(args, flags.FlagValues(), ())
    print(keys.markdown(), end="")


_COMMANDS = {
    "train": _train,
    "eval": _eval,
    "play": _play,
    "report": _report,
    "study": _study,
    "export": _export,
    "plan": _plan,
    "bench": _bench,
    "presets": _presets,
    "keys": _keys,
}
