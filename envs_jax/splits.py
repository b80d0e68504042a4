"""Assigns a layout to a split by its content, so that no seed can put it in two."""

from typing import Any, Literal

import numpy as np

Split = Literal["train", "validation", "test", "all"]

# A hash falls into one of eight equally likely buckets, and each split has a range of them.
# Changing these ranges, or the hash, changes every user's held-out set.
_BUCKETS: dict[Split, tuple[int, int]] = {
    "train": (2, 8),
    "validation": (1, 2),
    "test": (0, 1),
    "all": (0, 8),
}
_BUCKET_SHIFT = 29  # The bucket is the top three of 32 bits.


def mix(x: Any) -> Any:
    """Scrambles a uint32 array, in NumPy or JAX, by a bijection in which each bit affects all."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def codes(features: np.ndarray) -> np.ndarray:
    """Returns a uint32 code for each feature index. A layout's hash is the sum of its codes."""
    return mix((features + 1).astype(np.uint32))


def buckets(split: Split) -> tuple[int, int]:
    """Returns the range of buckets of `split` as (first, stop), or raises if it is unknown."""
    if split not in _BUCKETS:
        raise ValueError(f"Unknown split {split!r}. Choose from {', '.join(_BUCKETS)}.")
    return _BUCKETS[split]


def in_buckets(hashes: Any, first: Any, stop: Any) -> Any:
    """Returns whether each uint32 hash falls into a bucket from `first` to `stop - 1`."""
    bucket = mix(hashes) >> _BUCKET_SHIFT
    return (bucket >= first) & (bucket < stop)


def in_split(layout: Any, split: Split) -> Any:
    """Returns whether each layout belongs to `split`, as bool[...].

    `layout` is a NumPy or JAX array, bool[..., cells].
    """
    hashes = (layout * codes(np.arange(layout.shape[-1]))).sum(-1, dtype=np.uint32, keepdims=True)
    return in_buckets(hashes, *buckets(split))[..., 0]


def partition(hashes: np.ndarray) -> dict[Split, np.ndarray]:
    """Returns the indices of each split's layouts, given a fixed list's hashes, uint32[layouts].

    In a short list the hash may leave a split empty. That split takes the layout that is nearest
    to its buckets, if one can be spared: `train` is served first, then `test`.
    """
    distinct, rank = np.unique(mix(hashes), return_inverse=True)
    count = len(distinct)
    # The hashes are sorted, so the splits follow each other: test, validation, train.
    bucket = distinct >> _BUCKET_SHIFT
    validation_first, validation_stop = buckets("validation")
    test_end = int((bucket < validation_first).sum())
    train_start = int((bucket < validation_stop).sum())
    min_validation = 1 if count >= 3 else 0
    test_end = min(max(test_end, 1), count - 1 - min_validation)
    train_start = min(max(train_start, test_end + min_validation), count - 1)
    return {
        "train": np.flatnonzero(rank >= train_start),
        "validation": np.flatnonzero((rank >= test_end) & (rank < train_start)),
        "test": np.flatnonzero(rank < test_end),
        "all": np.arange(len(hashes)),
    }
