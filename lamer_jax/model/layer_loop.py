"""A loop over layers whose weights are separate arrays, so that one layer is compiled for all.

The usual `scan` needs the weights stacked along a new axis, which would copy the whole model. Here
each pass takes its layer through a `switch`, and only weights that need a gradient are stacked.
That suits a CPU. An accelerator would wait for the host at each switch, so there the layers are
unrolled.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from lamer_jax.fusion import unfused

Carry = TypeVar("Carry")
Layer = TypeVar("Layer")


class Choice(NamedTuple):
    """One of `arrays`, which stands in a layer for a weight that is too large to copy."""

    which: jax.Array
    arrays: Sequence[jax.Array]

    def map(self, function: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """Returns `function` of the chosen array, which it reads where it lies."""
        return jax.lax.switch(self.which, [functools.partial(function, x) for x in self.arrays])


def loop_over_layers(
    apply: Callable[[Carry, Layer, jax.Array], Carry],
    carry: Carry,
    layers: Sequence[Layer],
    stacked: Layer | None = None,
    kept: Sequence[str] = (),
) -> Carry:
    """Computes `carry = apply(carry, layer, index)` for each of `layers`, which are alike.

    Where the layers have None, a weight comes from `stacked`, as `stack` returns it. Differentiate
    only with respect to those: each branch of the switch would return a gradient for every layer.

    The backward pass keeps each layer's carry, and the values whose `checkpoint_name` is in `kept`.
    It computes all others again.
    """
    structure = jax.tree.structure(layers[0])
    branches = [lambda own=own: own for own in map(jax.tree.leaves, layers)]

    def one_layer(carry: Carry, inputs: tuple) -> tuple[Carry, None]:
        index, from_stack = inputs
        layer = jax.tree.unflatten(structure, jax.lax.switch(index, branches))
        if from_stack is not None:
            layer = filled_in(layer, from_stack)
        return apply(carry, layer, index), None

    policy = jax.checkpoint_policies.save_only_these_names(*kept)
    body = jax.checkpoint(one_layer, policy=policy, prevent_cse=False)
    return jax.lax.scan(body, carry, (jnp.arange(len(layers)), stacked))[0]


def stack(layers: Sequence[Layer]) -> Layer:
    """Returns one layer whose weights have a new first axis, along which `layers` lie."""
    return jax.tree.map(lambda *weights: jnp.stack(weights), *layers)


def unstack(stacked: Layer, count: int) -> list[Layer]:
    """Returns the `count` layers that `stack` was given."""
    weights, structure = jax.tree.flatten(stacked)
    # With indices that XLA cannot see, all layers share one kernel.
    indices = unfused([jnp.uint32(index) for index in range(count)])
    take = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False)
    return [jax.tree.unflatten(structure, [take(x, i) for x in weights]) for i in indices]


def filled_in(layer: Layer, others: Layer) -> Layer:
    """Returns `layer` with the weights of `others` wherever it has None."""

    def choose(own: Any, other: Any) -> Any:
        return other if own is None else own

    return jax.tree.map(choose, layer, others, is_leaf=lambda weight: weight is None)
