"""From layers of settings, each over those that it extends, to a typed config."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import pydantic

from lamer_jax.config import METHODS, Config
from lamer_jax.config.games import GAMES
from lamer_jax.config.keys import KEYS
from lamer_jax.config.learning import usual_loss
from lamer_jax.config.reading import PATHS, Settings
from lamer_jax.config.task import ADAPTED, applies
from lamer_jax.errors import LamerError

# Where the authors' scripts differ from their paper in every game.
_RELEASE = {"credit.rule": "release", "trial.memory": "reflections"}


def resolve(layers: list[Settings]) -> Config:
    settings: Settings = functools.reduce(_layered, _with_overlays(layers), {})
    name, origin = settings.get("model.name", (None, ""))
    if name and name != "scratch" and os.path.isdir(folder := os.path.expanduser(name)):
        # So that the run can be resumed and evaluated from any directory.
        settings["model.name"] = (os.path.abspath(folder), origin)
    for key in PATHS:
        place, origin = settings.get(key, (None, ""))
        if place and "://" not in place:
            settings[key] = (os.path.abspath(os.path.expanduser(place)), origin)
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
        need = message.removeprefix("Input ").removeprefix("Value error, ")
        need = need.partition(", unable to")[0]
        raise LamerError(f"{key} is {found} in {origin}, but it {need}.") from None


def _with_overlays(layers: list[Settings]) -> Iterator[Settings]:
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


def _layered(inherited: Settings, own: Settings) -> Settings:
    """A change of game, method or loss leaves behind the inherited keys that belong to it."""
    (old, _), (new, _) = (layer.get("method", (None, "")) for layer in (inherited, own))
    if new and new != old:
        decided = METHODS.get(old or "", {}) | METHODS.get(new, {})
        inherited = {key: value for key, value in inherited.items() if key not in decided}
    (old, _), (new, _) = (layer.get("loss.function", (None, "")) for layer in (inherited, own))
    if new and new != (old := old or "clip"):
        usual = {f"loss.{key}": value for key, value in usual_loss(str(old)).items()}
        inherited = {k: v for k, v in inherited.items() if not (k in usual and _is(v[0], usual[k]))}
    for key, name in (("env.entry", "custom"), ("env.grader", "dataset")):
        if "env.name" not in own and (code := own.get(key, (None, "")))[0]:
            own = own | {"env.name": (name, code[1])}
    game, _ = own.get("env.name", (None, ""))
    if game and game != inherited.get("env.name", (KEYS["env.name"].default,))[0]:
        inherited = {
            key: value
            for key, value in inherited.items()
            if not key.startswith("env.") or applies(key.removeprefix("env."), game)
        }
    return inherited | own | _still_unset(inherited, own)


def _still_unset(inherited: Settings, own: Settings) -> Settings:
    """Returns the key `unset` after a layer. A null asks for a value to be chosen."""
    if "unset" in own:
        return {"unset": (own["unset"][0] or "", own["unset"][1])}
    before = str(inherited.get("unset", (" ".join(ADAPTED),))[0]).split()
    keys = [key for key in ADAPTED if (own[key][0] is None if key in own else key in before)]
    return {"unset": (" ".join(keys), "the config")}


def _is(text: str | None, value: Any) -> bool:
    try:
        return text == value or float(str(text)) == value
    except ValueError:
        return False
