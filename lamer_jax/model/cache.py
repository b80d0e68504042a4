"""What all layers keep for decoding, and how much of it a new context can reuse."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import Kernels
from lamer_jax.model.kinds import MIXERS, alignment
from lamer_jax.model.mixer import LayerCache, Room

# One for each layer, or in a loop over layers one for each layer of a period. XLA updates them in
# place.
Cache = tuple[LayerCache, ...]


def empty_cache(
    arch: Architecture,
    lanes: int,
    length: int,
    dtype: str,
    kernels: Kernels,
    longest_prompt: int | None = None,
) -> Cache:
    """Returns a cache of zeros for contexts of up to `length` tokens. `dtype` is the model's.

    Prefill must not go past `longest_prompt`, which is by default `length`.
    """
    # A row of prefill is rounded up to the alignment, and has to fit into a lane.
    room = Room(lanes, length + -length % alignment(arch), longest_prompt or length)

    def empty(kind: str) -> LayerCache:
        return MIXERS[kind].empty_cache(arch, room, dtype, kernels)

    if not kernels.loops_over(arch):
        return tuple(map(empty, arch.layer_kinds))
    passes = arch.layers // arch.period
    period = tuple(map(empty, arch.pattern))
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (passes, *x.shape)), period)


def copy_length(kernels: Kernels) -> int:
    """Returns how many positions `copy_positions` copies at a time.

    An accelerator copies a whole lane in less time than it takes to ask the host whether to go on.
    """
    return 256 if kernels.platform == "cpu" else 2**30


def copy_positions(
    cache: Cache, source: jax.Array, target: jax.Array, start: jax.Array, kernels: Kernels
) -> Cache:
    """Copies at least `copy_length` positions from `start` on between two lanes."""
    count = copy_length(kernels)
    return tuple(layer.copied(source, target, start, count, kernels) for layer in cache)


class Reuse(NamedTuple):
    """The rule for how much of a lane's context another one can start from.

    Keys and values can be cut back to any token. A recurrent state is saved only by prefill, and
    only at multiples of `interval`. `prefilled` is always the length of a prompt less its last
    token, with which decoding begins.
    """

    interval: int = 1

    @classmethod
    def of(cls, cache: Cache) -> "Reuse":
        """Returns the rule for a cache, which may hold shapes in place of arrays."""
        return cls(math.lcm(*(layer.interval for layer in cache)))

    def offered(self, filled: jax.Array, prefilled: jax.Array) -> jax.Array:
        """Returns how many of a context's `filled` tokens another context may share."""
        return filled if self.interval == 1 else jnp.minimum(filled, prefilled)

    def taken(self, common: jax.Array, prefilled: jax.Array) -> jax.Array:
        """Returns how many of the `common` tokens a new context does not have to compute."""
        if self.interval == 1:
            return jnp.minimum(common, prefilled)
        # Only prefill takes up a saved state, so at least one token is left for it.
        return jnp.maximum(jnp.minimum(common, prefilled - 1), 0) // self.interval * self.interval
