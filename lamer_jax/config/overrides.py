"""Makes configs from configs: with overrides, with defaults, and for each environment of a run."""

import json
from collections.abc import Mapping
from typing import Any

import pydantic

from lamer_jax import console
from lamer_jax.config import Config, mix, secrets
from lamer_jax.config.games import GAMES
from lamer_jax.config.keys import DEFAULTS, KEYS, flat_value
from lamer_jax.config.layers import first_problem, resolve
from lamer_jax.config.mapping import PlainMapping
from lamer_jax.config.reading import Settings, of_overrides
from lamer_jax.config.task import ADAPTED, MEASURED
from lamer_jax.errors import LamerError

_ARGUMENT_PREFIX = "env.args."


def flatten(config: Config) -> dict[str, Any]:
    """Returns the value of every key of `KEYS`, as `flat_value` gives it.

    A key that belongs to another kind of environment has its default.
    """
    fields = type(config.env).model_fields
    settings = dict(DEFAULTS)
    for key in KEYS:
        if not key.startswith("env.") or key.removeprefix("env.") in fields:
            settings[key] = flat_value(config.get(key))
    return settings


def with_game_defaults(layers: list[Settings], overrides: Mapping[str, Any]) -> Config:
    """Returns the config that the layers and overrides make, over the defaults of their games.

    The whole config gets the defaults that all training games share, so adding a suite does not
    change them. An entry of a list gets its own game's defaults where those differ.
    """
    config = _resolve(layers, overrides)
    games = {name: GAMES[env_config.env.name] for name, env_config in environments(config).items()}
    if not any(game.sampled for game in games.values()):
        return config

    first, *others = (games[entry.name] for entry in config.trained_entries)
    shared = {
        key: value
        for key, value in first.defaults.items()
        if all(key in game.defaults for game in others)
    }
    defaults = {**dict.fromkeys(MEASURED), **shared, "unset": " ".join(ADAPTED)}
    default_layer = {key: (value, "the defaults") for key, value in defaults.items()}

    given_keys = set(overrides).union(*layers)
    entry_overrides = {}
    for list_key in mix.LISTS:
        for entry in config.get(list_key):
            entry_defaults = {key: str(DEFAULTS[key]) for key in shared}
            entry_defaults.update(games[entry.name].defaults)
            for key, value in entry_defaults.items():
                applies = list_key == mix.MIX or not key.startswith("credit.")
                is_given = key in given_keys or key in entry.settings
                if applies and value != shared.get(key) and not is_given:
                    entry_overrides[f"{list_key}.{entry.name}.{key}"] = value
    return _resolve([default_layer, *layers], {**overrides, **entry_overrides})


def with_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Returns a validated copy of `config`, with overrides such as `{"train.steps": 50}`."""
    return _resolve([_as_text(config)], overrides)


def with_settings(config: Config, settings: Mapping[str, Mapping[str, Any]]) -> Config:
    """Returns `config` with some keys changed for each environment.

    `settings` maps an environment's name, as `environments` gives it, to its new values. The empty
    name stands for the whole config.
    """
    prefixes = {
        entry.name: f"{key}.{entry.name}." for key in mix.LISTS for entry in config.get(key)
    }
    overrides = {}
    for name, values in settings.items():
        for key, value in values.items():
            overrides[prefixes.get(name, "") + key] = value
    return with_overrides(config, overrides) if overrides else config


def with_chosen(config: Config, settings: Mapping[str, Mapping[str, Any]]) -> Config:
    """Returns `config` with the values that the run has chosen for each environment.

    It works like `with_settings`, except that the changed keys stay listed in `unset`.
    """
    configs = {"": config} | environments(config)
    still_unset = {
        name: {"unset": configs[name].unset} | dict(values)
        for name, values in settings.items()
        if values
    }
    return with_settings(config, still_unset)


def unmeasured(config: Config) -> list[str]:
    """Returns the token limits that are null, and wait to be measured on the environment."""
    settings = flatten(config)
    return [key for key in MEASURED if settings[key] is None]


def environments(config: Config) -> dict[str, Config]:
    """Returns a config for each environment of a run by its name, with those that train first."""
    configs = {}
    for key, entries in ((mix.MIX, config.trained_entries), (mix.SUITES, config.eval.suites)):
        for entry in entries:
            configs[entry.name] = _entry_config(config, key, entry)
    return configs


def _entry_config(config: Config, key: str, entry: mix.Entry) -> Config:
    """Returns the config of one entry of the list `key`. The result has no lists of its own."""
    if entry is mix.SOLE:
        return config
    layer = of_overrides(dict.fromkeys(mix.LISTS) | entry.settings.copy(), f"its entry of {key}")
    try:
        return resolve([_as_text(config), layer])
    except LamerError as error:
        raise LamerError(mix.about(entry.name, str(error))) from None


def _as_text(config: Config) -> Settings:
    """Returns a config as a layer of settings, which later layers can override."""
    return {
        key: (None if value is None else str(value), "the config")
        for key, value in flatten(config).items()
    }


def _resolve(layers: list[Settings], overrides: Mapping[str, Any]) -> Config:
    """Returns the checked config that the layers and the overrides make.

    An override may reach inside a value, as `train.mix.NAME.weight` and `env.args.NAME` do. Such
    overrides are applied last and one at a time, because each edits the value resolved so far.
    """
    nested_prefixes = (f"{mix.MIX}.", f"{mix.SUITES}.", _ARGUMENT_PREFIX)
    nested = {key: value for key, value in overrides.items() if key.startswith(nested_prefixes)}
    direct = {key: value for key, value in overrides.items() if key not in nested}
    layers = [*layers, of_overrides(direct)]
    config = resolve(layers)
    for key, value in nested.items():
        if key.startswith(_ARGUMENT_PREFIX):
            layers.append(_argument_layer(config, key, value))
        else:
            layers.append(_entry_layer(config, key, value))
        config = resolve(layers)
    if config.train.mix or config.eval.suites:
        config = resolve([*layers, _typed_lists(config)])
    _refuse_secrets(config)
    _check_mix(config, layers, overrides)
    return config


def _refuse_secrets(config: Config) -> None:
    """Raises an error if an environment's `id`, `data` or `args` looks like it holds a secret."""
    for env_config in environments(config).values():
        values = {key: env_config.get(f"env.{key}") for key in ("id", "data")}
        values["args"] = dict(env_config.get("env.args") or {})
        secrets.refuse(values, "env")


def _check_mix(config: Config, layers: list[Settings], overrides: Mapping[str, Any]) -> None:
    """Warns of overrides that an entry of the mix ignores, and refuses an unsuitable overlay."""
    overlay = None
    for layer in layers:
        if "overlay" in layer:
            overlay, _ = layer["overlay"]
    for name, _, settings in config.train.mix:
        for key in sorted(settings.keys() & overrides.keys()):
            console.say_once(
                f"{name} keeps its own {key}. To change that, set {mix.MIX}.{name}.{key}."
            )
        game = settings.get("env.name", config.env.name)
        if overlay and GAMES[game].release != GAMES[config.env.name].release:
            raise LamerError(
                f"overlay applies the settings for {config.env.name}, but {name} in {mix.MIX} "
                "would need others. Remove overlay, and set its keys in each environment of the "
                "mix."
            )


def _argument_layer(config: Config, key: str, value: Any) -> Settings:
    """Returns the layer that applies an override of the form `env.args.NAME`."""
    changed = dict(config.get("env.args") or {}) | {key.removeprefix(_ARGUMENT_PREFIX): value}
    return of_overrides({"env.args": changed})


def _entry_layer(config: Config, key: str, value: Any) -> Settings:
    """Returns the layer that applies an override such as `train.mix.NAME.KEY`."""
    list_key = mix.MIX if key.startswith(f"{mix.MIX}.") else mix.SUITES
    name, _, setting = key.removeprefix(f"{list_key}.").partition(".")
    entries = {entry.name: entry.as_written() for entry in config.get(list_key)}
    if name not in entries or not setting:
        raise LamerError(
            f"{key} does not name a key of an environment in {list_key}. Write "
            f"{list_key}.NAME.KEY, where NAME is one of the names in that list: "
            f"{', '.join(entries) or 'it has none'}."
        )
    if setting == "weight" and str(value).startswith("{"):
        # Weights by step are YAML. Parse them as the weight of a list with one entry.
        text, _ = of_overrides({list_key: f"[{{weight: {value}}}]"})[list_key]
        (parsed,) = json.loads(text or "")
        value = parsed["weight"]
    entries[name][setting] = value
    return of_overrides({list_key: list(entries.values())})


def _typed_lists(config: Config) -> Settings:
    """Returns a layer with both lists of environments, in which every value has its type.

    Each value is taken from its environment's resolved config, so equal lists become equal text.
    """
    mix.check(config.train.mix, config.eval.suites)
    resolved = {name: flatten(env_config) for name, env_config in environments(config).items()}
    layer: Settings = {}
    for list_key in mix.LISTS:
        entries = []
        for entry in config.get(list_key):
            typed = {key: resolved[entry.name][key] for key in entry.settings}
            entries.append(entry._replace(settings=PlainMapping(typed)))
        layer[list_key] = (mix.write(entries), "the config")
    return layer


def validated(config: Config) -> Config:
    """Returns a validated copy of a config that was built in Python.

    Pydantic's `model_copy` checks nothing, so its result could name a method and lack the settings
    that define that method.
    """
    try:
        config = Config.model_validate(config.model_dump())
    except pydantic.ValidationError as error:
        key, cause = first_problem(error)
        raise LamerError(
            f"In {key or 'the config'}, {cause}. You can also make the config with load_config, "
            "which fills in the keys that depend on each other."
        ) from None
    mix.check(config.train.mix, config.eval.suites)
    return config
