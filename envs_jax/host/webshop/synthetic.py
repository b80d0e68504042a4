"""Makes up a catalogue in the official format. No product in it is real."""

import itertools
import json
import os
import random
from pathlib import Path
from typing import Any

from envs_jax.host.webshop.files import ATTRIBUTES, PRODUCTS

_KINDS = ("lamp", "chair", "shirt", "boots", "kettle", "backpack", "blanket", "speaker")
_ATTRIBUTES = ("compact", "washable", "foldable", "handmade", "waterproof", "recycled")
_OPTIONS = {"color": ("red", "blue", "green", "black"), "size": ("small", "medium", "large")}
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprtvz" for vowel in "aiou"]


def write_catalogue(
    folder: str | os.PathLike, products: int, words: int = 0, seed: int = 0
) -> None:
    """Writes the files of a generated catalogue, with one synthetic instruction for each product.

    Each product gets a description of `words` invented words, and bullet points of as many words.
    With enough words, a product is as long as a real one. The words follow Zipf's law, so the
    vocabulary keeps growing with the catalogue. A twelfth as many words appear in the product's
    title and instruction, so that searches contain words of every frequency.
    """
    folder = Path(folder).expanduser()
    paths = [folder / f"{stem}.json" for stem in (PRODUCTS, ATTRIBUTES)]
    if products < 1 or words < 0:
        raise ValueError(
            f"products is {products} and words is {words}. A catalogue needs at least 1 product, "
            "and words cannot be negative."
        )
    if any(path.exists() for path in paths):
        raise ValueError(f"{folder} already holds a catalogue. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(seed)
    with paths[0].open("w") as items, paths[1].open("w") as attributes:
        for number in range(products):
            product, entry = _product(f"S{number:09d}", words, rng)
            items.write(",\n" if number else "[\n")
            items.write(json.dumps(product))
            attributes.write(",\n" if number else "{\n")
            attributes.write(f'"{product["asin"]}": {json.dumps(entry)}')
        items.write("\n]\n")
        attributes.write("\n}\n")


def _word(rank: int) -> str:
    """Returns the made-up word of this rank, which spells the rank with syllables as digits."""
    rest, last = divmod(rank, len(_SYLLABLES))
    return (_word(rest) if rest else "") + _SYLLABLES[last]


_COMMON = [_word(rank) for rank in range(len(_SYLLABLES) ** 2)]


def _prose(words: int, rng: random.Random) -> str:
    """Returns a text of `words` made-up words, whose ranks follow Zipf's law."""
    ranks = (int(40 / (1 - rng.random()) ** 1.8) - 40 for _ in itertools.repeat(None, words))
    return " ".join(_COMMON[rank] if rank < len(_COMMON) else _word(rank) for rank in ranks)


def _product(asin: str, words: int, rng: random.Random) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a random product's entries in the file of products and in that of attributes."""
    kind = rng.choice(_KINDS)
    attributes = rng.sample(_ATTRIBUTES, 2)
    options = {}
    for name, values in _OPTIONS.items():
        if rng.random() < 0.9:
            offered = rng.sample(values, rng.randint(2, len(values)))
            options[name] = [{"value": value} for value in offered]
    title_words = _prose(words // 12, rng).split()
    product = {
        "asin": asin,
        "name": " ".join([*attributes, kind, *title_words]),
        "full_description": f"A synthetic product. {_prose(words, rng)}".strip(),
        "small_description": [_prose(words // 4, rng) for _ in range(4 if words else 0)],
        "pricing": f"${rng.randint(5, 45)}.00",
        "customization_options": options or "",
        "category": "synthetic",
        "query": kind,
        "product_category": f"Synthetic \N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK} {kind}",
    }
    instruction = " ".join([f"Find me {', '.join(attributes)} {kind}", *title_words])
    entry = {"attributes": attributes, "instruction_attributes": attributes}
    return product, entry | {"instruction": instruction}
