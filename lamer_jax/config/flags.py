"""absl's flag parsing, with errors of one line."""

from collections.abc import Sequence

from absl import flags

from lamer_jax.errors import LamerError

ADDRESS = ("coordinator", "processes", "process_id")


def flag_names(args: Sequence[str]) -> list[str]:
    """Refuses a repeated flag, of which absl would quietly keep the last."""
    names = [arg[2:].partition("=")[0] for arg in args if arg.startswith("--")]
    for name in names:
        if names.count(name) > 1:
            raise LamerError(f"--{name} is given twice. Keep one.")
    return names


def parse_flags(
    args: Sequence[str],
    options: flags.FlagValues,
    strings: Sequence[str],
    hint: str = "See",
    command: str = "lamer",
    most_arguments: int = 0,
) -> list[str]:
    """Adds a flag for each of `strings`, and fills `options`. Returns the other arguments."""
    flag_names(args)
    try:
        for name in strings:
            flags.DEFINE_string(name, None, "", flag_values=options)
        _, *extra = options(["lamer", *args])
    except flags.UnrecognizedFlagError as error:
        raise LamerError(f"Unknown flag --{error.flagname}. {hint} `{command} --help`.") from None
    except flags.Error as error:
        raise LamerError(f"{error}. See `{command} --help`.") from None
    if surplus := extra[most_arguments:]:
        raise LamerError(f"Unexpected argument {surplus[0]!r}. Flags look like --NAME=VALUE.")
    return extra


def parse_with_config(
    args: Sequence[str], options: flags.FlagValues, *strings: str
) -> dict[str, str]:
    """Adds `strings` and a config's flags, and fills `options`. Returns the overrides."""
    # The config's schema judges these keys, and can suggest the nearest.
    overridden = [name for name in flag_names(args) if name.startswith("config.")]
    names = ("config", *strings, *overridden)
    parse_flags(args, options, names, "A setting is given as --config.KEY=VALUE; see")
    return {name.removeprefix("config."): getattr(options, name) for name in overridden}
