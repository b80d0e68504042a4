"""How the tokens of a pass follow one another. Each kind of layer reads that in its own way."""

from typing import NamedTuple

import jax

from lamer_jax.model.attention import Kernels


class Packed(NamedTuple):
    """A microbatch of [1, T] tokens, in which a shared prefix stands once. See `visibility.py`.

    Its steps begin and end at multiples of `kinds.alignment`, in the array and in their contexts.
    """

    kernels: Kernels
    depth: int  # no context is longer


class SharedPrefix(NamedTuple):
    """Says that the lanes form equal groups of neighbours, and that each group starts alike.

    Decoding on a CPU spends much of its time reading the cache. With this it reads the start of one
    lane in each group, and not of every lane.
    """

    lanes: jax.Array  # int[groups]: the one that is read for each group
    length: jax.Array  # int[]: how many positions every group has in common


class InLanes(NamedTuple):
    """Rows of [B, T] tokens that continue the contexts in a cache.

    Row b belongs to lane `lanes[b]`; without `lanes` there is one row for every lane. Neighbouring
    rows may continue the same lane. A row's live tokens come first, at consecutive positions. A
    context is cut by writing over it, from a position that `cache.Reuse` allows. The output for a
    token that is not live is finite, and means nothing.
    """

    kernels: Kernels
    live: jax.Array  # bool[B, T]
    lanes: jax.Array | None = None
    shared: SharedPrefix | None = None


Layout = Packed | InLanes | None  # With None, each row is one whole sequence.
