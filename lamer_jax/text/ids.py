"""Token sequences of varying length in arrays of fixed size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.splits import mix


class Ids(NamedTuple):
    """A padded sequence of tokens. The first `length` of `tokens` count, and the rest are 0."""

    tokens: jax.Array  # int32[..., capacity]
    length: jax.Array  # int32[...]

    @classmethod
    def empty(cls, *shape: int) -> "Ids":
        """Returns sequences of length 0 whose `tokens` have the given shape."""
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape[:-1], jnp.int32))

    def put(self, index: tuple[jax.Array, ...], item: "Ids") -> "Ids":
        """Returns a copy with the sequence at `index` of the leading axes replaced by `item`."""
        return Ids(self.tokens.at[index].set(item.tokens), self.length.at[index].set(item.length))


def join(pool: jax.Array, starts: jax.Array, lengths: jax.Array, capacity: int) -> Ids:
    """Concatenates the slices `pool[start : start + length]`, up to `capacity` tokens.

    `pool` is int[tokens], and `starts` and `lengths` are int[slices].
    """
    ends = jnp.cumsum(lengths)
    # Within a slice the source runs in step with the output; at each new slice it jumps.
    jumps = jnp.diff(starts - (ends - lengths), prepend=0)
    shift = jnp.zeros(capacity, jnp.int32).at[ends - lengths].add(jumps, mode="drop").cumsum()
    index = jnp.arange(capacity)
    tokens = jnp.where(index < ends[-1], pool.at[index + shift].get(mode="clip"), 0)
    return Ids(tokens, jnp.minimum(ends[-1], capacity))


def common_prefix(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns int[...]: the number of leading tokens in which two int[..., N] arrays agree."""
    size = a.shape[-1]
    return jnp.where(a == b, size, jnp.arange(size)).min(-1)


def fingerprint(numbers: Any) -> Any:
    """Returns uint32[...]: a hash of int[..., N] `numbers`, in NumPy or JAX. It is never 0."""
    salts = mix(np.arange(1, numbers.shape[-1] + 1, dtype=np.uint32))
    return mix(numbers.astype(np.uint32) + salts).sum(-1, dtype=np.uint32) | np.uint32(1)


class Pieces:
    """Texts tokenized once, to be looked up and joined on the device."""

    def __init__(self, encoded: Sequence[Sequence[int]]) -> None:
        self.lengths = np.array([len(ids) for ids in encoded], np.int32)
        self.starts = np.cumsum(self.lengths, dtype=np.int32) - self.lengths
        self.pool = np.array([token for ids in encoded for token in ids] or [0], np.int32)

    def join(self, chosen: jax.Array, capacity: int) -> Ids:
        """Concatenates the pieces whose indices are `chosen`, int[N], up to `capacity` tokens."""
        starts = jnp.asarray(self.starts)[chosen]
        lengths = jnp.asarray(self.lengths)[chosen]
        return join(jnp.asarray(self.pool), starts, lengths, capacity)
