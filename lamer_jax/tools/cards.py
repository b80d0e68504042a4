"""The limits of accelerators, from their makers' data sheets."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str  # JAX's `device_kind`
    memory: int  # bytes
    bandwidth: float  # bytes a second
    flops: float  # a second, in dense bfloat16 products


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 84_942_979_072, 3.35e12, 989e12),
    "h200": Card("NVIDIA H200", 141 * 10**9, 4.8e12, 989e12),
    "a100": Card("NVIDIA A100-SXM4-80GB", 80 * 10**9, 2.039e12, 312e12),
}


def find(device_kind: str) -> Card | None:
    """By the whole name: a card's PCIe and NVL versions have other limits."""
    return next((card for card in CARDS.values() if card.name == device_kind), None)
