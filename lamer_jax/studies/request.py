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
from lamer_jax.studies.design import Design, read_design


class Request(NamedTuple):
    name: str  # of its files
    design: Design  # with the config, the methods, the seeds and the keys that were asked for
    overrides: dict[str, Any]
    tuned: dict[str, dict[str, Any]]
    out: str
    shard: tuple[int, int]
    config: Config  # before the study changes it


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
    design, overrides = Design() if source is None else read_design(source), dict(overrides or {})
    for key in overrides.keys() & {"seed", "method"}:
        raise LamerError(f"A study sets {key} itself. Use --{key}s.")
    if not isinstance(config := config or design.config, str | os.PathLike):
        raise LamerError(f"Give --config: a YAML file, or one of {', '.join(presets())}.")
    if design.tunes and overrides.get("eval.split", "validation") != "validation":
        raise LamerError("A study that tunes chooses on the validation split. Remove eval.split.")
    base = read_config(config, overrides)
    check_stored_code(config, base, overrides, trust_remote_code)
    if base.method != "lamer" and (design.methods or methods):
        raise LamerError(f"{config} sets method. Remove that, and use --methods.")
    if not base.eval.every:
        raise LamerError("A study compares evaluations. Set eval.every above 0.")
    if base.eval.memory != "own":
        raise LamerError("The study memory sets eval.memory itself. Remove that key.")
    if tuned and design.tunes:
        raise LamerError("The study tune starts from the config's settings. Remove --tuned.")

    varied = {key: _values(key, values) for key, values in (vary or {}).items()}
    chosen = {
        "config": str(config),
        "vary": design.vary | varied,
        "methods": _values("methods", methods or design.methods or [base.method]),
        "seeds": _values("seeds", design.seeds if seeds is None else seeds),
    }
    if unknown := [method for method in chosen["methods"] if method not in METHODS]:
        raise LamerError(f"Unknown method {unknown[0]!r}. Choose from {', '.join(METHODS)}.")
    if not 0 <= shard[0] < shard[1]:
        raise LamerError(f"There is no shard {shard[0]} of {shard[1]}. Count from 0: 0/2 and 1/2.")
    folder = Workdir(out or Path("studies", Path(config).stem)).path
    if folder.exists() and (not folder.is_dir() or (folder / "config.yaml").exists()):
        raise LamerError(f"{folder} is a file or a run's workdir. Give --out a folder for studies.")
    name = "-".join(["sweep" if source is None else Path(source).stem, *varied])
    name = urllib.parse.quote(name, safe="")[:200]
    by_method = load_by_method(str(tuned)) if tuned else {}
    design = design.model_copy(update=chosen)
    return Request(name, design, overrides, by_method, str(folder), shard, base)


def _values(name: str, given: Any) -> list[Any]:
    """Each once, and NumPy's as Python's."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise LamerError(f"{name} takes a list of values, and not {given!r:.60}. Put it in [ ].")
    values = [value.item() if hasattr(value, "item") else value for value in given]
    if not values:
        raise LamerError(f"There is no value for {name}. List some.")
    return list({repr(value): value for value in values}.values())
