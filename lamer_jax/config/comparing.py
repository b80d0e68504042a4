"""Compares configs, and carries over the values that a stored run has chosen."""

import os
from collections.abc import Mapping
from typing import Any

from lamer_jax.config import Config
from lamer_jax.config.keys import ADJUSTABLE, DEFAULTS
from lamer_jax.config.mix import LISTS
from lamer_jax.config.overrides import environments, flatten, with_chosen
from lamer_jax.config.reading import PLACES
from lamer_jax.config.task import LIMITS

_MAX_LISTED = 4  # how many differences a message spells out


def essentials(config: Config) -> dict[str, Any]:
    """Returns the settings that identify an experiment, by their dotted keys.

    Adjustable keys and growing limits are left out. So are keys at their defaults, so that adding
    a key to the package does not change the result.
    """
    ignored = (*ADJUSTABLE, *growing_limits(config))
    return {
        key: value
        for key, value in flatten(config).items()
        if key not in ignored and value != DEFAULTS[key]
    }


def growing_limits(config: Config) -> list[str]:
    """Returns the token limits that grow instead of cutting text, and so do not affect results."""
    return [key for key in LIMITS if config.is_unset(key)]


def arm_of(config: Config) -> tuple[dict[str, Any], int]:
    """Returns a value that is equal for runs that differ only in their seed."""
    return essentials(config.model_copy(update={"seed": 0})), config.last_step


def differences(
    old: Config, new: Config, only: tuple[str, ...] = ("",), but: tuple[str, ...] = ()
) -> str:
    """Returns a message that lists the changed settings, or an empty string if there are none.

    It compares the keys that start with a prefix in `only` and with no prefix in `but`.
    """
    before, after = _by_environment(old), _by_environment(new)
    changes = []
    for prefix, key in before | after:
        if not key.startswith(only) or key.startswith(but):
            continue
        old_value = before.get((prefix, key), "unset")
        new_value = after.get((prefix, key), "unset")
        if not _has_moved(key, old_value, new_value) and old_value != new_value:
            changes.append(f"{prefix}{key} is {old_value} there, not {new_value}")
    message = "; ".join(changes[:_MAX_LISTED])
    if len(changes) > _MAX_LISTED:
        message += f"; and {len(changes) - _MAX_LISTED} more"
    return message


def _by_environment(config: Config) -> dict[tuple[str, str], Any]:
    """Returns every setting under a pair of a prefix and a key.

    The prefix is empty for a setting of the whole config. For a setting of an entry in a list of
    environments, it names that entry, as in `train.mix.NAME.`.
    """
    values = {("", key): value for key, value in flatten(config).items()}
    for list_key in LISTS:
        values["", list_key] = [entry.name for entry in config.get(list_key)]
        for entry in config.get(list_key):
            settings = entry.settings.copy() | {"weight": dict(entry.weight)}
            for key, value in settings.items():
                values[f"{list_key}.{entry.name}.", key] = value
    return values


def _has_moved(key: str, old: Any, new: Any) -> bool:
    """Returns whether `key` names a file or folder that has moved from `old` to `new`.

    Only the paths are compared here. The run's digests check the contents.
    """
    if key not in PLACES or not (old and new and os.path.isabs(old) and os.path.isabs(new)):
        return False
    return os.path.basename(old) == os.path.basename(new) and not os.path.exists(old)


def with_choices_of(stored: Config, config: Config) -> Config:
    """Returns `config` with the values that a `stored` run has chosen for keys that are unset."""
    stored_configs = {"": stored} | environments(stored)
    entry_settings = {entry.name: entry.settings for key in LISTS for entry in stored.get(key)}
    ignored = (*ADJUSTABLE, "env.version")
    chosen = {}
    for name, env_config in ({"": config} | environments(config)).items():
        if name not in stored_configs:
            continue
        stored_values = entry_settings[name] if name else flatten(stored)
        if differences(stored_configs[name], env_config, only=("env.",), but=ignored):
            # In another environment, the weights still need the wording that they have learned.
            stored_values = {"prompt.version": stored_values.get("prompt.version")}
        chosen[name] = _chosen_before(env_config, stored_configs[name], stored_values)
    return with_chosen(config, chosen)


def _chosen_before(
    config: Config, stored: Config, stored_values: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the values of a `stored` run that take the place of unset keys in `config`."""
    current = flatten(config)
    chosen = {}
    for key in config.unset.split():
        if stored_values.get(key) is None:
            continue
        if current[key] is None or key in ("env.version", "prompt.version"):
            chosen[key] = stored_values[key]
        elif stored.is_unset(key):
            if key in LIMITS:  # A limit may have grown since the run was stored.
                chosen[key] = max(current[key], flatten(stored)[key])
            else:
                chosen[key] = stored_values[key]
    return chosen
