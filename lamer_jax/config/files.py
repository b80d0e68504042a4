"""Reads a config from a preset or a YAML file, with overrides, and writes it back.

Values are read as text and given their type by the schema. YAML's own guesses would make `1e-6`
a string and `010` an eight.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from etils import epath

from lamer_jax.config import METHODS, Config, stored
from lamer_jax.config.keys import suggest
from lamer_jax.config.overrides import with_game_defaults
from lamer_jax.config.reading import Settings, of_node
from lamer_jax.config.yaml_text import read_mapping
from lamer_jax.errors import LamerError, first_line

PRESETS = Path(__file__).parent / "presets"


def presets() -> list[str]:
    """Returns the names of the presets, in alphabetical order.

    A preset is a ready-made config that comes with the package. To load one, pass its name to
    `load_config`.
    """
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def read_config(source: str | os.PathLike | None, overrides: Mapping[str, Any]) -> Config:
    """Reads a config like `load_config`, but allows keys without effect and untrusted code."""
    return with_game_defaults([settings for _, settings in read_files(source)], overrides)


def preset_text(name: str) -> str:
    """Returns the YAML text of a preset, or raises an error if there is none of that name."""
    if name not in presets():
        raise LamerError(
            f"There is no preset {name!r}.{suggest(name, presets())} See `lamer presets`."
        )
    return (PRESETS / f"{name}.yaml").read_text(encoding="utf-8")


def load_by_method(source: str) -> dict[str, dict[str, str | None]]:
    """Reads a YAML file that has overrides under the name of each method."""
    path: Any = bucket_path(source) or Path(source).expanduser()
    if not path.exists() or path.is_dir():
        raise LamerError(
            f"{source} is not a file. Give the tuned.yaml that `lamer study tune` wrote."
        )
    by_method = {}
    for name, node in read_mapping(path).value:
        method = str(name.value)
        origin = f"{path}, line {name.start_mark.line + 1}"
        if method not in METHODS or method in by_method or not isinstance(node, yaml.MappingNode):
            raise LamerError(
                f"{origin} must name a method and give its settings, like `gigpo: "
                "{optim.learning_rate: 1e-3}`. Each method may appear only once. The methods "
                f"are {', '.join(METHODS)}."
            )
        by_method[method] = {key: value for key, (value, _) in of_node(node, path).items()}
        forbidden = by_method[method].keys() & {"seed", "method", "extends"}
        if forbidden:
            key = forbidden.pop()
            raise LamerError(f"{key} cannot be set for one method ({origin}). Remove it.")
    return by_method


def to_yaml(config: Config) -> str:
    """Returns the resolved config as YAML, which `load_config` reads back."""
    tree = config.model_dump()
    tree["train"]["mix"] = [entry.as_written() for entry in config.train.mix] or None
    tree["eval"]["suites"] = [entry.as_written() for entry in config.eval.suites] or None
    if "args" in tree["env"]:  # JSON keeps the type of each value, where YAML would guess.
        tree["env"]["args"] = str(config.get("env.args"))
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def bucket_path(path: str | os.PathLike) -> epath.Path | None:
    """Returns a `gs://` path as an `epath.Path`, or None for any other path.

    Raises an error if the bucket cannot be reached.
    """
    if not str(path).startswith("gs://"):
        return None
    try:
        epath.Path(path).exists()
    except Exception as error:  # A bucket's libraries raise many kinds.
        raise LamerError(
            f"Cannot reach {path}: {first_line(error)[:200]}. Install the extra `gcs`, and check "
            "the bucket's name and your credentials."
        ) from error
    return epath.Path(path)


def _find(source: str, folder: Any) -> Any:
    """Returns the path of a preset, or of a config file that may be relative to `folder`.

    The result is an `epath.Path` for a file in a bucket, and otherwise a `pathlib.Path`.
    """
    if source in presets():
        return PRESETS / f"{source}.yaml"
    path = bucket_path(source) or folder / Path(source).expanduser()
    if not path.exists() or path.is_dir():
        raise LamerError(
            f"{source!r} is neither a preset nor a file.{suggest(source, presets())} "
            f"The presets are {', '.join(presets())}."
        )
    return path


def read_files(source: str | os.PathLike | None) -> list[tuple[Path, Settings]]:
    """Returns the files that make up a config, each before those that extend it."""
    return [] if source is None else _read(_find(str(source), Path()), ())


def _read(path: Path, chain: tuple[Path, ...]) -> list[tuple[Path, Settings]]:
    """Returns each file that `path` extends, and then `path` itself, with their settings.

    `chain` holds the files that extend `path`, so that a cycle is detected.
    """
    if path.resolve() in chain:
        raise LamerError(f"{path} extends itself. Remove one `extends`.")
    settings = of_node(read_mapping(path), path, also=stored.REMOVED_KEYS)
    settings = stored.migrated(settings, is_in_a_workdir(path))
    base, _ = settings.pop("extends", (None, ""))
    inherited = _read(_find(base, path.parent), (*chain, path.resolve())) if base else []
    return [*inherited, (path, settings)]


def is_in_a_workdir(path: Path) -> bool:
    """Returns whether a config file is a run's own."""
    return (path.parent / "format.json").exists()
