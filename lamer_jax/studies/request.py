"""What a user asks of a study. It is checked before JAX is imported."""

import os
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lamer_jax.config import METHODS, Config
from lamer_jax.config.files import load_by_method, presets, read_config
from lamer_jax.config.loading import check_stored_code
from lamer_jax.errors import LamerError
from lamer_jax.storage.workdir import Workdir
from lamer_jax.studies.design import BUILT_IN, Design, read_design

_LONGEST_NAME = 200  # characters in a study's name, which leaves room for its files' suffixes


class Request(NamedTuple):
    """A study together with the user's choices, as `requested` has checked them."""

    name: str  # the stem of the study's output files
    design: Design  # with the config, the methods, the seeds and the keys that were asked for
    overrides: dict[str, Any]
    tuned: dict[str, dict[str, Any]]
    out: str
    shard: tuple[int, int]  # this shard's number, from 0, and the number of shards
    config: Config  # before the study changes it
    is_built_in: bool  # whether the design is one of the package's own files


def requested(
    source: str | os.PathLike | None,
    config: str | os.PathLike | None,
    vary: Mapping[str, Iterable[Any]] | None,
    methods: Sequence[str] | None,
    seeds: Iterable[int] | None,
    overrides: Mapping[str, Any] | None,
    out: str | os.PathLike | None,
    tuned: str | os.PathLike | None,
    shard: tuple[int, int],
    trust_remote_code: bool = False,
) -> Request:
    """Checks the arguments of `lamer_jax.study`, and returns them as a `Request`."""
    design = Design() if source is None else read_design(source)
    overrides = dict(overrides or {})
    for key in ("seed", "method"):
        if key in overrides:
            raise LamerError(
                f"A study sets {key} for each of its runs. Use --{key}s instead of --config.{key}."
            )
    config = config or design.config
    if not isinstance(config, str | os.PathLike):
        raise LamerError(
            "The study names no config. Give --config a YAML file, or one of "
            f"{', '.join(presets())}."
        )
    if design.tunes and overrides.get("eval.split", "validation") != "validation":
        raise LamerError(
            f"eval.split is {overrides['eval.split']}, but a study that tunes must choose its "
            "settings on the validation split. Remove eval.split."
        )
    base = read_config(config, overrides)
    check_stored_code(config, base, overrides, trust_remote_code)
    if base.method != "lamer" and (design.methods or methods):
        raise LamerError(
            f"{config} sets method to {base.method}, but this study chooses its own methods. "
            "Remove method from the config, and use --methods."
        )
    if not base.eval.every:
        raise LamerError(
            "eval.every is 0, but a study needs evaluations to compare. Set eval.every above 0."
        )
    if base.eval.memory != "own":
        raise LamerError(
            f"eval.memory is {base.eval.memory}, but a study's config must leave it at own. "
            "Remove the key. To test with other memories, run the built-in study memory."
        )
    if tuned and design.tunes:
        raise LamerError(
            "A study that tunes starts from the config's settings, and cannot use tuned ones. "
            "Remove --tuned."
        )

    varied = {key: _values(key, values) for key, values in (vary or {}).items()}
    chosen = {
        "config": str(config),
        "vary": design.vary | varied,
        "methods": _values("methods", methods or design.methods or [base.method]),
        "seeds": _values("seeds", design.seeds if seeds is None else seeds),
    }
    for method in chosen["methods"]:
        if method not in METHODS:
            raise LamerError(f"Unknown method {method!r}. Choose from {', '.join(METHODS)}.")
    if not 0 <= shard[0] < shard[1]:
        raise LamerError(
            f"There is no shard {shard[0]} of {shard[1]}. Count from 0: for example, two shards "
            "are 0/2 and 1/2."
        )
    folder = Workdir(out or Path("studies", Path(config).stem)).path
    if folder.exists() and (not folder.is_dir() or (folder / "config.yaml").exists()):
        raise LamerError(f"{folder} is a file or a run's workdir. Give --out a folder for studies.")
    stem = "sweep" if source is None else Path(source).stem
    name = urllib.parse.quote("-".join([stem, *varied]), safe="")[:_LONGEST_NAME]
    by_method = load_by_method(str(tuned)) if tuned else {}
    design = design.model_copy(update=chosen)
    return Request(name, design, overrides, by_method, str(folder), shard, base, source in BUILT_IN)


def _values(name: str, given: Any) -> list[Any]:
    """Returns the distinct values of `given` in order, with NumPy's scalars as Python's."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise LamerError(
            f"{name} must be a list of values, but it is {given!r:.60}. Put the value in a list."
        )
    values = [value.item() if hasattr(value, "item") else value for value in given]
    if not values:
        raise LamerError(f"The list for {name} is empty. Give at least one value.")
    return list({repr(value): value for value in values}.values())
