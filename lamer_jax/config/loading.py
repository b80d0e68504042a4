"""Loads a user's config, and refuses keys that have no effect and code that is not trusted."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lamer_jax.config import Config, mix, trust
from lamer_jax.config.files import PRESETS, is_in_a_workdir, read_config, read_files
from lamer_jax.config.idle import idle_in_evaluation, why_idle
from lamer_jax.config.keys import KEYS
from lamer_jax.config.overrides import environments, with_game_defaults
from lamer_jax.config.reading import Settings
from lamer_jax.errors import LamerError

_RESOLVED_SHARE = 0.7  # A file with more than this share of all keys is a resolved config.


def load_config(
    source: str | os.PathLike | None,
    overrides: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Config:
    """Reads a preset or a YAML file, and applies overrides such as `{"train.steps": 50}`.

    Args:
        source: A preset's name or a YAML file's path. With None, every key starts at its default.
        overrides: Values by dotted key, which replace those of `source`.
        trust_remote_code: Whether a workdir's `config.yaml` may name Python code that you have
            not trained with on this machine.

    Returns:
        The checked `Config`.

    Raises:
        LamerError: If a key is unknown or has an invalid value, or if you have set a key that can
            have no effect. An example is `credit.gae_lambda` with an estimator other than PPO.
    """
    overrides = overrides or {}
    config = read_config(source, overrides)
    refuse_idle(config, overrides)
    refuse_idle_in_files(source, [config])
    check_stored_code(source, config, overrides, trust_remote_code)
    return config


def refuse_idle(config: Config, keys: Iterable[str]) -> None:
    """Raises an error if one of the keys, which the user has set, can have no effect."""
    configs = environments(config)
    for key in keys:
        entry_name, entry_key = _split_entry_key(key)
        if entry_name is None:
            inheriting = [
                env_config
                for name, env_config in configs.items()
                if key not in _entry_settings(config, name)
            ]
            reason = (
                why_idle(inheriting, key)
                if inheriting
                else "every environment has its own value for it"
            )
        elif entry_name in configs:
            reason = why_idle([configs[entry_name]], entry_key)
        else:
            reason = None
        if reason:
            raise LamerError(f"{key} has no effect, because {reason}. Remove the key.")


def check_stored_code(
    source: str | os.PathLike | None,
    config: Config,
    overrides: Mapping[str, Any],
    trust_remote_code: bool,
) -> None:
    """Refuses untrusted code, if `source` is a workdir's config or extends one."""
    files = read_files(source)
    for number, (path, _) in enumerate(files, 1):
        if is_in_a_workdir(path):
            later_keys = [key for _, settings in files[number:] for key in settings]
            check_trust(config, path.parent, [*later_keys, *overrides], trust_remote_code)


def refuse_idle_in_files(source: str | os.PathLike | None, configs: Iterable[Config]) -> None:
    """Raises an error if a key that the user has written in a file has no effect.

    A key is accepted if it has an effect in one of the `configs` that were made from the file, or
    in the config that the file makes without overrides.
    """
    files = read_files(source)
    configs = list(configs)
    for number, (path, settings) in enumerate(files, 1):
        is_resolved = len(settings) > _RESOLVED_SHARE * len(KEYS)
        if path.parent == PRESETS or is_resolved or is_in_a_workdir(path):
            continue
        with contextlib.suppress(LamerError):  # A file may need its overrides.
            alone = with_game_defaults([layer for _, layer in files[:number]], {})
            configs = [*configs, alone]
        for key, origin in _written_keys(settings):
            try:
                refuse_idle_in_all(configs, key)
            except LamerError as error:
                raise LamerError(f"{origin}: {error}") from None


def refuse_idle_in_all(configs: Iterable[Config], key: str) -> None:
    """Raises an error if a key has no effect in any of the configs."""
    errors = []
    for config in configs:
        try:
            return refuse_idle(config, [key])
        except LamerError as error:
            errors.append(error)
    raise errors[0]


def check_trust(
    config: Config,
    workdir: str | os.PathLike,
    named: Iterable[str],
    trust_remote_code: bool,
    keys: Iterable[str] = trust.OF_TRAINING,
) -> None:
    """Raises an error if a config from `workdir` names untrusted code under one of `keys`.

    `named` holds the keys that the user has set. The code that those name needs no check.
    """
    named = set(named)
    for name, env_config in environments(config).items():
        list_keys = [
            list_key
            for list_key in mix.LISTS
            if any(entry.name == name for entry in config.get(list_key))
        ]
        stored_keys = []
        for key in keys:
            # Collect the keys through which the user could have set this environment's value.
            setters = {f"{list_key}.{name}.{key}" for list_key in list_keys}
            if key in _entry_settings(config, name):
                setters.update(list_keys)
            else:
                setters.add(key)
            if setters.isdisjoint(named):
                stored_keys.append(key)
        trust.check(trust.named_by([env_config], stored_keys), workdir, trust_remote_code)


def _split_entry_key(key: str) -> tuple[str | None, str]:
    """Splits a key such as `train.mix.NAME.trial.turns` into the entry's name and the rest.

    The name is None for a key of the whole config.
    """
    for list_key in mix.LISTS:
        if key.startswith(f"{list_key}."):
            name, _, rest = key.removeprefix(f"{list_key}.").partition(".")
            return name, rest
    return None, key


def _entry_settings(config: Config, name: str) -> Mapping[str, Any]:
    """Returns the settings in which the environment `name` differs from the whole config."""
    entries = {entry.name: entry for entry in (*config.trained_entries, *config.eval.suites)}
    return entries[name].settings


def _written_keys(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields each key of a file, also those within a list of environments, and where it is."""
    for key, (value, origin) in settings.items():
        yield key, origin
        if key not in mix.LISTS:
            continue
        for entry in json.loads(value or "[]"):
            name = entry.get("name") or entry.get("env.name")
            if name:
                for entry_key in entry:
                    yield f"{key}.{name}.{entry_key}", origin


def check_for_evaluation(overrides: Mapping[str, Any], restored: bool, credited: bool) -> None:
    """Raises an error if an override has no effect on an evaluation.

    `restored` says whether the weights come from a checkpoint. `credited` says whether the trials
    are kept with their returns and advantages.
    """
    for key in overrides:
        if key.startswith("sampling."):
            raise LamerError(
                f"{key} applies only to training. Use {key.replace('sampling', 'eval')} for an "
                "evaluation."
            )
        reason = idle_in_evaluation(key, restored, credited)
        if reason:
            raise LamerError(f"{key} has no effect on this evaluation. {reason} Remove the key.")
