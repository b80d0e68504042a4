"""Loads a user's config, and refuses keys that have no effect and code that is not trusted."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lamer_jax.config import Config, mix, trust
from lamer_jax.config.files import (
    PRESETS,
    entries,
    environments,
    is_in_a_workdir,
    read_config,
    read_files,
    with_game_defaults,
)
from lamer_jax.config.idle import idle_in_evaluation, why_idle
from lamer_jax.config.keys import KEYS
from lamer_jax.config.reading import Settings
from lamer_jax.errors import LamerError

_RESOLVED_SHARE = 0.7  # A file with more than this share of all keys is a resolved config.


def load_config(
    source: str | os.PathLike | None,
    overrides: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Config:
    """Reads a preset or a YAML file, and applies overrides such as `{"train.steps": 50}`.

    Without a source, it begins with the defaults. A key that you set and that can have no effect is
    refused. A workdir's config that names code which you have never run needs `trust_remote_code`.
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
        name, own_key = _of_entry(key)
        if name is None:
            heirs = [own for name, own in configs.items() if key not in _own_settings(config, name)]
            reason = why_idle(heirs, key) if heirs else "every environment has its own"
        else:
            reason = why_idle([configs[name]], own_key) if name in configs else None
        if reason:
            raise LamerError(f"{key} has no effect, as {reason}. Remove it.")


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
            later = [key for _, each in files[number:] for key in each]
            check_trust(config, path.parent, [*later, *overrides], trust_remote_code)


def refuse_idle_in_files(source: str | os.PathLike | None, configs: Iterable[Config]) -> None:
    """Raises an error if a key that the user has written in a file has no effect.

    It has to have one in some of the `configs` that were made from the file, or in the file alone.
    """
    files, configs = read_files(source), list(configs)
    for number, (path, settings) in enumerate(files, 1):
        is_resolved = len(settings) > _RESOLVED_SHARE * len(KEYS)
        if path.parent == PRESETS or is_resolved or is_in_a_workdir(path):
            continue
        with contextlib.suppress(LamerError):  # A file may need its overrides.
            alone = with_game_defaults([each for _, each in files[:number]], {})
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
    """Checks the code under `keys` of a config from `workdir`. The user has set those `named`."""
    named = set(named)
    for name, own in environments(config).items():
        lists = [key for key in mix.LISTS if name in [e.name for e in entries(config, key)]]
        stored = []
        for key in keys:
            ways = {f"{listed}.{name}.{key}" for listed in lists}
            ways |= {*lists} if key in _own_settings(config, name) else {key}
            if not ways & named:
                stored.append(key)
        trust.check(trust.named_by([own], stored), workdir, trust_remote_code)


def _of_entry(key: str) -> tuple[str | None, str]:
    """Splits a key such as `train.mix.NAME.trial.turns` into the name and the rest."""
    for listed in mix.LISTS:
        if key.startswith(f"{listed}."):
            name, _, rest = key.removeprefix(f"{listed}.").partition(".")
            return name, rest
    return None, key


def _own_settings(config: Config, name: str) -> dict[str, Any]:
    found = (e.settings for key in mix.LISTS for e in entries(config, key) if e.name == name)
    return next(found, {})


def _written_keys(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields each key of a file, also those within a list of environments, and where it is."""
    for key, (value, origin) in settings.items():
        yield key, origin
        for entry in json.loads(value or "[]") if key in mix.LISTS else ():
            name = entry.get("name") or entry.get("env.name")
            yield from ((f"{key}.{name}.{own}", origin) for own in entry if name)


def check_for_evaluation(overrides: Mapping[str, Any], restored: bool, credited: bool) -> None:
    """Whether the weights are `restored` from a checkpoint, and the steps get their returns."""
    for key in overrides:
        if key.startswith("sampling."):
            raise LamerError(f"{key} is for training. Use {key.replace('sampling', 'eval')}.")
        if reason := idle_in_evaluation(key, restored, credited):
            raise LamerError(f"{key} has no effect here. {reason} Remove it.")
