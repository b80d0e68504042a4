"""The `lamer` command."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

import lamer_jax
from lamer_jax.config import Config, MeshConfig
from lamer_jax.errors import LamerError
from lamer_jax.run import cluster
from lamer_jax.run.config_files import load_config, presets
from lamer_jax.run.flag_parsing import ADDRESS, parse_flags, parse_with_config
from lamer_jax.run.quiet import hide_repeated_failures
from lamer_jax.run.signals import Interrupted
from lamer_jax.run.workdir import Workdir

_USAGE = """\
usage: lamer train --config=NAME_OR_FILE [--workdir=DIR] [--config.KEY=VALUE ...]
       lamer eval --workdir=DIR [--step=N] [--config.KEY=VALUE ...]
       lamer eval --config=NAME_OR_FILE [--player=NAME] [--config.KEY=VALUE ...]
       lamer study tune|main|gamma|memory|credit|harder|attempts|diversity --config=NAME_OR_FILE
                   [--out=DIR] [--seeds=0,1,2] [--methods=lamer,gigpo] [--tuned=FILE] [--list]
                   [--config.KEY=VALUE ...]
       lamer export --workdir=DIR --out=DIR [--step=N] [--dtype=float32|bfloat16]
       lamer plan --config=NAME_OR_FILE --topology=v5e:4x4|gpu:8x80GB [--config.KEY=VALUE ...]
       lamer bench env [--games=NAMES] [--batch=SIZES] [--devices=COUNTS] [--levels=FILE]
                       [--data=DIR] [--products=COUNTS] [--seconds=S] [--nopeers] [--json]
                       [--plot=FILE]

train   Trains, or resumes what the workdir holds. The default workdir is runs/NAME.
eval    Prints the held-out metrics of a checkpoint, an untrained model or a scripted player.
study   Runs what is left of an experiment of the paper, and writes its table and figure.
export  Writes a checkpoint as a Hugging Face folder, with LoRA merged.
plan    Says whether a run fits a TPU slice (compiled; extra `tpu`) or GPUs (estimated).
bench   Measures the games' steps and resets per second, beside the peers that are installed.

An override looks like --config.train.steps=50.
On several hosts, train, eval and study take --coordinator=HOST:PORT --processes=N --process_id=I.
Presets: {presets}"""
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
            print(_USAGE.format(presets=", ".join(presets())))
        elif command in _COMMANDS:
            _COMMANDS[command](args)
        else:
            raise LamerError(f"Unknown command {command!r}. Choose from {', '.join(_COMMANDS)}.")
    except LamerError as error:
        return _fail(f"error: {error}", 2, at_once=isinstance(error, cluster.HostLost))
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
    cluster.leave(status, message, at_once)
    return status


def _train(args: Sequence[str]) -> None:
    options = flags.FlagValues()
    overrides = parse_with_config(args, options, "workdir", *ADDRESS)
    config = _load(options.config, overrides)
    workdir = options.workdir or Path("runs", Path(options.config).stem)
    if not _join(config, options):
        Workdir(workdir).check(config)  # `train` checks too, but only after importing JAX.
    lamer_jax.train(config, workdir)


def _eval(args: Sequence[str]) -> None:
    options = _with_step()
    overrides = parse_with_config(args, options, "workdir", "player", *ADDRESS)
    source = options.config
    if options.workdir:
        run = Workdir(options.workdir)
        run.config()
        if not source:  # The run's mesh is for the run's devices.
            source = str(run.config_file)
            overrides = {f"mesh.{axis}": "null" for axis in MeshConfig.model_fields} | overrides
    if not source:
        raise LamerError("Give --workdir to evaluate a run, or --config for an untrained model.")
    config = load_config(source, overrides)
    for key in overrides:
        if key.startswith("sampling."):
            raise LamerError(f"{key} is for training. Use {key.replace('sampling', 'eval')}.")
    if options.player is not None:
        if options.step is not None:
            raise LamerError("A scripted player has no checkpoints. Give --player or --step.")
        from lamer_jax.run.scripted import evaluate_player

        print(json.dumps(evaluate_player(config, options.player)))
        return
    _join(config, options)
    row = lamer_jax.evaluate(config, options.workdir, options.step)
    from lamer_jax.run import hosts

    if hosts.leads():
        print(json.dumps(row))


def _export(args: Sequence[str]) -> None:
    options = _with_step()
    parse_flags(args, options, ("workdir", "out", "dtype"))
    if not options.workdir or not options.out:
        raise LamerError("Give --workdir, the run, and --out, a new folder.")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # The accelerators may be training.
    step = lamer_jax.export(options.workdir, options.out, options.step, options.dtype or "float32")
    print(f"Wrote step {step} to {options.out}.", file=sys.stderr)


def _plan(args: Sequence[str]) -> None:
    options = flags.FlagValues()
    overrides = parse_with_config(args, options, "topology")
    config = _load(options.config, overrides)
    if not options.topology:
        raise LamerError("Give --topology, such as v5e:4x4, v6e:2x4 or gpu:8x80GB.")
    os.environ.update(_COMPILER_ONLY)
    from lamer_jax.run.plan import plan

    plan(config, options.topology)


def _bench(args: Sequence[str]) -> None:
    if not args or args[0] != "env":
        raise LamerError("Say what to measure: `lamer bench env`.")
    from lamer_jax.bench import command

    command.run(args[1:])


def _study(args: Sequence[str]) -> None:
    from lamer_jax.studies import command

    command.run(args)


_COMMANDS = {
    "train": _train,
    "eval": _eval,
    "study": _study,
    "export": _export,
    "plan": _plan,
    "bench": _bench,
}


def _load(source: str | None, overrides: dict[str, str]) -> Config:
    if not source:
        raise LamerError(f"Give --config: a YAML file, or one of {', '.join(presets())}.")
    return load_config(source, overrides)


def _join(config: Config, options: flags.FlagValues) -> bool:
    """Returns whether there are other processes."""
    address = cluster.Address.parse(*(getattr(options, name) for name in ADDRESS))
    return cluster.join(config.cluster, address)


def _with_step() -> flags.FlagValues:
    options = flags.FlagValues()
    flags.DEFINE_integer("step", None, "A checkpoint.", flag_values=options)
    return options
