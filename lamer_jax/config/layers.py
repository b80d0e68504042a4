"""Merges layers of settings into a typed config. Each layer overrides those that it extends."""

import json
import os
from collections.abc import Iterator
from typing import Any

import pydantic

from lamer_jax.config import METHODS, Config, mix
from lamer_jax.config.games import GAMES
from lamer_jax.config.keys import DEFAULTS
from lamer_jax.config.learning import usual_loss
from lamer_jax.config.reading import PATHS, Settings
from lamer_jax.config.task import ADAPTED
from lamer_jax.errors import LamerError

# Where the authors' scripts differ from their paper in every game.
_RELEASE = {"credit.rule": "release", "trial.memory": "reflections"}


def resolve(layers: list[Settings]) -> Config:
    """Returns the config that the layers make. A later layer overrides the earlier ones."""
    settings: Settings = {}
    for layer in _with_overlays(layers):
        settings = _merge(settings, layer)
    settings = _without_other_games(_with_absolute_paths(settings))
    tree = _as_tree(settings)
    try:
        return Config.model_validate(tree, strict=False)
    except pydantic.ValidationError as error:
        key, cause = first_problem(error)
        if key not in settings:
            raise LamerError(f"In {key or 'the config'}, {cause}.") from None
        value, origin = settings[key]
        shown = "empty" if value is None else repr(value)
        requirement = cause.removeprefix("Input ").partition(", unable to")[0]
        raise LamerError(f"{key} is {shown} in {origin}, but it {requirement}.") from None


def first_problem(error: pydantic.ValidationError) -> tuple[str, str]:
    """Returns the dotted key and the cause of the first error in a `Config`."""
    problem = error.errors()[0]
    path = list(map(str, problem["loc"]))
    if len(path) > 1 and path[0] == "env":
        del path[1]  # Pydantic names the member of the union there.
    return ".".join(path), problem["msg"].removeprefix("Value error, ")


def _as_tree(settings: Settings) -> dict[str, Any]:
    """Returns the settings as nested dictionaries, with the lists and `env.args` parsed."""
    game, _ = settings["env.name"]
    tree: dict[str, Any] = {}
    for key, (text, _) in settings.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        if key in mix.LISTS:
            branch[name] = mix.read(key, text, str(game))
        elif key == "env.args":
            branch[name] = json.loads(text or "{}")
        else:
            branch[name] = text
    return tree


def _with_absolute_paths(settings: Settings) -> Settings:
    """Makes local paths absolute, so that a run can be resumed and evaluated from any folder."""
    settings = dict(settings)
    name, origin = settings.get("model.name", (None, ""))
    if name and name != "scratch" and os.path.isdir(os.path.expanduser(name)):
        settings["model.name"] = (os.path.abspath(os.path.expanduser(name)), origin)
    for key in PATHS:
        path, origin = settings.get(key, (None, ""))
        if path and "://" not in path:
            settings[key] = (os.path.abspath(os.path.expanduser(path)), origin)
    return settings


def _without_other_games(settings: Settings) -> Settings:
    """Drops the keys of other kinds of environment, and refuses one that is not at its default.

    Such a setting would change nothing, and must not pass for a result.
    """
    game, origin = settings.get("env.name", (DEFAULTS["env.name"], "the defaults"))
    if game not in GAMES:
        shown = "empty" if game is None else repr(game)
        names = ", ".join(map(repr, GAMES))
        raise LamerError(f"env.name is {shown} in {origin}, but it should be one of {names}.")
    kept: Settings = {"env.name": (game, origin)}
    for key, (text, key_origin) in settings.items():
        if _applies(key, game):
            kept[key] = (text, key_origin)
        elif not _text_equals(text, DEFAULTS[key]):
            raise LamerError(
                f"In env, {key.removeprefix('env.')} has no effect on {game}. Remove {key}, or use "
                "a preset that does not set it."
            )
    return kept


def _applies(key: str, game: str) -> bool:
    """Returns whether a key is outside `env`, or among the settings of that `env.name`."""
    if not key.startswith("env."):
        return True
    return game in GAMES and key.removeprefix("env.") in GAMES[game].settings.model_fields


def _with_overlays(layers: list[Settings]) -> Iterator[Settings]:
    """Yields the layers, and puts the settings of an overlay before the layer that names it.

    The other keys of that layer therefore override the overlay.
    """
    final = {key: value for layer in layers for key, (value, _) in layer.items()}
    for layer in layers:
        name, origin = layer.get("overlay", (None, ""))
        if name not in (None, "release"):
            raise LamerError(
                f"overlay is {name!r} in {origin}, but there is no such overlay: the only one is "
                "release."
            )
        if name and final["overlay"]:
            method_keys = METHODS.get(final.get("method") or "", {})
            game = GAMES.get(final.get("env.name") or DEFAULTS["env.name"])
            overlay = dict(_RELEASE)
            if game:
                overlay.update(game.release)
            yield {key: (value, origin) for key, value in overlay.items() if key not in method_keys}
        yield {key: setting for key, setting in layer.items() if key != "overlay"}


def _merge(inherited: Settings, layer: Settings) -> Settings:
    """Returns the inherited settings with one more layer over them.

    A change of method, loss or game drops the inherited keys that belong to it.
    """
    inherited = _after_method_change(inherited, layer)
    inherited = _after_loss_change(inherited, layer)
    layer = _with_implied_game(layer)
    inherited = _after_game_change(inherited, layer)
    return inherited | layer | _still_unset(inherited, layer)


def _after_method_change(inherited: Settings, layer: Settings) -> Settings:
    """Drops the keys that the old or the new method decides, if `layer` changes the method."""
    old, _ = inherited.get("method", (None, ""))
    new, _ = layer.get("method", (None, ""))
    if not new or new == old:
        return inherited
    method_keys = METHODS.get(old or "", {}) | METHODS.get(new, {})
    return {key: setting for key, setting in inherited.items() if key not in method_keys}


def _after_loss_change(inherited: Settings, layer: Settings) -> Settings:
    """Drops the keys that are at the old loss's defaults, if `layer` changes the loss."""
    old, _ = inherited.get("loss.function", (None, ""))
    old = old or "clip"
    new, _ = layer.get("loss.function", (None, ""))
    if not new or new == old:
        return inherited
    defaults = {f"loss.{key}": value for key, value in usual_loss(old).items()}
    return {
        key: (text, origin)
        for key, (text, origin) in inherited.items()
        if not (key in defaults and _text_equals(text, defaults[key]))
    }


def _with_implied_game(layer: Settings) -> Settings:
    """Adds the `env.name` that `env.entry` or `env.grader` implies, unless the layer has one."""
    if "env.name" in layer:
        return layer
    for key, game in (("env.entry", "custom"), ("env.grader", "dataset")):
        code, origin = layer.get(key, (None, ""))
        if code:
            return layer | {"env.name": (game, origin)}
    return layer


def _after_game_change(inherited: Settings, layer: Settings) -> Settings:
    """Drops the keys of `env` that the new game does not have, if `layer` changes the game."""
    old, _ = inherited.get("env.name", (DEFAULTS["env.name"], ""))
    new, _ = layer.get("env.name", (None, ""))
    if not new or new == old:
        return inherited
    return {key: setting for key, setting in inherited.items() if _applies(key, new)}


def _still_unset(inherited: Settings, layer: Settings) -> Settings:
    """Returns the setting `unset` after a layer. A null value asks the run to choose one."""
    if "unset" in layer:
        text, origin = layer["unset"]
        return {"unset": (text or "", origin)}
    inherited_text, _ = inherited.get("unset", (" ".join(ADAPTED), ""))
    unset_before = str(inherited_text).split()
    unset = []
    for key in ADAPTED:
        if key in layer:
            text, _ = layer[key]
            if text is None:
                unset.append(key)
        elif key in unset_before:
            unset.append(key)
    return {"unset": (" ".join(unset), "the config")}


def _text_equals(text: str | None, value: Any) -> bool:
    """Returns whether a setting's text equals `value`, either as it is or read as a number."""
    if isinstance(value, bool):
        return str(text).lower() == str(value).lower()
    try:
        return text == value or float(str(text)) == value
    except ValueError:
        return False
