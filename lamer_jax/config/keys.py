"""Lists every key of a config from its types, and formats the manual's tables of keys."""

import difflib
import itertools
import textwrap
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

from lamer_jax.config import Config, mix
from lamer_jax.config.games import GAMES
from lamer_jax.config.introductions import INTRODUCTIONS
from lamer_jax.config.mapping import PlainMapping
from lamer_jax.config.section import Section
from lamer_jax.errors import LamerError

_LINE_WIDTH = 120  # of the paragraphs that `markdown` writes


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    """Yields the dotted key and the field of every setting in a section and its subsections."""
    for name, field in section.model_fields.items():
        if prefix + name == "env":
            yield from _env_keys().items()
        elif isinstance(field.default, Section):
            yield from _walk(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def _env_keys() -> dict[str, FieldInfo]:
    """Returns the keys of all kinds of environment. The first kind to have a key describes it."""
    keys: dict[str, FieldInfo] = {}
    for game in GAMES.values():
        for key, field in _walk(game.settings, "env."):
            keys.setdefault(key, field)
    return keys


def flat_value(value: Any) -> Any:
    """Returns a setting as one plain value. A mapping or a list of environments becomes JSON."""
    if isinstance(value, PlainMapping):
        return str(value)
    if isinstance(value, tuple):
        return mix.write(value)
    return value


KEYS = dict(_walk(Config, ""))
DEFAULTS = {key: flat_value(field.default) for key, field in KEYS.items()}
# The keys that a resumed run may change.
ADJUSTABLE = tuple(
    key for key, field in KEYS.items() if field.json_schema_extra == {"adjustable": True}
)
DIRECTIVES = ("extends", "overlay")  # They stand for other keys, and are not in a `Config`.


def is_section(key: str) -> bool:
    """Returns whether a dotted key names a section, such as `model.lora`."""
    return any(known.startswith(f"{key}.") for known in KEYS)


def check_key(key: str, origin: str, also: tuple[str, ...] = DIRECTIVES) -> None:
    """Raises an error, which suggests the nearest key, unless `key` names a setting.

    `origin` says where the key was set. The names in `also` may be suggested, but are not accepted.
    """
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
    """Returns " Did you mean X?" for the known word nearest to `word`, or "" if none is close."""
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def markdown() -> str:
    """Returns the reference of all keys in Markdown, with a heading and a table for each section.

    A table holds the first sentence of each description. The rest follows below the table.
    """
    blocks = []
    top_level_first = sorted(KEYS, key=lambda key: "." in key)
    for section, keys in itertools.groupby(top_level_first, _section_of):
        blocks += _section_blocks(section, list(keys))
    return "\n\n".join(blocks) + "\n"


def _section_of(key: str) -> str:
    """Returns the innermost section that holds a key, or "" for a key of the top level."""
    section, _, _ = key.rpartition(".")
    return section


def _section_blocks(section: str, keys: list[str]) -> list[str]:
    """Returns a section's heading, its introduction, its table, and the notes on its keys."""
    level = "####" if "." in section else "###"
    heading = f"{level} {section or 'The top level'}"
    rows = ["| key | default | meaning |", "|---|---|---|"]
    notes = []
    for key in keys:
        summary, details = _split_description(key)
        mark = "† " if key in ADJUSTABLE else ""
        rows.append(f"| `{key}` | `{_as_yaml(DEFAULTS[key])}` | {mark}{summary} |")
        if details:
            notes.append(_wrapped(f"**`{key}`.** {details}"))
    return [heading, _wrapped(INTRODUCTIONS[section]), "\n".join(rows), *notes]


def _split_description(key: str) -> tuple[str, str]:
    """Returns the first sentence of a key's description, and the rest, which may be empty."""
    first, _, rest = str(KEYS[key].description).partition(". ")
    return first.removesuffix(".") + ".", rest


def _wrapped(paragraph: str) -> str:
    return textwrap.fill(paragraph, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)


def _as_yaml(value: object) -> str:
    """Returns a default value as a config file spells it."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)
