"""Migrates the configs that earlier releases have stored. No other code knows their formats."""

import json
from typing import Any

from lamer_jax import console
from lamer_jax.config import secrets
from lamer_jax.config.mix import LISTS
from lamer_jax.config.reading import Settings

REMOVED_KEYS = ("train.attention",)  # A file may still have these.
_VERSIONED = ("dataset", "gem", "textarena")


def migrated(settings: Settings, in_workdir: bool) -> Settings:
    """Returns the settings of a config file as this release would have stored them."""
    settings = _with_one_key_for_attention(settings)
    if in_workdir and "unset" not in settings:
        settings = _with_the_defaults_of_0_2(settings)
    if in_workdir and "prompt.version" not in settings:
        settings = settings | {"prompt.version": ("1", "the workdir")}
    return settings


def _with_one_key_for_attention(settings: Settings) -> Settings:
    """Moves `train.attention`, the update's kernel up to release 0.2.0, into `model.attention`."""
    settings = dict(settings)
    in_update, origin = settings.pop("train.attention", (None, ""))
    in_rollout, _ = settings.get("model.attention", (None, ""))
    if in_update == "blockwise" and in_rollout != "blockwise":
        settings["model.attention"] = ("blockwise_update", origin)
    return settings


def _with_the_defaults_of_0_2(settings: Settings) -> Settings:
    """Returns the settings of a run of release 0.2, with the keys whose defaults differ marked.

    Those keys are listed in `unset`, so a command that does not set them gets the run's values.
    """
    values: dict[str, Any] = {key: value for key, (value, _) in settings.items()}
    changes = _environment_changes(values)
    changes["unset"] = "env.version"
    if values.get("credit.invalid_penalty") == "0.5":
        changes["unset"] = "credit.invalid_penalty env.version"
    for key in LISTS:
        entries = json.loads(values.get(key) or "[]")
        for entry in entries:
            entry |= _environment_changes(entry)
        if entries:
            changes[key] = json.dumps(entries)
    return settings | {key: (value, "the workdir") for key, value in changes.items()}


def _environment_changes(values: dict[str, Any]) -> dict[str, str]:
    """Returns the changes that migrate one environment from release 0.2.

    The run keeps its tasks and splits, and loses any secrets that the release stored in `env.args`.
    """
    changes = {}
    if values.get("env.name") in _VERSIONED or values.get("env.grader") or values.get("env.levels"):
        changes["env.version"] = "1"
    if values.get("env.args"):
        stored_arguments = json.loads(values["env.args"])
        arguments = secrets.removed(stored_arguments)
        if arguments != stored_arguments:
            console.say_once(
                "This run's env.args contains a secret, which is ignored. Revoke the secret, "
                "because it is still stored in the workdir."
            )
        changes["env.args"] = json.dumps(arguments, sort_keys=True)
    return changes
