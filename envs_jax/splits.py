"""Assigns a layout to a split by its content, so that no seed can put it in two."""

from typing import Any, Literal

import numpy as np

Split = Literal["train", "validation", "test", "all"]

# Of eight equally likely buckets. Changing these, or the hash, changes every user's held-out set.
_BUCKETS: dict[Split, tuple[int, int]] = {
    "train": (2, 8),
    "validation": (1, 2),
    "test": (0, 1),
    "all": (0, 8),
}


def mix(x: Any) -> Any:
    """A bijection of uint32 arrays (NumPy or JAX) in which every bit affects every other."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def codes(features: np.ndarray) -> np.ndarray:
    """A number for each feature that a layout can have. Their sum is the layout's hash."""
    return mix((features + 1).astype(np.uint32))


def buckets(split: Split) -> tuple[int, int]:
    if split not in _BUCKETS:
        raise ValueError(f"Unknown split {split!r}. Choose from {', '.join(_BUCKETS)}.")
    return _BUCKETS[split]


def in_buckets(hashes: Any, first: Any, stop: Any) -> Any:
    bucket = mix(hashes) >> 29
    return (bucket >= first) & (bucket < stop)


def in_split(layout: Any, split: Split) -> Any:
    """Whether each layout, bool[..., cells] in NumPy or JAX, belongs to `split`."""
    hashes = (layout * codes(np.arange(layout.shape[-1]))).sum(-1, dtype=np.uint32, keepdims=True)
    return in_buckets(hashes, *buckets(split))[..., 0]


def partition(hashes: np.ndarray) -> dict[Split, np.ndarray]:
    """Splits a fixed list of layouts, by index.

    In a short list the hash may leave a split empty. That split takes the layout that is nearest
    to its buckets, if one can be spared: `train` is served first, then `test`.
    """
    distinct, rank = np.unique(mix(hashes), return_inverse=True)
    count = len(distinct)
    test_end, train_start = (int((distinct >> 29 < b).sum()) for b in buckets("validation"))
    validated = count >= 3
    test_end = min(max(test_end, 1), count - 1 - validated)
    train_start = min(max(train_start, test_end + validated), count - 1)
    return {
        "train": np.flatnonzero(rank >= train_start),
        "validation": np.flatnonzero((rank >= test_end) & (rank < train_start)),
        "test": np.flatnonzero(rank < test_end),
        "all": np.arange(len(hashes)),
    }
