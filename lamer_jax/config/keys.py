"""Every key of a config, read off the types, and the manual's tables of them."""

import difflib
import itertools
from collections.abc import Iterator

from pydantic.fields import FieldInfo

from lamer_jax.config import Config
from lamer_jax.config.section import Section
from lamer_jax.errors import LamerError


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _walk(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS = dict(_walk(Config, ""))
ADJUSTABLE = tuple(k for k, f in KEYS.items() if f.json_schema_extra == {"adjustable": True})
DIRECTIVES = ("extends", "overlay")  # They stand for other keys, and are not in a `Config`.


def is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in KEYS)


def check_key(key: str, origin: str, also: tuple[str, ...] = DIRECTIVES) -> None:
    if key in KEYS:
        return
    if is_section(key):
        inside = ", ".join(known for known in KEYS if known.startswith(f"{key}."))
        raise LamerError(f"{key} ({origin}) is a section, not a value. Set one of {inside}.")
    same_name = [known for known in KEYS if known.split(".")[-1] == key.split(".")[-1]]
    sections = {known.rpartition(".")[0] for known in KEYS}
    known_keys = [*KEYS, *sections, *also]
    hint = suggest(key, same_name, cutoff=0) or suggest(key, known_keys)
    raise LamerError(f"Unknown config key {key} ({origin}).{hint or ' `lamer keys` lists them.'}")


def suggest(word: str, known: list[str], cutoff: float = 0.6) -> str:
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def markdown() -> str:
    """A table for each section."""
    tables = []
    top_first = sorted(KEYS, key=lambda key: "." in key)
    for section, keys in itertools.groupby(top_first, lambda key: key.split(".")[0] * ("." in key)):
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
