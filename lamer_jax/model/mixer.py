"""What a kind of layer has to provide. Kinds differ only in how they mix the tokens."""

from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax

from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import Kernels
from lamer_jax.model.layers import Block, NextKey
from lamer_jax.model.layout import Layout


class Counts(NamedTuple):
    """How many numbers a mixer has, on all devices together. The estimates are made from these."""

    weights: int  # in its matrices
    projected: int  # that the gradient needs of a token, if all but its matrices is computed again
    activations: int  # that it computes for a token, without attention's scores
    queries: int = 0  # of a token, which meet every key of its context
    cached: int = 0  # that a token adds to the cache
    state: int = 0  # in a recurrent state


class Room(NamedTuple):
    """What a cache has to hold."""

    lanes: int
    context: int  # the most tokens of a prompt and its reply
    prompt: int  # the most tokens of a prompt


class LayerCache(Protocol):
    """What a layer keeps for decoding. It is a pytree whose arrays have an axis for the lanes.

    Layers that run in a loop share one, with a leading axis for them.
    """

    @property
    def interval(self) -> int:
        """A context can be cut back only to a multiple of this many tokens."""

    def at_layer(self, layer: jax.Array | None) -> Self:
        """Returns the cache, set to that index of its leading axis. None is outside the loop."""

    def copied(
        self, source: jax.Array, target: jax.Array, start: jax.Array, count: int, kernels: Kernels
    ) -> Self:
        """Copies at least what belongs to `count` positions from `start` on between two lanes."""


class Mixer(Block):
    """The first half of a layer, in which a token reads from the tokens before it.

    Its attributes give the weights their names in files, and the weights' logical axes give them
    their sharding.
    """

    attribute: ClassVar[str]  # the mixer's own name in files

    def __init__(self, arch: Architecture, next_key: NextKey, dtype: str) -> None:
        super().__init__()

    @staticmethod
    def counts(arch: Architecture) -> Counts:
        """Returns the sizes of one such mixer."""
        raise NotImplementedError

    @staticmethod
    def alignment(arch: Architecture) -> int:
        """Returns how many tokens it computes at once. Contexts can branch only between those."""
        raise NotImplementedError

    @staticmethod
    def empty_cache(arch: Architecture, room: Room, dtype: str, kernels: Kernels) -> LayerCache:
        """Returns one layer's cache of zeros."""
        raise NotImplementedError

    @staticmethod
    def prepare(arch: Architecture, positions: jax.Array, layout: Layout) -> Any:
        """Returns what all layers of this kind need for one pass over int[B, T] `positions`."""
        raise NotImplementedError

    def __call__(self, x: jax.Array, prepared: Any, cache: Any) -> tuple[jax.Array, Any]:
        """Maps [B, T, width] to [B, T, width], and also returns the layer's new cache."""
        raise NotImplementedError
