"""Settings as text, from YAML and from overrides, before the schema gives them their types."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from lamer_jax import console
from lamer_jax.config.keys import DIRECTIVES, check_key, is_section
from lamer_jax.config.mix import LISTS
from lamer_jax.config.yaml_text import NULLS, arguments, composed
from lamer_jax.errors import LamerError, first_line

PATHS = ("env.levels", "env.data", "train.warm_start.trials", "train.init_from")
PLACES = (*PATHS, "model.name")  # the keys that can name a file or a folder
_CODE = (
    *("env.entry", "credit.advantage_function", "loss.function", "optim.function"),
    *("train.filter", "train.callback", "env.grader"),
)
_MOST_LEVELS = 6  # from a config in a study's run up to the folder in which the study was started
_OVERRIDES = "the overrides"

Settings = dict[str, tuple[str | None, str]]  # each key's text, and where it was set


def of_overrides(overrides: Mapping[str, Any], origin: str = _OVERRIDES) -> Settings:
    settings: Settings = {}
    for key, value in overrides.items():
        if key != "overlay":
            check_key(key, origin)
        if key in _CODE and callable(value):
            value = _importable(key, value)
        elif key == "env.args":
            value = arguments(value, origin)
        elif key in LISTS:
            value = _listed(key, _as_node(key, value), None)
        blank = value == "" and key.startswith("prompt.wording.")
        settings[key] = (None if str(value) in NULLS and not blank else str(value), origin)
    return settings


def of_node(root: yaml.MappingNode, path: Path | None) -> Settings:
    """`path` is the file that it is from, if any."""
    settings: Settings = {}
    seen: set[str] = set()

    def walk(mapping: yaml.MappingNode, prefix: str) -> None:
        for name, node in mapping.value:
            key, origin = f"{prefix}{name.value}", _origin(name, path)
            if key in seen:
                raise LamerError(f"{key} is given twice ({origin}). Keep one.")
            seen.add(key)
            if is_section(key) and isinstance(node, yaml.MappingNode):
                walk(node, f"{key}.")
            elif key == "env.args":
                settings[key] = (arguments(node, origin), origin)
            elif key in LISTS:
                settings[key] = (_listed(key, node, path), origin)
            elif not (is_section(key) and _is_empty(node)):
                if key not in DIRECTIVES:
                    check_key(key, origin)
                settings[key] = (_text(key, node, origin), origin)

    walk(root, "")
    return settings if path is None else _located(settings, path)


def _listed(key: str, node: yaml.Node | None, path: Path | None) -> str | None:
    """A list of environments as JSON, with dotted keys and every value as text."""
    if node is None or _is_empty(node):
        return None
    items: list[Any] = node.value if isinstance(node, yaml.SequenceNode) else [None]
    if not all(isinstance(item, yaml.MappingNode) for item in items):
        raise LamerError(
            f"{key} ({_origin(node, path)}) takes a list with the settings of each environment, "
            "like [{name: small, env.size: 5}, {name: large, env.size: 7}]."
        )
    return json.dumps([_entry(item, path) for item in items])


def _entry(item: yaml.MappingNode, path: Path | None) -> dict[str, Any]:
    own: dict[str, Any] = {}
    rest = []
    for name, node in item.value:
        key, origin = name.value, _origin(name, path)
        if key in own:
            raise LamerError(f"{key} is given twice ({origin}). Keep one.")
        if key == "weight" and isinstance(node, yaml.MappingNode):
            own[key] = {step.value: _text(key, value, origin) for step, value in node.value}
        elif key in ("name", "weight"):
            own[key] = _text(key, node, origin)
        else:
            if "." not in key and not is_section(key):
                check_key(key, origin, also=("name", "weight"))
            rest.append((name, node))
    settings = of_node(yaml.MappingNode(item.tag, rest), path)
    return own | {key: value for key, (value, _) in settings.items()}


def _as_node(key: str, given: Any) -> yaml.Node | None:
    """Of a list that is given in Python, or as YAML on the command line."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return _importable("env.entry", value) if callable(value) else str(value)

    try:
        if not isinstance(given, str):
            given = json.dumps(given, default=plain, ensure_ascii=False)
        return composed(given)
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise LamerError(
            f"Cannot read {key} ({_OVERRIDES}): {first_line(error)}. Give a list, like "
            "[{name: small, env.size: 5}, {name: large, env.size: 7}]."
        ) from None


def _text(key: str, node: yaml.Node, origin: str) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise LamerError(f"{key} ({origin}) takes a single value.")
    return None if _is_empty(node) else node.value


def _is_empty(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None and node.value in NULLS


def _origin(node: yaml.Node, path: Path | None) -> str:
    return _OVERRIDES if path is None else f"{path}, line {node.start_mark.line + 1}"


def _located(settings: Settings, path: Path) -> Settings:
    """With the paths that are beside the file, or that have moved along with its workdir."""
    for key in PATHS:
        place, origin = settings.get(key, (None, ""))
        if place and "://" not in place and os.path.exists(beside := path.parent / place):
            settings[key] = (str(beside), origin)
    for key in PLACES if os.path.exists(path.parent / "format.json") else ():
        place, origin = settings.get(key, (None, ""))
        # An earlier run may be deleted, so a folder of its name need not be that run.
        if (
            place
            and os.path.isabs(place)
            and not os.path.exists(place)
            and key != "train.init_from"
        ):
            settings[key] = (_moved_along(key, Path(place), Path(os.path.abspath(path))), origin)
    return settings


def _moved_along(key: str, place: Path, config: Path) -> str:
    """Where a workdir's file is, if a folder that holds both has been moved or renamed."""
    for start in range(1, len(place.parts)):
        for folder in config.parents[1:_MOST_LEVELS]:
            found = folder.joinpath(*place.parts[start:])
            proof = found / "config.json" if key == "model.name" else found
            if proof.exists() and found not in config.parents:
                console.say_once(f"{key}: {place} is gone, so {found} is taken.")
                return str(found)
    return str(place)


def _importable(key: str, code: Any) -> str:
    """A config is text, so that a workdir can say what its run was."""
    module, name = getattr(code, "__module__", ""), getattr(code, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is not code:
        raise LamerError(
            f"{key} must be a class or function that can be found by its name, and {code!r} is "
            "not. Define it with `class` or `def` at the top level of a module or a notebook."
        )
    return f"{module}:{name}"
