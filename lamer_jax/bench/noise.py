"""Random weights that JAX and PyTorch each make on the device, and that come out the same.

An entry is a hash of its weight's name and its index, in operators that both libraries have.
"""

import zlib
from collections.abc import Sequence
from typing import Any

_BITS = 2**31 - 1


def salt(name: str) -> int:
    return zlib.crc32(name.encode()) & _BITS


def uniform(index: Any, salt: Any) -> Any:
    """Maps an int32 array to floats in [-1, 1)."""

    def stir(x: Any) -> Any:
        return ((x ^ (x >> 15)) * 0x2C1B3C6D) & _BITS

    return (stir(stir(stir(index) ^ salt)) >> 7) * 2.0**-23 - 1


def spread(name: str, shape: Sequence[int]) -> tuple[float, float]:
    """The middle of a weight's entries, and how far they reach. A matrix keeps the variance."""
    if len(shape) == 1:
        return 1.0, 0.0
    return 0.0, 0.0 if name.endswith("lora_b") else (3 / shape[1]) ** 0.5
