"""`lamer study`: reads its flags."""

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
    "out": "A folder; by default studies/ and the config's name.",
    "seeds": "Such as 0,1,2, in place of the study's own.",
    "methods": "Such as lamer,gigpo, in place of the study's own.",
    "tuned": "A file of settings for each method, as the study tune writes it.",
    "shard": "I/N: do only that share of the runs. I counts from 0.",
}


def run(args: Sequence[str]) -> None:
    source, options = (
        args[0] if args and args[0][:1] != "-" else None,
        with_trust(flags.FlagValues()),
    )
    flags.DEFINE_bool("list", False, "Only say what is left.", flag_values=options)
    meaning = "KEY=A,B: an arm for each value. Repeat it for a grid."
    flags.DEFINE_multi_string("vary", [], meaning, flag_values=options)
    try:
        overrides = parse_with_config(args[source is not None :], options, **_FLAGS, **ADDRESS)
    except HelpWanted as flags_help:
        usage = f"lamer study {'|'.join(BUILT_IN)}\nlamer study FILE\nlamer study --vary=KEY=A,B"
        raise HelpWanted(f"{usage}\n{flags_help}") from None
    if not (source or options.vary or options.methods or options.seeds):
        raise LamerError(f"Name a study first, a file or one of {', '.join(BUILT_IN)}, or --vary.")
    seeds = _items("seeds", options.seeds)
    if not all(seed.isascii() and seed.isdecimal() and len(seed) <= 10 for seed in seeds):
        raise LamerError(f"--seeds={options.seeds} is not a list of seeds. Write it like 0,1,2.")
    if not (
        shard := re.fullmatch(
            "([0-9]{1,9})/([0-9]{1,9})", "0/1" if options.shard is None else options.shard
        )
    ):
        raise LamerError(f"--shard={options.shard} is no shard. Write it like 0/4.")
    request = requested(
        source,
        options.config,
        _varied(options.vary),
        _items("methods", options.methods),
        list(map(int, seeds)) or None,
        overrides,
        options.out,
        options.tuned,
        (int(shard[1]), int(shard[2])),
        options.trust_remote_code,
    )
    join(request.config, options)
    from lamer_jax.studies.runner import run_study

    run_study(request, options.list)


def _items(flag: str, text: str | None) -> list[str]:
    items = [item.strip() for item in (text or "").split(",") if item.strip()]
    if text is not None and not items:
        raise LamerError(f"--{flag} is empty. List some with commas between them, or remove it.")
    return items


def _varied(given: Sequence[str]) -> dict[str, list[Any]]:
    """The values are a list in YAML, less its brackets, so quotes can protect a comma."""
    found: dict[str, list[Any]] = {}
    for text in given:
        key, _, values = text.removeprefix("config.").partition("=")
        if key in found:
            raise LamerError(f"--vary has {key} twice. Give it all its values at once.")
        try:
            found[key] = plain(composed(f"[{values}]") or yaml.ScalarNode("", ""))
        except (yaml.YAMLError, ValueError, RecursionError):
            found[key] = []
        if not isinstance(found[key], list) or not found[key]:
            raise LamerError(f"Cannot read --vary={text}. Write it like --vary=trial.turns=5,7.")
    return found
