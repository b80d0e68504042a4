"""Finds and reads the official files of products, attributes and human instructions."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pydantic

from envs_jax.host.webshop.stream import entries

PRODUCTS, ATTRIBUTES, HUMAN = "items_shuffle", "items_ins_v2", "items_human_ins.json"
_SUFFIXES = ("_1000.json", ".json")  # in order of preference
_HINT = "docs/webshop.md says where to get the files."

T = TypeVar("T")


class Files(NamedTuple):
    """The paths of a catalogue's files. `human` is `None` unless human goals are used."""

    products: Path
    attributes: Path
    human: Path | None


class Product(NamedTuple):
    """One product of the shop."""

    asin: str
    title: str
    description: str
    bullets: list[str]
    prices: list[float]  # one, or the two ends of a range
    options: dict[str, list[str]]
    category: str
    query: str
    path: str  # of categories, from the widest to the narrowest
    attributes: list[str]


class Instruction(NamedTuple):
    """What a shopper is asked for, without the price cap. It stands for one or more goals."""

    text: str
    attributes: list[str]
    options: list[str] | None  # None in a synthetic one, which has a goal for every choice


class _Value(pydantic.BaseModel):
    """The schema of one value of a product's option."""

    value: str


class _Product(pydantic.BaseModel):
    """The schema of an entry in the file of products."""

    asin: str
    name: str | None
    full_description: str | None
    small_description: list[str] | str | None
    pricing: str | None = None
    customization_options: dict[str, list[_Value] | None] | None
    category: str
    query: str
    product_category: str

    @pydantic.field_validator("customization_options", mode="before")
    @classmethod
    def _empty_is_none(cls, value: Any) -> Any:
        return value or None


class _Attributes(pydantic.BaseModel):
    """The schema of an entry in the file of attributes."""

    attributes: list[str] | None = None
    instruction: str | None = None
    instruction_attributes: list[str] | None = None


class _Human(pydantic.BaseModel):
    """The schema of one instruction in the file of human instructions."""

    instruction: str
    instruction_attributes: list[str]
    instruction_options: list[str]


def find(data: str | os.PathLike, human: bool) -> Files:
    """Returns the paths of a catalogue's files, or raises a `ValueError` if one is missing.

    `data` is a file of products, or a folder with one. The other files lie beside it. `human` says
    whether the file of human instructions is needed.
    """
    products = Path(data).expanduser()
    if not products.exists():
        raise ValueError(f"{products} does not exist. {_HINT}")
    if products.is_dir():
        candidates = [products / (PRODUCTS + suffix) for suffix in _SUFFIXES]
        existing = [path for path in candidates if path.is_file()]
        if not existing:
            names = " or ".join(path.name for path in candidates)
            raise ValueError(f"{products} holds no {names}. {_HINT}")
        products = existing[0]
    if PRODUCTS not in products.name:
        raise ValueError(
            f"{products} is not named {PRODUCTS}*.json. Give the path of WebShop's product file, "
            "or of the folder that holds it."
        )
    attributes = products.with_name(products.name.replace(PRODUCTS, ATTRIBUTES))
    files = Files(products, attributes, products.with_name(HUMAN) if human else None)
    for path in files:
        if path is not None and not path.is_file():
            raise ValueError(f"{path} is missing. {_HINT}")
    return files


def read_products(path: Path) -> Iterator[Product]:
    """Yields the products in the file's order, including repeated ones.

    Each has the placeholder attribute of a product with no entry in the file of attributes.
    """
    schema = pydantic.TypeAdapter(_Product)
    for number, entry in entries(path, "[]"):
        asin = entry.get("asin") if isinstance(entry, dict) else None
        if str(asin) == "nan" or (isinstance(asin, str) and len(asin) > 10):
            continue
        raw = _checked(schema, entry, f"{path}, product {number:,}")
        prices = _prices(raw.pricing or "")
        if raw.pricing and not prices:
            raise ValueError(
                f"{path}, product {number:,}: the pricing {raw.pricing[:40]!r} has no price. "
                "Write it as $12.50, or leave it empty."
            )
        bullets = raw.small_description
        yield Product(
            asin=raw.asin,
            title=raw.name or "",
            description=raw.full_description or "",
            bullets=bullets if isinstance(bullets, list) else [bullets or ""],
            prices=prices or [100.0],
            options=_options(raw),
            category=raw.category,
            query=raw.query.lower().strip(),
            path=raw.product_category,
            attributes=["DUMMY_ATTR"],
        )


def _prices(pricing: str) -> list[float]:
    """Returns the first one or two dollar amounts in a text, or none if one is not a number."""
    _, *amounts = pricing.split("$")
    try:
        return [float(re.sub(r"[^\d.]", "", amount)) for amount in amounts[:2]]
    except ValueError:
        return []


def _options(raw: _Product) -> dict[str, list[str]]:
    """Returns the values of each of a product's options, spelled as the pages show them."""
    options = {}
    for name, values in (raw.customization_options or {}).items():
        if values is not None:
            options[name.lower()] = [v.value.strip().replace("/", " | ").lower() for v in values]
    return options


def read_attributes(path: Path) -> Iterator[tuple[str, list[str] | None, list[Instruction]]]:
    """Yields each asin, its attributes, and a list with its synthetic instruction, if any."""
    schema = pydantic.TypeAdapter(_Attributes)
    for asin, entry in entries(path, "{}"):
        raw = _checked(schema, entry, f"{path}, entry {asin!r}")
        wanted = raw.instruction_attributes or []
        texts = [] if raw.instruction is None else [raw.instruction]
        yield asin, raw.attributes, [Instruction(text, wanted, None) for text in texts]


def read_human(path: Path) -> Iterator[tuple[str, list[Instruction]]]:
    """Yields each asin, and those of its human instructions that ask for some attribute."""
    schema = pydantic.TypeAdapter(list[_Human])
    for asin, entry in entries(path, "{}"):
        instructions = [
            Instruction(h.instruction.strip("."), h.instruction_attributes, h.instruction_options)
            for h in _checked(schema, entry, f"{path}, entry {asin!r}")
        ]
        yield asin, [instruction for instruction in instructions if instruction.attributes]


def _checked(schema: pydantic.TypeAdapter[T], entry: Any, where: str) -> T:
    """Returns the validated entry, or raises a `ValueError` that names `where` and the field."""
    try:
        return schema.validate_python(entry)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"])) or "the entry"
        cause = "is missing" if first_error["type"] == "missing" else "has the wrong type"
        raise ValueError(
            f"{where}: {field} {cause}. Check that this is the right file. {_HINT}"
        ) from None
