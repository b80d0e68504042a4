"""The `lamer` command."""

import importlib.metadata
import inspect
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

import lamer_jax
from lamer_jax.cli.options import given_config, join, with_step
from lamer_jax.cli.quiet import hide_repeated_failures
from lamer_jax.config import keys
from lamer_jax.config.files import preset_text, presets, to_yaml
from lamer_jax.config.flags import ADDRESS, HelpWanted, parse_flags, parse_with_config, with_trust
from lamer_jax.config.loading import load_config
from lamer_jax.distributed import cluster
from lamer_jax.distributed.signals import Interrupted, exit_soon_if_compiling
from lamer_jax.errors import LamerError, printable
from lamer_jax.storage.workdir import Workdir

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
    if argv is not None:
        return _run(argv)
    status = _run(sys.argv[1:])
    exit_soon_if_compiling(status)
    return status


def _run(argv: Sequence[str]) -> int:
    command, *args = argv or ["--help"]
    hide_repeated_failures()
    try:
        if command in ("--help", "-h"):
            print(_usage())
        elif command == "--version":
            print(importlib.metadata.version("lamer-jax"))
        elif command in _COMMANDS:
            _COMMANDS[command](args)
        else:
            raise LamerError(f"Unknown command {command!r}. Choose from {', '.join(_COMMANDS)}.")
    except HelpWanted as flags_help:
        print(f"lamer {command}: {inspect.getdoc(_COMMANDS[command])}\n\n{flags_help}".rstrip())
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
    except Exception:  # This is a bug of ours. The other processes must not be kept waiting.
        cluster.leave(1)
        raise
    return 0


def _usage() -> str:
    """Returns the text of `lamer --help`, with the first line of each command's docstring."""
    lines = ["usage: lamer COMMAND [--FLAG=VALUE ...]\n"]
    for name, run in _COMMANDS.items():
        summary = str(run.__doc__).splitlines()[0]
        lines.append(f"{name:9}{summary}")
    ending = "`lamer COMMAND --help` describes a command. `lamer --version` prints the version."
    return "\n".join([*lines, "", ending])


def _fail(message: str, status: int, at_once: bool = False) -> int:
    """Prints `message`, leaves the cluster if there is one, and returns the exit status."""
    cluster.leave(status, printable(message), at_once)
    return status


def _train(args: Sequence[str]) -> None:
    """Trains a model, or resumes the run in the workdir.

    Example: lamer train --config=minesweeper_tiny --config.train.steps=50

    If a run has stopped, the same command resumes it from its latest checkpoint.
    """
    options = with_trust(flags.FlagValues())
    overrides = parse_with_config(
        args,
        options,
        workdir=(
            "The folder for the run's checkpoints, metrics and report. The default is runs/NAME, "
            "where NAME is the name of the config."
        ),
        **ADDRESS,
    )
    config = given_config(options, overrides)
    workdir = options.workdir or Path("runs", Path(options.config or config.env.name).stem)
    if not join(config, options):
        Workdir(workdir).check(config)  # `train` checks too, but only after importing JAX.
    rows = lamer_jax.train(config, workdir)
    from lamer_jax.cli.run_result import show_result

    show_result(config, Workdir(workdir), rows[-1])


def _eval(args: Sequence[str]) -> None:
    """Evaluates a model or a scripted player, and prints the metrics as JSON.

    Example: lamer eval --workdir=runs/a --config.trial.attempts=5

    With --workdir, the command evaluates a checkpoint of that run. With --config
    alone, it evaluates the initial model. Add --player for a scripted player, or
    --endpoint for a model on a server. By default, the tasks are held out.
    """
    from lamer_jax.cli import evaluate

    evaluate.run(args)


def _compare(args: Sequence[str]) -> None:
    """Compares two agents on the same tasks, with 95% intervals.

    Example: lamer compare runs/a runs/b

    Each argument is a workdir, a folder with one workdir for each seed, or a
    Parquet file from `lamer eval --out`. The command evaluates the latest
    checkpoint of each workdir, and applies any --config.KEY=VALUE to those
    evaluations. It prints the first agent's metrics minus the second's.
    """
    from lamer_jax.cli import compare

    compare.run(args)


def _export(args: Sequence[str]) -> None:
    """Writes a checkpoint as a Hugging Face model folder.

    Example: lamer export --workdir=runs/a --out=models/a

    LoRA factors are merged into the weights, unless you give --adapter.
    """
    options = with_step()
    flags.DEFINE_bool(
        "adapter",
        False,
        "Write only the LoRA factors, as a PEFT adapter, instead of merging them into the model.",
        flag_values=options,
    )
    parse_flags(
        args,
        options,
        {
            "workdir": "The folder of the run to export.",
            "out": "The new folder to write the model to.",
            "dtype": "The data type of the exported weights: float32 (the default) or bfloat16.",
        },
    )
    if not options.workdir or not options.out:
        raise LamerError(
            "Give both --workdir, the folder of the run, and --out, a new folder for the model."
        )
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # The accelerators may be training.
    dtype = options.dtype or "float32"
    step = lamer_jax.export(
        options.workdir,
        options.out,
        options.step,
        dtype,
        options.adapter,
        options.trust_remote_code,
    )
    print(f"Wrote step {step} to {options.out}.", file=sys.stderr)


def _plan(args: Sequence[str]) -> None:
    """Checks whether a run fits on GPUs or a TPU slice, without needing them.

    Example: lamer plan --config=minesweeper_qwen3_4b --topology=h100:4

    For H100s and TPUs, the command compiles the run's programs to find out how
    much memory they need. For any GPUs, including H100s, a topology such as
    gpu:4x80GB gives a quick estimate instead.
    """
    options = with_trust(flags.FlagValues())
    flags.DEFINE_integer(
        "layers",
        None,
        "Plan with only this many of the model's layers, which compiles faster. For Qwen3.5 the "
        "number is rounded up to a multiple of 4.",
        lower_bound=1,
        flag_values=options,
    )
    overrides = parse_with_config(
        args,
        options,
        topology=(
            "The devices to plan for. gpu:8x80GB gives a quick estimate for eight GPUs of any kind "
            "with 80 GB each, including H100s. h100:8 compiles for eight H100s, which needs Python "
            "3.12 and the extra cuda13. v5e:4x4 compiles for a TPU slice."
        ),
        dump="A folder in which to save the optimised HLO of the compiled programs.",
    )
    config = given_config(options, overrides)
    if not options.topology:
        raise LamerError("Give --topology, such as h100:8, v5e:4x4 or gpu:8x80GB.")
    os.environ.update(_COMPILER_ONLY)
    from lamer_jax.tools.plan import plan

    plan(config, options.topology, options.layers, options.dump)


def _bench(args: Sequence[str]) -> None:
    """Measures the speed of the games or of the trainer.

    `lamer bench env` times the games, and `lamer bench train` times training.
    Each also times the comparable libraries that are installed.
    """
    if not args or args[0] not in ("env", "train"):
        if {"--help", "-h"} & set(args):
            raise HelpWanted(
                "Run `lamer bench env --help` or `lamer bench train --help` to see the flags."
            )
        raise LamerError("Say what to measure: `lamer bench env` or `lamer bench train`.")
    if args[0] == "env":
        from lamer_jax.bench.command import run
    else:
        from lamer_jax.bench.train_command import run

    run(args[1:])


def _study(args: Sequence[str]) -> None:
    """Trains and compares several methods or settings over several seeds.

    Name a built-in study, give a study's YAML file, or vary some keys. The command
    writes a report, a table and a figure. If it stops, the same command resumes it.
    """
    from lamer_jax.cli import study

    study.run(args)


def _play(args: Sequence[str]) -> None:
    """Lets you play a trial and read the prompts, or watch a model play.

    Example: lamer play --config=minesweeper_tiny

    With --config, you play. With --workdir, a checkpoint of that run plays.
    """
    from lamer_jax.cli import play

    play.run(args)


def _report(args: Sequence[str]) -> None:
    """Writes an HTML report on some runs or on a study.

    Example: lamer report runs/a runs/b --out=report.html

    Each argument is the workdir of a run or the folder of a study.
    """
    options = flags.FlagValues()
    flags.DEFINE_string("out", "report.html", "The HTML file to write.", flag_values=options)
    workdirs = parse_flags(args, options, {}, most_arguments=len(args))
    if not workdirs:
        raise LamerError("Name the runs' workdirs, as in `lamer report runs/a runs/b`.")
    print(f"Wrote {lamer_jax.report(workdirs, options.out)}.", file=sys.stderr)


def _presets(args: Sequence[str]) -> None:
    """Lists the presets, or prints the one that you name.

    Example: lamer presets minesweeper_tiny --resolved
    """
    options = flags.FlagValues()
    flags.DEFINE_bool(
        "resolved",
        False,
        "Print the preset with the value of every key, including inherited values and defaults.",
        flag_values=options,
    )
    names = parse_flags(args, options, {}, most_arguments=1)
    if names:
        text = preset_text(names[0])
        print(to_yaml(load_config(names[0])) if options.resolved else text, end="")
    elif options.resolved:
        raise LamerError("Name the preset, as in `lamer presets minesweeper_tiny --resolved`.")
    else:
        width = max(map(len, presets()))
        for name in presets():
            summary = preset_text(name).splitlines()[0].removeprefix("# ")
            print(f"{name:{width}}  {summary}")


def _keys(args: Sequence[str]) -> None:
    """Describes every config key, with its default."""
    parse_flags(args, flags.FlagValues(), {})
    print(keys.markdown(), end="")


# Each function's docstring is printed as the help of its command.
_COMMANDS = {
    "train": _train,
    "eval": _eval,
    "compare": _compare,
    "play": _play,
    "report": _report,
    "study": _study,
    "export": _export,
    "plan": _plan,
    "bench": _bench,
    "presets": _presets,
    "keys": _keys,
}
