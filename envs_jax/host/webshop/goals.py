"""What a shopper is asked to buy. An instruction stands for many goals, each made on demand."""

import bisect
import math
import random
import zlib
from typing import NamedTuple

import numpy as np

from envs_jax.host.webshop.files import Instruction, Product
from envs_jax.splits import mix

NO_CAP = 1_000_000
_CAPS = [10.0 * n for n in range(1, 100)]


class Goal(NamedTuple):
    """The goal of a WebShop task, which says what the agent should buy."""

    text: str
    attributes: list[str]
    options: dict[str, str] | list[str]  # name and value if synthetic, or a human's bare values
    cap: float  # the highest price
    product: Product  # the one that the instruction was written for


def draw_cap(price: float, rng: random.Random) -> float:
    """Draws a price cap: the higher of two of the next four multiples of 10 above `price`.

    Caps end at 990. Returns `NO_CAP` if fewer than two lie above the price.
    """
    first = bisect.bisect_right(_CAPS, price)
    above = _CAPS[first : first + 4]
    return max(rng.sample(above, 2)) if len(above) >= 2 else NO_CAP


def count(product: Product, instruction: Instruction) -> int:
    """Returns the number of an instruction's goals.

    A synthetic instruction has one for each combination of options, and a human's has one.
    """
    return math.prod(map(len, product.options.values())) if instruction.options is None else 1


def make(product: Product, instruction: Instruction, cap: float, choice: int) -> Goal:
    """Returns the instruction's goal number `choice`.

    Goals are numbered with the option names sorted, and the last option varying fastest.
    """
    text = instruction.text
    options: dict[str, str] | list[str] | None = instruction.options
    if options is None:
        chosen = []
        for name, values in sorted(product.options.items(), reverse=True):
            choice, index = divmod(choice, len(values))
            chosen.append((name, values[index]))
        options = dict(reversed(chosen))
        if options:
            text += " with " + ", and ".join(f"{name}: {value}" for name, value in options.items())
    if cap != NO_CAP:
        text += f", and price lower than {cap:.2f} dollars"
    return Goal(text, instruction.attributes, options, cap, product)


def text_hash(text: str) -> int:
    """Returns the CRC-32 of a text, which is the same in every process."""
    return zlib.crc32(text.encode(errors="surrogatepass"))


def hashes(product: Product, instruction: Instruction) -> np.ndarray:
    """Returns a hash for each of the instruction's goals, as uint32[goals].

    Goals that read the same but for the cap have equal hashes, whatever their product.
    """
    result = np.array([text_hash(instruction.text)], np.uint32)
    if instruction.options is None:
        for name, values in sorted(product.options.items()):
            codes = np.array([text_hash(f"{name}: {value}") for value in values], np.uint32)
            result = np.add.outer(mix(result), codes).ravel()
    return result
