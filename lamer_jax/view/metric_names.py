"""With several environments, a metric of one of them is called `train/NAME/…` or `eval/NAME/…`."""

from collections.abc import Mapping
from typing import Any


def prefixed(row: Mapping[str, Any], name: str) -> dict[str, Any]:
    """An empty name changes nothing."""
    return {key.replace("/", f"/{name}/" if name else "/", 1): value for key, value in row.items()}


def of_environment(row: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The reverse: the step, and that environment's metrics under their plain names."""
    if not name:
        return dict(row)
    own = (key for key in row if key == "step" or key.partition("/")[2].startswith(f"{name}/"))
    return {key.replace(f"/{name}/", "/", 1): row[key] for key in own}


def having(row: Mapping[str, Any], metric: str) -> list[str]:
    """The names of the environments for which the row has a metric, such as `eval/trials`."""
    section, _, last = metric.partition("/")
    parts = (key.split("/") for key in row if not key.startswith("train/loss/"))
    return ["".join(p[1:-1]) for p in parts if len(p) < 4 and (p[0], p[-1]) == (section, last)]
