"""With several environments, a metric of one of them is called `train/NAME/…` or `eval/NAME/…`."""

from collections.abc import Mapping
from typing import Any


def prefixed(row: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Returns `row` with an environment's name put into its keys: `eval/x` becomes `eval/NAME/x`.

    An empty name changes nothing.
    """
    separator = f"/{name}/" if name else "/"
    return {key.replace("/", separator, 1): value for key, value in row.items()}


def of_environment(row: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Returns the step and one environment's metrics, under their plain names.

    This reverses `prefixed`. An empty name gives a copy of the whole row.
    """
    if not name:
        return dict(row)
    keys = (key for key in row if key == "step" or key.partition("/")[2].startswith(f"{name}/"))
    return {key.replace(f"/{name}/", "/", 1): row[key] for key in keys}


def having(row: Mapping[str, Any], metric: str) -> list[str]:
    """Returns the names of the environments for which `row` has a metric, such as `eval/trials`.

    The metric under its plain name gives the empty name.
    """
    section, _, metric_name = metric.partition("/")
    names = []
    for key in row:
        parts = key.split("/")
        if key.startswith("train/loss/") or len(parts) > 3:
            continue
        if parts[0] == section and parts[-1] == metric_name:
            names.append(parts[1] if len(parts) == 3 else "")
    return names
