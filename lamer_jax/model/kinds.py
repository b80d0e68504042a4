"""The table of the kinds of layer, and what follows from it for a whole model."""

import math

from lamer_jax.model.architecture import FULL_ATTENTION, LINEAR_ATTENTION, Architecture
from lamer_jax.model.linear_attention import LinearAttention
from lamer_jax.model.mixer import Counts, Mixer
from lamer_jax.model.self_attention import SelfAttention

MIXERS: dict[str, type[Mixer]] = {
    FULL_ATTENTION: SelfAttention,
    LINEAR_ATTENTION: LinearAttention,
}


def alignment(arch: Architecture) -> int:
    """Returns the number of tokens at whose multiples contexts can branch. It is a power of two."""
    return math.lcm(*(MIXERS[kind].alignment(arch) for kind in set(arch.layer_kinds)))


def layer_counts(arch: Architecture) -> Counts:
    """Returns the counts of all layers together, with their MLPs."""
    mlp = Counts(3 * arch.width * arch.mlp, projected=2 * arch.mlp, activations=4 * arch.mlp)
    parts = [MIXERS[kind].counts(arch) for kind in arch.layer_kinds] + [mlp] * arch.layers
    return Counts(*map(sum, zip(*parts, strict=True)))
