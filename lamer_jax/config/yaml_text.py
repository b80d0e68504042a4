"""Reads YAML without letting it guess the types of values."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from lamer_jax.errors import LamerError, first_line

NULLS = ("", "~", "null", "Null", "NULL", "None")
_MAX_BYTES = 2**20
_MAX_EXPANDED = 2**22  # the limit on a document's size with its aliases expanded
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def read_mapping(path: Path) -> yaml.MappingNode:
    """Returns the mapping that a YAML file holds.

    Raises an error if the file is unreadable, too large, invalid, or holds anything else.
    """
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise LamerError(
                f"{path} is over 1 MiB, which is the limit for a config file. Check that it is the "
                "right file."
            )
        root = composed(content)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise LamerError(
            f"{path}, line {line}, is not valid YAML: {error.problem}. "
            "Write `key: value` lines, indented with spaces."
        ) from None
    except ValueError as error:
        raise LamerError(
            f"Cannot read {path}: {error}. Write the settings as plain `key: value` lines."
        ) from None
    except (yaml.YAMLError, OSError, RecursionError) as error:
        raise LamerError(
            f"Cannot read {path}: {first_line(error)}. Save it as YAML in UTF-8."
        ) from None
    if not isinstance(root, yaml.MappingNode):
        raise LamerError(f"{path} holds no settings. Start it with `extends: minesweeper_tiny`.")
    return root


def composed(text: str | bytes) -> yaml.Node | None:
    """Parses YAML into nodes whose scalars are all text. An empty document gives None.

    All YAML is read through this function. Nested aliases can multiply a document's size, so it
    measures the expanded size before any use, and raises `ValueError` if that is too large.
    """
    sizes: dict[int, float] = {}

    def size(node: yaml.Node) -> float:
        if id(node) not in sizes:
            sizes[id(node)] = math.inf  # This makes a node that contains itself too large.
            if isinstance(node, yaml.ScalarNode):
                inside: float = len(node.value)
            elif isinstance(node, yaml.SequenceNode):
                inside = sum(map(size, node.value))
            elif all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
                inside = sum(size(key) + size(value) for key, value in node.value)
            else:
                raise ValueError("a key is a list or a mapping, and not a name")
            sizes[id(node)] = 1 + inside
        return sizes[id(node)]

    root = yaml.compose(text, yaml.BaseLoader)
    if root is not None and size(root) > _MAX_EXPANDED:
        raise ValueError("it is too large, at over 4 MiB with its aliases expanded")
    return root


def plain(node: yaml.Node) -> Any:
    """Returns a node as plain Python data, for values whose types no schema knows.

    A scalar without quotes may become a number, a boolean or None. Any other scalar stays text.
    """
    if isinstance(node, yaml.MappingNode):
        return {key.value: plain(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [plain(item) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and node.style is None:
        if node.value in NULLS:
            return None
        if node.value.lower() in ("true", "false"):
            return node.value.lower() == "true"
        if _NUMBER.fullmatch(node.value):
            return int(node.value) if node.value.lstrip("+-").isdigit() else float(node.value)
    return node.value


def typed(text: str, origin: str) -> Any:
    """Returns a flag's text as plain data. Text that opens with a bracket or a quote is YAML."""
    if text.startswith(("[", "{", "'", '"')):
        return json.loads(arguments(f"value: {text}", origin))["value"]
    return plain(yaml.ScalarNode("", text)) if text else text


def check_distinct(node: yaml.Node, path: Path) -> None:
    """Raises an error if a mapping has a key twice, where YAML itself would keep the last value."""
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if key.value in seen:
                line = key.start_mark.line + 1
                raise LamerError(f"{key.value} is given twice ({path}, line {line}). Keep one.")
            seen.add(key.value)
            check_distinct(value, path)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            check_distinct(item, path)


def arguments(given: Any, origin: str) -> str:
    """Returns `env.args` as JSON, given a mapping, a YAML node, or text in JSON or YAML."""
    try:
        value = plain(given) if isinstance(given, yaml.Node) else given
        if isinstance(value, str):
            try:
                value = json.loads(value)
            except ValueError:
                node = composed(value)
                value = None if node is None else plain(node)
        if value is not None and not isinstance(value, Mapping):
            raise ValueError("it is not a mapping")
        return json.dumps(dict(value or {}), sort_keys=True)
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise LamerError(
            f"Cannot read env.args ({origin}): {first_line(error)}. Give a mapping from names to "
            "plain values, like {size: 5, words: [a, b]}."
        ) from None
