"""Every key of a config, read off the types, and the manual's tables of them."""

import itertools
from collections.abc import Iterator

from pydantic.fields import FieldInfo

from lamer_jax.config import Config
from lamer_jax.config.section import Section


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _walk(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS = dict(_walk(Config, ""))
ADJUSTABLE = tuple(k for k, f in KEYS.items() if f.json_schema_extra == {"adjustable": True})


def markdown() -> str:
    """A table for each section."""
    tables = []
    for section, keys in itertools.groupby(KEYS, lambda key: key.split(".")[0] * ("." in key)):
        rows = [
            f"| `{key}` | `{_shown(KEYS[key].default)}` | "
            f"{'† ' * (key in ADJUSTABLE)}{KEYS[key].description} |"
            for key in keys
        ]
        head = [
            f"### {section or 'The top level'}\n",
            "| key | default | meaning |",
            "|---|---|---|",
        ]
        tables.append("\n".join([*head, *rows]))
    return "\n\n".join(tables) + "\n"


def _shown(value: object) -> str:
    return "null" if value is None else str(value).lower() if type(value) is bool else str(value)
