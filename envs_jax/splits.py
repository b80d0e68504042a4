"""Assigns a layout to a split by its content, so that no seed can put it in two."""

from typing import Any, get_args

import numpy as np

from envs_jax.game import Split

# Of eight equally likely buckets. Changing these, or the hash, changes every user's held-out set.
_BUCKETS: dict[Split, tuple[int, int]] = {"test": (0, 1), "validation": (1, 2), "train": (2, 8)}


def mix(x: Any) -> Any:
    """A bijection of uint32 arrays (NumPy or JAX) in which every bit affects every other."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def in_split(layout: Any, split: Split) -> Any:
    """Whether each layout, bool[..., cells] in NumPy or JAX, belongs to `split`."""
    if split not in _BUCKETS:
        raise ValueError(f"Unknown split {split!r}. Choose from {', '.join(get_args(Split))}.")
    codes = mix(np.arange(1, layout.shape[-1] + 1, dtype=np.uint32))
    bucket = mix((layout * codes).sum(-1, dtype=np.uint32, keepdims=True))[..., 0] >> 29
    first, stop = _BUCKETS[split]
    return (bucket >= first) & (bucket < stop)
