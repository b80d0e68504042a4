"""Reads settings as text from YAML and overrides, before the schema gives them their types."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from lamer_jax import console
from lamer_jax.config.hooks import CODE_KEYS
from lamer_jax.config.keys import DIRECTIVES, check_key, is_section
from lamer_jax.config.mix import LISTS
from lamer_jax.config.yaml_text import NULLS, arguments, composed
from lamer_jax.errors import LamerError, first_line

PATHS = ("env.levels", "env.data", "train.warm_start.trials", "train.init_from")
PLACES = (*PATHS, "model.name")  # the keys that can name a file or a folder
_MOST_LEVELS = 6  # from a config in a study's run up to the folder in which the study was started
_OVERRIDES = "the overrides"

Settings = dict[str, tuple[str | None, str]]  # each key's text, and where it was set


def of_overrides(overrides: Mapping[str, Any], origin: str = _OVERRIDES) -> Settings:
    """Returns overrides as a layer of settings, and raises an error for an unknown key.

    `origin` is what error messages call the place where the values were set.
    """
    settings: Settings = {}
    for key, value in overrides.items():
        if key != "overlay":
            check_key(key, origin)
        if key in CODE_KEYS and callable(value):
            value = _importable(key, value)
        elif key == "env.args":
            value = arguments(value, origin)
        elif key in LISTS:
            value = _list_as_json(key, _as_node(key, value), None)
        # An empty wording removes that text from the prompt, where null would give the default.
        is_empty_wording = value == "" and key.startswith("prompt.wording.")
        is_null = str(value) in NULLS and not is_empty_wording
        settings[key] = (None if is_null else str(value), origin)
    return settings


def of_node(root: yaml.MappingNode, path: Path | None, also: tuple[str, ...] = ()) -> Settings:
    """Returns the settings of a YAML mapping, which is from the file `path` if there is one.

    The keys in `also` are accepted, although a config does not have them.
    """
    settings: Settings = {}
    seen: set[str] = set()

    def walk(mapping: yaml.MappingNode, prefix: str) -> None:
        for name, node in mapping.value:
            key = f"{prefix}{name.value}"
            origin = _origin(name, path)
            if key in seen:
                raise LamerError(f"{key} is given twice ({origin}). Keep one.")
            seen.add(key)
            if is_section(key) and isinstance(node, yaml.MappingNode):
                walk(node, f"{key}.")
            elif key == "env.args":
                settings[key] = (arguments(node, origin), origin)
            elif key in LISTS:
                settings[key] = (_list_as_json(key, node, path), origin)
            elif not (is_section(key) and _is_empty(node)):
                if key not in (*DIRECTIVES, *also):
                    check_key(key, origin)
                settings[key] = (_text(key, node, origin), origin)

    walk(root, "")
    return settings if path is None else _with_located_paths(settings, path)


def _list_as_json(key: str, node: yaml.Node | None, path: Path | None) -> str | None:
    """Returns a list of environments as JSON, with dotted keys and every value as text."""
    if node is None or _is_empty(node):
        return None
    is_list = isinstance(node, yaml.SequenceNode)
    if not is_list or not all(isinstance(item, yaml.MappingNode) for item in node.value):
        raise LamerError(
            f"{key} ({_origin(node, path)}) takes a list with the settings of each environment, "
            "like [{name: small, env.size: 5}, {name: large, env.size: 7}]."
        )
    return json.dumps([_entry(item, path) for item in node.value])


def _entry(item: yaml.MappingNode, path: Path | None) -> dict[str, Any]:
    """Returns one environment of a list: its name, its weight and its settings by dotted key."""
    name_and_weight: dict[str, Any] = {}
    setting_nodes = []
    for name, node in item.value:
        key = name.value
        origin = _origin(name, path)
        if key in name_and_weight:
            raise LamerError(f"{key} is given twice ({origin}). Keep one.")
        if key == "weight" and isinstance(node, yaml.MappingNode):
            name_and_weight[key] = {
                step.value: _text(key, value, origin) for step, value in node.value
            }
        elif key in ("name", "weight"):
            name_and_weight[key] = _text(key, node, origin)
        else:
            if "." not in key and not is_section(key):
                check_key(key, origin, also=("name", "weight"))
            setting_nodes.append((name, node))
    settings = of_node(yaml.MappingNode(item.tag, setting_nodes), path)
    return name_and_weight | {key: value for key, (value, _) in settings.items()}


def _as_node(key: str, given: Any) -> yaml.Node | None:
    """Returns the YAML node of a list that is given in Python, or as YAML on the command line."""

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
    """Returns the text of a scalar node, or None for null. Any other node is an error."""
    if not isinstance(node, yaml.ScalarNode):
        raise LamerError(f"{key} ({origin}) takes a single value, not a list or a mapping.")
    return None if _is_empty(node) else node.value


def _is_empty(node: yaml.Node) -> bool:
    """Returns whether a node is blank or spells null, without quotes."""
    return isinstance(node, yaml.ScalarNode) and node.style is None and node.value in NULLS


def _origin(node: yaml.Node, path: Path | None) -> str:
    """Returns where a node was written, for error messages."""
    return _OVERRIDES if path is None else f"{path}, line {node.start_mark.line + 1}"


def _with_located_paths(settings: Settings, config_file: Path) -> Settings:
    """Updates the paths of files that are beside the config file or have moved with its workdir."""
    folder = config_file.parent
    for key in PATHS:
        path, origin = settings.get(key, (None, ""))
        if path and "://" not in path and os.path.exists(folder / path):
            settings[key] = (str(folder / path), origin)

    in_workdir = os.path.exists(folder / "format.json")
    if not in_workdir:
        return settings
    for key in PLACES:
        # An earlier run may be deleted, so a folder of its name need not be that run.
        if key == "train.init_from":
            continue
        path, origin = settings.get(key, (None, ""))
        if path and os.path.isabs(path) and not os.path.exists(path):
            moved_path = _find_moved(key, Path(path), Path(os.path.abspath(config_file)))
            settings[key] = (moved_path, origin)
    return settings


def _find_moved(key: str, old_path: Path, config_file: Path) -> str:
    """Returns where a file is now, if a folder that holds it and the workdir was moved or renamed.

    It looks for ever shorter endings of `old_path` in the folders above the workdir, and returns
    `old_path` if none exists.
    """
    folders_above_workdir = config_file.parents[1:_MOST_LEVELS]
    for start in range(1, len(old_path.parts)):
        for folder in folders_above_workdir:
            candidate = folder.joinpath(*old_path.parts[start:])
            required = candidate / "config.json" if key == "model.name" else candidate
            if required.exists() and candidate not in config_file.parents:
                console.say_once(
                    f"{key}: {old_path} no longer exists, so {candidate} is used instead."
                )
                return str(candidate)
    return str(old_path)


def _importable(key: str, code: Any) -> str:
    """Returns a class or function as `module:name`, or raises an error if that cannot find it.

    A config holds only text, so that a workdir can record what its run was.
    """
    module = getattr(code, "__module__", "")
    name = getattr(code, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is not code:
        raise LamerError(
            f"{key} must be a class or function that can be found by its name, and {code!r} is "
            "not. Define it with `class` or `def` at the top level of a module or a notebook."
        )
    return f"{module}:{name}"
