"""Parses command-line flags with absl, and reports each error in one line."""

from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from lamer_jax.config.yaml_text import typed
from lamer_jax.errors import LamerError

ADDRESS = {
    "coordinator": "For a run on several hosts, the address of process 0, as HOST:PORT.",
    "processes": "For a run on several hosts, the total number of processes.",
    "process_id": "For a run on several hosts, the number of this process, counting from 0.",
}
_REPEATABLE = ("vary",)
_CONFIG = (
    "The name of a preset, or the path of a YAML file. Add --config.KEY=VALUE to override a key. "
    "`lamer presets` lists the presets, and `lamer keys` lists the keys."
)


class HelpWanted(Exception):
    """Signals that the user has asked for help. Its message describes the command's flags."""


def with_trust(options: flags.FlagValues) -> flags.FlagValues:
    """Adds `--trust-remote-code` to `options`, and returns them.

    Every command that can import the code that a workdir names needs this flag.
    """
    meaning = (
        "Allow the code that a workdir's config names, such as a grader, to run even if you have "
        "never run it on this machine."
    )
    flags.DEFINE_bool("trust_remote_code", False, meaning, flag_values=options)
    return options


def flag_names(args: Sequence[str]) -> list[str]:
    """Returns the names of the flags in `args`.

    Raises an error for a repeated flag, because absl would silently keep the last value.
    """
    names = [arg.removeprefix("--").partition("=")[0] for arg in args if arg.startswith("--")]
    for name in names:
        if names.count(name) > 1 and name not in _REPEATABLE:
            raise LamerError(f"--{name} is given twice. Keep one.")
    return names


def parse_flags(
    args: Sequence[str],
    options: flags.FlagValues,
    strings: Mapping[str, str],
    hint: str = "See",
    command: str = "lamer COMMAND",
    most_arguments: int = 0,
) -> list[str]:
    """Parses `args` into `options`, and returns the positional arguments.

    Args:
        args: The arguments that follow the command's name.
        options: The flags that are already defined. They receive the parsed values.
        strings: More flags to define, each taking a string, as a mapping of names to help texts.
        hint: The words before the pointer to `--help`, in the error for an unknown flag.
        command: The command whose `--help` the errors point to.
        most_arguments: The largest number of positional arguments that is accepted.

    Raises:
        HelpWanted: If `args` has `--help` or `-h`.
        LamerError: If a flag is unknown, repeated or invalid, or there are too many arguments.
    """
    args = [_with_underscores(arg) for arg in args]
    flag_names(args)
    try:
        for name, meaning in strings.items():
            flags.DEFINE_string(name, None, meaning, flag_values=options)
        if {"--help", "-h"} & set(args):
            # absl lists flags under the modules that define them, which mean nothing to a user.
            lines = options.get_help(include_special_flags=False).splitlines()
            raise HelpWanted("\n".join(line for line in lines if line.startswith(" ")))
        _, *positional = options(["lamer", *args])
    except flags.UnrecognizedFlagError as error:
        raise LamerError(f"Unknown flag --{error.flagname}. {hint} `{command} --help`.") from None
    except flags.Error as error:
        raise LamerError(f"{error}. See `{command} --help`.") from None
    surplus = positional[most_arguments:]
    if surplus:
        raise LamerError(f"Unexpected argument {surplus[0]!r}. Flags look like --NAME=VALUE.")
    return positional


def _with_underscores(arg: str) -> str:
    """Returns a flag as absl spells it, such as `--served_model` for `--served-model`."""
    name, equals, value = arg.partition("=")
    if not name.startswith("--") or name.startswith("--config."):
        return arg
    name = name.removeprefix("--").replace("-", "_")
    return f"--{name}{equals}{value}"


def parse_with_config(
    args: Sequence[str], options: flags.FlagValues, **strings: str
) -> dict[str, Any]:
    """Parses `args` into `options`, and returns the overrides given as `--config.KEY=VALUE`.

    It also defines `--config`, and a string flag for each name and help text in `strings`.
    """
    # Accept any key here. The config's schema checks it later, and can suggest the nearest one.
    overridden = [name for name in flag_names(args) if name.startswith("config.")]
    names = {"config": _CONFIG, **strings, **dict.fromkeys(overridden, "")}
    parse_flags(args, options, names, "A setting is given as --config.KEY=VALUE; see")
    return overrides_of(options, overridden)


def overrides_of(options: flags.FlagValues, names: Sequence[str]) -> dict[str, Any]:
    """Returns the values of the parsed `--config.KEY` flags in `names`, by their keys.

    The values stay text, for the schema to convert. Only an environment's arguments are converted
    here, because no schema knows their types.
    """
    overrides = {}
    for name in names:
        key = name.removeprefix("config.")
        text = getattr(options, name)
        overrides[key] = typed(text, key) if key.startswith("env.args.") else text
    return overrides
