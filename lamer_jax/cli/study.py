"""`lamer study`: turns its flags into a request for a study, and runs that study."""

import re
from collections.abc import Sequence
from typing import Any

import yaml
from absl import flags

from lamer_jax.cli.options import join
from lamer_jax.config.flags import ADDRESS, HelpWanted, parse_with_config, with_trust
from lamer_jax.config.yaml_text import composed, plain
from lamer_jax.errors import LamerError
from lamer_jax.studies.design import BUILT_IN
from lamer_jax.studies.request import requested

_FLAGS = {
    "out": (
        "The folder for the study's runs and results. The default is studies/NAME, where NAME is "
        "the name of the config."
    ),
    "seeds": "The seeds to run instead of the study's own, such as 0,1,2.",
    "methods": "The methods to compare instead of the study's own, such as lamer,gigpo.",
    "tuned": (
        "A file with settings for each method, such as the tuned.yaml that `lamer study tune` "
        "writes."
    ),
    "shard": (
        "Run only one share of the study, written as I/N. For example, 0/4 does every fourth run, "
        "starting with the first."
    ),
}


def run(args: Sequence[str]) -> None:
    """Runs `lamer study` with the arguments that follow the command's name."""
    source = None
    if args and not args[0].startswith("-"):
        source, *args = args
    options = with_trust(flags.FlagValues())
    flags.DEFINE_bool(
        "list", False, "List the work that remains, without running anything.", flag_values=options
    )
    meaning = (
        "A key and the values to compare, as KEY=A,B. Each value gets its own runs. With several "
        "keys, the study tries every combination"
    )
    flags.DEFINE_multi_string("vary", [], meaning, flag_values=options)
    try:
        overrides = parse_with_config(args, options, **_FLAGS, **ADDRESS)
    except HelpWanted as flags_help:
        usage = f"lamer study {'|'.join(BUILT_IN)}\nlamer study FILE\nlamer study --vary=KEY=A,B"
        raise HelpWanted(f"{usage}\n\n{flags_help}") from None
    if not (source or options.vary or options.methods or options.seeds):
        raise LamerError(
            "Name a study as the first argument, or give --vary. A study is a YAML file or one of "
            f"{', '.join(BUILT_IN)}."
        )
    seeds = _parse_seeds(options.seeds)
    shard = _parse_shard(options.shard)
    request = requested(
        source,
        options.config,
        _parse_vary(options.vary),
        _items("methods", options.methods),
        seeds or None,
        overrides,
        options.out,
        options.tuned,
        shard,
        options.trust_remote_code,
    )
    join(request.config, options)
    from lamer_jax.studies.runner import run_study

    run_study(request, options.list)


def _parse_seeds(text: str | None) -> list[int]:
    """Returns the seeds that `--seeds` lists, or an empty list if the flag is not given."""
    seeds = _items("seeds", text)
    if not all(seed.isascii() and seed.isdecimal() and len(seed) <= 10 for seed in seeds):
        raise LamerError(f"--seeds={text} is not a list of seeds. Write it like 0,1,2.")
    return [int(seed) for seed in seeds]


def _parse_shard(text: str | None) -> tuple[int, int]:
    """Returns the index and the count of `--shard=I/N`. Without the flag there is one shard."""
    if text is None:
        return 0, 1
    match = re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", text)
    if not match:
        raise LamerError(f"--shard={text} is not a valid shard. Write it like 0/4.")
    index, count = match.groups()
    return int(index), int(count)


def _items(flag: str, text: str | None) -> list[str]:
    """Returns the comma-separated items of a flag, or an empty list if the flag is not given."""
    items = [item.strip() for item in (text or "").split(",") if item.strip()]
    if text is not None and not items:
        raise LamerError(
            f"--{flag} is empty. List its values with commas between them, or remove the flag."
        )
    return items


def _parse_vary(given: Sequence[str]) -> dict[str, list[Any]]:
    """Returns the values that the `--vary=KEY=A,B` flags give to each key.

    The values are read as a YAML list without its brackets, so quotes can protect a comma.
    """
    grid: dict[str, list[Any]] = {}
    for text in given:
        key, _, values = text.removeprefix("config.").partition("=")
        if key in grid:
            raise LamerError(f"--vary has {key} twice. Give it all its values at once.")
        try:
            grid[key] = plain(composed(f"[{values}]") or yaml.ScalarNode("", ""))
        except (yaml.YAMLError, ValueError, RecursionError):
            grid[key] = []
        if not isinstance(grid[key], list) or not grid[key]:
            raise LamerError(f"Cannot read --vary={text}. Write it like --vary=trial.turns=5,7.")
    return grid
