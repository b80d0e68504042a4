"""Migrates the config of a workdir that an earlier release has written."""

import json
from typing import Any

from lamer_jax import console
from lamer_jax.config import secrets
from lamer_jax.config.mix import LISTS
from lamer_jax.config.reading import Settings

_VERSIONED = ("dataset", "gem", "textarena")


def migrated(settings: Settings) -> Settings:
    """Returns the settings of a workdir's config as this release would have stored them."""
    if "unset" in settings:
        return settings
    values: dict[str, Any] = {key: value for key, (value, _) in settings.items()}
    changes = _of_one_environment(values)
    # The defaults of these keys have changed. A command that leaves them unset gets the run's.
    changes["unset"] = "env.version"
    if values.get("credit.invalid_penalty") == "0.5":
        changes["unset"] = "credit.invalid_penalty env.version"
    for key in LISTS:
        entries = json.loads(values.get(key) or "[]")
        for entry in entries:
            entry |= _of_one_environment(entry)
        if entries:
            changes[key] = json.dumps(entries)
    return settings | {key: (value, "the workdir") for key, value in changes.items()}


def _of_one_environment(values: dict[str, Any]) -> dict[str, str]:
    """The run keeps its tasks and splits, and loses the secrets that could be stored then."""
    changes = {}
    if values.get("env.name") in _VERSIONED or values.get("env.grader") or values.get("env.levels"):
        changes["env.version"] = "1"
    if values.get("env.args"):
        arguments = secrets.removed(json.loads(values["env.args"]))
        if arguments != json.loads(values["env.args"]):
            console.say_once(
                "A secret in this run's env.args is left out. Revoke it, as it is stored."
            )
        changes["env.args"] = json.dumps(arguments, sort_keys=True)
    return changes
