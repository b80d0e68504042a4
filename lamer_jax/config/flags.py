"""absl's flag parsing, with errors of one line."""

from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from lamer_jax.config.yaml_text import typed
from lamer_jax.errors import LamerError

ADDRESS = {
    "coordinator": "On many hosts: HOST:PORT of process 0.",
    "processes": "How many processes there are.",
    "process_id": "This one's number, from 0.",
}
_REPEATABLE = ("vary",)
_CONFIG = "A preset or a YAML file. --config.KEY=VALUE overrides a key; `lamer keys` lists them."


class HelpWanted(Exception):
    """Holds absl's description of a command's flags."""


def with_trust(options: flags.FlagValues) -> flags.FlagValues:
    """Adds the flag for a command that can import the code that a workdir names."""
    meaning = "Run the code that a workdir's config names, although you have never run it here."
    flags.DEFINE_bool("trust_remote_code", False, meaning, flag_values=options)
    return options


def flag_names(args: Sequence[str]) -> list[str]:
    """Refuses a repeated flag, of which absl would quietly keep the last."""
    names = [arg[2:].partition("=")[0] for arg in args if arg.startswith("--")]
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
    """Adds a flag for each name and help in `strings`, and fills `options`. Returns the rest."""
    args = [_with_underscores(arg) for arg in args]
    flag_names(args)
    try:
        for name, meaning in strings.items():
            flags.DEFINE_string(name, None, meaning, flag_values=options)
        if {"--help", "-h"} & set(args):
            # absl lists flags under the modules that define them, which mean nothing to a user.
            lines = options.get_help(include_special_flags=False).splitlines()
            raise HelpWanted("\n".join(line for line in lines if line.startswith(" ")))
        _, *extra = options(["lamer", *args])
    except flags.UnrecognizedFlagError as error:
        raise LamerError(f"Unknown flag --{error.flagname}. {hint} `{command} --help`.") from None
    except flags.Error as error:
        raise LamerError(f"{error}. See `{command} --help`.") from None
    if surplus := extra[most_arguments:]:
        raise LamerError(f"Unexpected argument {surplus[0]!r}. Flags look like --NAME=VALUE.")
    return extra


def _with_underscores(arg: str) -> str:
    """absl wants `--served_model` for `--served-model`."""
    name, equals, value = arg.partition("=")
    if not name.startswith("--") or name.startswith("--config."):
        return arg
    return f"--{name[2:].replace('-', '_')}{equals}{value}"


def parse_with_config(
    args: Sequence[str], options: flags.FlagValues, **strings: str
) -> dict[str, Any]:
    """Adds `strings` and a config's flags, and fills `options`. Returns the overrides."""
    # The config's schema judges these keys, and can suggest the nearest.
    overridden = [name for name in flag_names(args) if name.startswith("config.")]
    names = {"config": _CONFIG, **strings, **dict.fromkeys(overridden, "")}
    parse_flags(args, options, names, "A setting is given as --config.KEY=VALUE; see")
    return overrides_of(options, overridden)


def overrides_of(options: flags.FlagValues, names: Sequence[str]) -> dict[str, Any]:
    """They stay text, but for an environment's arguments, whose types no schema knows."""
    given = {name.removeprefix("config."): getattr(options, name) for name in names}
    return {k: typed(text, k) if k.startswith("env.args.") else text for k, text in given.items()}
