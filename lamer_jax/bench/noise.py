"""Random weights that JAX and PyTorch each make on the device, and that come out the same.

An entry is a hash of its weight's name and its index, in operators that both libraries have.
"""

import zlib
from collections.abc import Sequence
from typing import Any

_BITS = 2**31 - 1


def salt(name: str) -> int:
    """Returns a 31-bit hash of a weight's name."""
    return zlib.crc32(name.encode()) & _BITS


def uniform(index: Any, salt: Any) -> Any:
    """Hashes an int32 array and a salt to floats in [-1, 1), of the same shape."""

    def stir(x: Any) -> Any:
        return ((x ^ (x >> 15)) * 0x2C1B3C6D) & _BITS

    return (stir(stir(stir(index) ^ salt)) >> 7) * 2.0**-23 - 1


def spread(name: str, shape: Sequence[int]) -> tuple[float, float]:
    """Returns the centre and the half-width of the range that a weight's entries are drawn from.

    A vector is all ones, and LoRA's second factor is all zeros. Any other matrix, [outputs,
    inputs], keeps the variance of its input.
    """
    if len(shape) == 1:
        return 1.0, 0.0
    if name.endswith("lora_b"):
        return 0.0, 0.0
    return 0.0, (3 / shape[1]) ** 0.5
