"""Reads a config from a preset or a YAML file, with overrides, and writes it back.

Values are read as text and given their type by the schema. YAML's own guesses would make `1e-6`
a string and `010` an eight.
"""

import difflib
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic
import yaml
from etils import epath

from lamer_jax import console
from lamer_jax.config import METHODS, Config
from lamer_jax.config.games import GAMES
from lamer_jax.config.keys import KEYS
from lamer_jax.config.task import applies
from lamer_jax.config.yaml_text import NULLS, arguments, read_mapping
from lamer_jax.errors import LamerError, first_line

_PRESETS = Path(__file__).parent / "presets"
_PATHS = ("env.levels", "env.data", "train.warm_start.trials")
PLACES = (*_PATHS, "model.name")  # the keys that can name a file or a folder
_CODE = ("env.entry", "credit.advantage_function")
_MOST_LEVELS = 6  # from a config in a study's run up to the folder in which the study was started
_DIRECTIVES = ("extends", "overlay")  # They stand for other keys, and are not in a `Config`.
# Where the authors' scripts differ from their paper in every game.
_RELEASE = {"credit.rule": "release", "trial.memory": "reflections"}

_say_once = functools.cache(console.say)
_Settings = dict[str, tuple[str | None, str]]  # each key's text, and where it was set


def presets() -> list[str]:
    """The names of the configs that come with the package."""
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def flatten(config: Config) -> dict[str, Any]:
    """Every setting under its dotted key."""

    def walk(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            if isinstance(value, dict):
                yield from walk(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    return dict(walk(config.model_dump(), ""))


def load_config(source: str | os.PathLike, overrides: Mapping[str, Any] | None = None) -> Config:
    """Reads a preset or a YAML file, and applies overrides such as `{"train.steps": 50}`."""
    return _resolve(_read(_find(str(source), Path()), ()), overrides or {})


def with_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    settings = flatten(config).items()
    return _resolve(
        [{k: (v if v is None else str(v), "the config") for k, v in settings}], overrides
    )


def check_for_evaluation(overrides: Mapping[str, Any]) -> None:
    for key in overrides:
        if key.startswith("sampling."):
            raise LamerError(f"{key} is for training. Use {key.replace('sampling', 'eval')}.")


def preset_text(name: str) -> str:
    if name not in presets():
        raise LamerError(
            f"There is no preset {name!r}.{_suggest(name, presets())} See `lamer presets`."
        )
    return (_PRESETS / f"{name}.yaml").read_text(encoding="utf-8")


def _resolve(layers: list[_Settings], overrides: Mapping[str, Any]) -> Config:
    settings: _Settings = {}
    for key, value in overrides.items():
        if key != "overlay":
            _check_key(key, "the overrides")
        if key in _CODE and callable(value):
            value = _importable(key, value)
        elif key == "env.args":
            value = arguments(value, "the overrides")
        blank = value == "" and key.startswith("prompt.wording.")
        settings[key] = (
            None if str(value) in NULLS and not blank else str(value),
            "the overrides",
        )
    settings = functools.reduce(_layered, _with_overlays([*layers, settings]), {})
    name, origin = settings.get("model.name", (None, ""))
    if name and name != "scratch" and os.path.isdir(folder := os.path.expanduser(name)):
        # So that the run can be resumed and evaluated from any directory.
        settings["model.name"] = (os.path.abspath(folder), origin)
    for key in _PATHS:
        if (place := settings.get(key, (None, "")))[0]:
            settings[key] = (os.path.abspath(os.path.expanduser(place[0])), place[1])
    tree: dict[str, Any] = {}
    for key, (value, _) in settings.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    try:
        return Config.model_validate(tree, strict=False)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key, message = ".".join(map(str, problem["loc"])), problem["msg"]
        if key not in settings:
            cause = message.removeprefix("Value error, ")
            raise LamerError(f"In {key or 'the config'}, {cause}.") from None
        value, origin = settings[key]
        found = "empty" if value is None else repr(value)
        need = message.removeprefix("Input ").partition(", unable to")[0]
        raise LamerError(f"{key} is {found} in {origin}, but it {need}.") from None


def validated(config: Config) -> Config:
    """Pydantic's `model_copy` checks nothing, and could name a method without its set-up."""
    try:
        return Config.model_validate(config.model_dump())
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key, cause = (
            ".".join(map(str, problem["loc"])),
            problem["msg"].removeprefix("Value error, "),
        )
        raise LamerError(f"In {key or 'the config'}, {cause}. Or use load_config.") from None


def load_by_method(source: str) -> dict[str, dict[str, str | None]]:
    """Reads a YAML file that has overrides under the name of each method."""
    path: Any = bucket_path(source) or Path(source).expanduser()
    if not path.exists() or path.is_dir():
        raise LamerError(f"{source} is not a file. Give the tuned.yaml that the study tune wrote.")
    found = {}
    for name, node in read_mapping(path).value:
        method, origin = str(name.value), f"{path}, line {name.start_mark.line + 1}"
        if method not in METHODS or method in found or not isinstance(node, yaml.MappingNode):
            raise LamerError(
                f"{origin} must name a method, once, with settings under it, like "
                f"`gigpo: {{optim.learning_rate: 1e-3}}`. The methods are {', '.join(METHODS)}."
            )
        found[method] = {key: value for key, (value, _) in _settings(node, path).items()}
        for key in found[method].keys() & {"seed", "method", "extends"}:
            raise LamerError(f"{key} cannot be set for one method ({origin}). Remove it.")
    return found


def to_yaml(config: Config) -> str:
    """The resolved config, which `load_config` reads back."""
    return yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True)


def bucket_path(path: str | os.PathLike) -> epath.Path | None:
    """None for a path on a disk."""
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


def _importable(key: str, code: Any) -> str:
    """A config is text, so that a workdir can say what its run was."""
    module, name = getattr(code, "__module__", ""), getattr(code, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is not code:
        raise LamerError(
            f"{key} must be a class or function that can be found by its name, and {code!r} is "
            "not. Define it with `class` or `def` at the top level of a module or a notebook."
        )
    return f"{module}:{name}"


def _find(source: str, folder: Any) -> Any:
    """A path of `pathlib` or, in a bucket, of `epath`."""
    if source in presets():
        return _PRESETS / f"{source}.yaml"
    path = bucket_path(source) or folder / Path(source).expanduser()
    if not path.exists() or path.is_dir():
        raise LamerError(
            f"{source!r} is neither a preset nor a file.{_suggest(source, presets())} "
            f"The presets are {', '.join(presets())}."
        )
    return path


def _read(path: Path, chain: tuple[Path, ...]) -> list[_Settings]:
    """The settings of what the file extends, and then its own."""
    if path.resolve() in chain:
        raise LamerError(f"{path} extends itself. Remove one `extends`.")
    settings = _settings(read_mapping(path), path)
    base, _ = settings.pop("extends", (None, ""))
    inherited = _read(_find(base, path.parent), (*chain, path.resolve())) if base else []
    return [*inherited, settings]


def _settings(root: yaml.MappingNode, path: Path) -> _Settings:
    settings: _Settings = {}
    seen: set[str] = set()

    def walk(mapping: yaml.MappingNode, prefix: str) -> None:
        for name, node in mapping.value:
            key, origin = f"{prefix}{name.value}", f"{path}, line {name.start_mark.line + 1}"
            if key in seen:
                raise LamerError(f"{key} is given twice ({origin}). Keep one.")
            seen.add(key)
            scalar = isinstance(node, yaml.ScalarNode)
            empty = scalar and node.style is None and node.value in NULLS
            if _is_section(key) and isinstance(node, yaml.MappingNode):
                walk(node, f"{key}.")
            elif key == "env.args":
                settings[key] = (arguments(node, origin), origin)
            elif not (_is_section(key) and empty):
                if key not in _DIRECTIVES:
                    _check_key(key, origin)
                if not scalar:
                    raise LamerError(f"{key} ({origin}) takes a single value.")
                settings[key] = (None if empty else node.value, origin)

    walk(root, "")
    for key in _PATHS:
        place, origin = settings.get(key, (None, ""))
        if place and os.path.exists(beside := path.parent / place):
            settings[key] = (str(beside), origin)
    for key in PLACES if os.path.exists(path.parent / "format.json") else ():
        place, origin = settings.get(key, (None, ""))
        if place and os.path.isabs(place) and not os.path.exists(place):
            settings[key] = (_moved_along(key, Path(place), Path(os.path.abspath(path))), origin)
    return settings


def _moved_along(key: str, place: Path, config: Path) -> str:
    """Where a workdir's file is, if a folder that holds both has been moved or renamed."""
    for start in range(1, len(place.parts)):
        for folder in config.parents[1:_MOST_LEVELS]:
            found = folder.joinpath(*place.parts[start:])
            proof = found / "config.json" if key == "model.name" else found
            if proof.exists() and found not in config.parents:
                _say_once(f"{key}: {place} is gone, so {found} is taken.")
                return str(found)
    return str(place)


def _with_overlays(layers: list[_Settings]) -> Iterator[_Settings]:
    """Puts an overlay beneath the layer that names it, so that the keys beside it win."""
    final = {key: value for layer in layers for key, (value, _) in layer.items()}
    for layer in layers:
        name, origin = layer.get("overlay", (None, ""))
        if name not in (None, "release"):
            raise LamerError(f"overlay is {name!r} in {origin}, but the only one is release.")
        if name and final["overlay"]:
            decided = METHODS.get(final.get("method") or "", {})
            game = GAMES.get(final.get("env.name") or KEYS["env.name"].default)
            keys = {**_RELEASE, **(game.release if game else {})}
            yield {key: (value, origin) for key, value in keys.items() if key not in decided}
        yield {key: setting for key, setting in layer.items() if key != "overlay"}


def _layered(inherited: _Settings, own: _Settings) -> _Settings:
    """A change of game or of method leaves behind the inherited keys that belong to either."""
    (old, _), (new, _) = (layer.get("method", (None, "")) for layer in (inherited, own))
    if new and new != old:
        decided = METHODS.get(old or "", {}) | METHODS.get(new, {})
        inherited = {key: value for key, value in inherited.items() if key not in decided}
    game, _ = own.get("env.name", (None, ""))
    if game and game != inherited.get("env.name", (KEYS["env.name"].default,))[0]:
        inherited = {
            key: value
            for key, value in inherited.items()
            if not key.startswith("env.") or applies(key.removeprefix("env."), game)
        }
    return inherited | own


def _is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in KEYS)


def _check_key(key: str, origin: str) -> None:
    if key in KEYS:
        return
    if _is_section(key):
        inside = ", ".join(known for known in KEYS if known.startswith(f"{key}."))
        raise LamerError(f"{key} ({origin}) is a section, not a value. Set one of {inside}.")
    same_name = [known for known in KEYS if known.split(".")[-1] == key.split(".")[-1]]
    sections = {known.rpartition(".")[0] for known in KEYS}
    known_keys = [*KEYS, *sections, *_DIRECTIVES]
    hint = _suggest(key, same_name, cutoff=0) or _suggest(key, known_keys)
    raise LamerError(f"Unknown config key {key} ({origin}).{hint or ' `lamer keys` lists them.'}")


def _suggest(word: str, known: list[str], cutoff: float = 0.6) -> str:
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""
