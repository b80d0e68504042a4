"""Reads a config from a preset or a YAML file, with overrides, and writes it back.

Values are read as text and given their type by the schema. YAML's own guesses would make `1e-6`
a string and `010` an eight.
"""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic
import yaml
from etils import epath

from lamer_jax import console
from lamer_jax.config import METHODS, Config, mix, secrets, stored
from lamer_jax.config.games import GAMES
from lamer_jax.config.keys import KEYS, suggest
from lamer_jax.config.layers import resolve
from lamer_jax.config.reading import Settings, of_node, of_overrides
from lamer_jax.config.task import ADAPTED, MEASURED
from lamer_jax.config.yaml_text import read_mapping
from lamer_jax.errors import LamerError, first_line

PRESETS = Path(__file__).parent / "presets"
_ARGUMENT = "env.args."


def presets() -> list[str]:
    """The names of the configs that come with the package."""
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def flatten(config: Config) -> dict[str, Any]:
    """Every setting under its dotted key."""

    def walk(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in tree.items():
            if isinstance(value, dict):
                yield from walk(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    return dict(walk(config.model_dump(), ""))


def read_config(source: str | os.PathLike | None, overrides: Mapping[str, Any]) -> Config:
    """Returns what `load_config` does, but allows idle keys and any code."""
    return with_game_defaults([settings for _, settings in read_files(source)], overrides)


def with_game_defaults(layers: list[Settings], overrides: Mapping[str, Any]) -> Config:
    """Resolves the layers over the defaults of the games that they name.

    The whole config gets those that all training games share, so a suite changes nothing in it. An
    entry of a list gets its own game's where those differ.
    """
    config = _resolve(layers, overrides)
    games = {name: GAMES[each.env.name] for name, each in environments(config).items()}
    if not any(game.sampled for game in games.values()):
        return config
    trained = [entry.name for entry in entries(config, mix.MIX)] or [""]
    first, *others = (games[name] for name in trained)
    shared = {k: v for k, v in first.defaults.items() if all(k in g.defaults for g in others)}
    defaults = {**dict.fromkeys(MEASURED), **shared, "unset": " ".join(ADAPTED)}
    layers = [{k: (v, "the defaults") for k, v in defaults.items()}, *layers]
    given = {*overrides, *(key for layer in layers[1:] for key in layer)}
    own = {}
    for listed in mix.LISTS:
        for name, _, settings in entries(config, listed):
            wanted = {key: str(KEYS[key].default) for key in shared} | dict(games[name].defaults)
            for key, value in wanted.items():
                applies = listed == mix.MIX or not key.startswith("credit.")
                if applies and value != shared.get(key) and key not in {*given, *settings}:
                    own[f"{listed}.{name}.{key}"] = value
    return _resolve(layers, {**overrides, **own})


def with_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    return _resolve([_as_text(config)], overrides)


def with_settings(config: Config, settings: Mapping[str, Mapping[str, Any]]) -> Config:
    """With some keys changed for each environment, by its name in `environments`."""
    prefixes = {
        entry.name: f"{key}.{entry.name}." for key in mix.LISTS for entry in entries(config, key)
    }
    overrides = {
        prefixes.get(name, "") + key: value
        for name, own in settings.items()
        for key, value in own.items()
    }
    return with_overrides(config, overrides) if overrides else config


def with_chosen(config: Config, settings: Mapping[str, Mapping[str, Any]]) -> Config:
    """Like `with_settings`, for values that the run has chosen. Their keys stay `unset`."""
    configs = {"": config} | environments(config)
    marked = {
        name: {"unset": configs[name].unset} | dict(own) for name, own in settings.items() if own
    }
    return with_settings(config, marked)


def unmeasured(config: Config) -> list[str]:
    """The limits that are still open."""
    settings = flatten(config)
    return [key for key in MEASURED if settings[key] is None]


def entries(config: Config, key: str) -> list[mix.Entry]:
    """Those of `train.mix` or of `eval.suites`."""
    text = config.train.mix if key == mix.MIX else config.eval.suites
    return mix.read(key, text, config.env.name)


def environments(config: Config) -> dict[str, Config]:
    """A config for each environment by its name, those of training first.

    Without a mix, the name of the config's own environment is empty.
    """
    found = {} if config.train.mix else {"": config}
    for key in mix.LISTS:
        for name, _, settings in entries(config, key):
            own = of_overrides(dict.fromkeys(mix.LISTS) | settings, f"its entry of {key}")
            try:
                found[name] = resolve([_as_text(config), own])
            except LamerError as error:
                raise LamerError(f"{name}: {error}") from None
    return found


def _as_text(config: Config) -> Settings:
    return {k: (v if v is None else str(v), "the config") for k, v in flatten(config).items()}


def _resolve(layers: list[Settings], overrides: Mapping[str, Any]) -> Config:
    """An override may be for one environment of a list, as in `train.mix.NAME.weight`."""
    within = (f"{mix.MIX}.", f"{mix.SUITES}.", _ARGUMENT)
    inner = {k: v for k, v in overrides.items() if k.startswith(within)}
    layers = [*layers, of_overrides({k: v for k, v in overrides.items() if k not in inner})]
    config = resolve(layers)
    for key, value in inner.items():
        layers.append(
            (_argument if key.startswith(_ARGUMENT) else _within_entry)(config, key, value)
        )
        config = resolve(layers)
    if config.train.mix or config.eval.suites:
        config = resolve([*layers, _typed_lists(config)])
    for own in environments(config).values():
        places = {"args": json.loads(own.env.args), "id": own.env.id, "data": own.env.data}
        secrets.refuse(places, "env")
    overlays = [layer["overlay"][0] for layer in layers if "overlay" in layer]
    for name, _, settings in entries(config, mix.MIX):
        for key in sorted(settings.keys() & overrides.keys()):
            console.say_once(
                f"{name} keeps its own {key}. To change that, set {mix.MIX}.{name}.{key}."
            )
        game = settings.get("env.name", config.env.name)
        if any(overlays[-1:]) and GAMES[game].release != GAMES[config.env.name].release:
            raise LamerError(
                f"overlay stands for the settings of {config.env.name}, and {name} in {mix.MIX} "
                "would need others. Remove it, and give each environment its keys."
            )
    return config


def _argument(config: Config, key: str, value: Any) -> Settings:
    changed = json.loads(config.env.args) | {key.removeprefix(_ARGUMENT): value}
    return of_overrides({"env.args": changed})


def _within_entry(config: Config, key: str, value: Any) -> Settings:
    listed = ".".join(key.split(".")[:2])
    name, _, setting = key.removeprefix(f"{listed}.").partition(".")
    found = {each["name"]: each for each in json.loads(mix.write(entries(config, listed)) or "[]")}
    if name not in found or not setting:
        raise LamerError(
            f"{key} names no key of an environment of {listed}. Write {listed}.NAME.KEY, with "
            f"one of its names: {', '.join(found) or 'it has none'}."
        )
    if setting == "weight" and str(value).startswith("{"):
        (entry,) = json.loads(of_overrides({listed: f"[{{weight: {value}}}]"})[listed][0] or "")
        value = entry["weight"]
    found[name][setting] = value
    return of_overrides({listed: list(found.values())})


def _typed_lists(config: Config) -> Settings:
    """With each value as its environment's config has it, so that equal lists are equal text."""
    lists = {key: entries(config, key) for key in mix.LISTS}
    mix.check(*lists.values())
    resolved = {name: flatten(each) for name, each in environments(config).items()}
    for name, _, settings in (*lists[mix.MIX], *lists[mix.SUITES]):
        settings.update({key: resolved[name][key] for key in settings})
    return {key: (mix.write(listed), "the config") for key, listed in lists.items()}


def preset_text(name: str) -> str:
    if name not in presets():
        raise LamerError(
            f"There is no preset {name!r}.{suggest(name, presets())} See `lamer presets`."
        )
    return (PRESETS / f"{name}.yaml").read_text(encoding="utf-8")


def validated(config: Config) -> Config:
    """Pydantic's `model_copy` checks nothing, and could name a method without its set-up."""
    try:
        config = Config.model_validate(config.model_dump())
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key, cause = (
            ".".join(map(str, problem["loc"])),
            problem["msg"].removeprefix("Value error, "),
        )
        raise LamerError(f"In {key or 'the config'}, {cause}. Or use load_config.") from None
    mix.check(*(entries(config, key) for key in mix.LISTS))
    return config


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
        found[method] = {key: value for key, (value, _) in of_node(node, path).items()}
        for key in found[method].keys() & {"seed", "method", "extends"}:
            raise LamerError(f"{key} cannot be set for one method ({origin}). Remove it.")
    return found


def to_yaml(config: Config) -> str:
    """The resolved config, which `load_config` reads back."""
    tree = config.model_dump()
    for section, name in (key.split(".") for key in mix.LISTS):
        tree[section][name] = json.loads(tree[section][name] or "null")
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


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


def _find(source: str, folder: Any) -> Any:
    """A path of `pathlib` or, in a bucket, of `epath`."""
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
    """Returns each file that this one extends, and then this one, with their settings."""
    if path.resolve() in chain:
        raise LamerError(f"{path} extends itself. Remove one `extends`.")
    settings = of_node(read_mapping(path), path)
    if is_in_a_workdir(path):
        settings = stored.migrated(settings)
    base, _ = settings.pop("extends", (None, ""))
    inherited = _read(_find(base, path.parent), (*chain, path.resolve())) if base else []
    return [*inherited, (path, settings)]


def is_in_a_workdir(path: Path) -> bool:
    """Returns whether a config file is a run's own."""
    return (path.parent / "format.json").exists()
