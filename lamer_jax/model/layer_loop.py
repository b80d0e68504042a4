"""A loop over layers whose weights are separate arrays, so that one layer is compiled for all.

The usual `scan` needs the weights stacked along a new axis. Here they stay as checkpoints and
optimizers see them, and each pass takes its layer through a `switch`. That suits a CPU. An
accelerator would wait for the host at each switch, so there the layers are unrolled.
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
    kept: Sequence[str] = (),
) -> Carry:
    """Computes `carry = apply(carry, layer, index)` for each of `layers`, which are alike.

    The backward pass keeps each layer's carry, and the values whose `checkpoint_name` is in `kept`.
    It computes all others again.
    """
    structure = jax.tree.structure(layers[0])
    weights = [jax.tree.leaves(layer) for layer in layers]
    # Each branch of a differentiated switch would return a gradient for every layer. So the weights
    # go through it as constants, and their gradients come back through the slots.
    slots = [_gradient_slots(*same_kind) for same_kind in zip(*weights, strict=True)]
    branches = [lambda own=own: own for own in jax.lax.stop_gradient(weights)]

    def one_layer(carry: Carry, inputs: tuple) -> tuple[Carry, None]:
        index, own_slots = inputs
        own = map(_with_gradient_to, jax.lax.switch(index, branches), own_slots)
        return apply(carry, jax.tree.unflatten(structure, own), index), None

    policy = jax.checkpoint_policies.save_only_these_names(*kept)
    body = jax.checkpoint(one_layer, policy=policy, prevent_cse=False)
    return jax.lax.scan(body, carry, (jnp.arange(len(layers)), slots))[0]


def map_over_layers(function: Callable[[Layer], Any], layers: Sequence[Layer]) -> Any:
    """Returns `function(layer)` for each of `layers`, stacked along a new first axis."""
    branches = [lambda layer=layer: layer for layer in layers]
    indices = jnp.arange(len(layers))
    return jax.lax.map(lambda index: function(jax.lax.switch(index, branches)), indices)


@jax.custom_vjp
def _gradient_slots(*weights: jax.Array) -> jax.Array:
    """Stacks `weights`, only so that the stack can take their gradient. No copy is ever made."""
    return jnp.stack(weights)


def _split_gradient(_: None, gradient: jax.Array) -> tuple[jax.Array, ...]:
    # With indices that XLA cannot see, all layers share one kernel.
    indices = unfused([jnp.uint32(index) for index in range(len(gradient))])
    return tuple(jax.lax.dynamic_index_in_dim(gradient, i, keepdims=False) for i in indices)


_gradient_slots.defvjp(lambda *weights: (_gradient_slots(*weights), None), _split_gradient)


@jax.custom_jvp
def _with_gradient_to(weight: jax.Array, slot: jax.Array) -> jax.Array:
    """Returns `weight`, whose gradient then goes to `slot`."""
    return weight


@_with_gradient_to.defjvp
def _tangent_of_slot(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    return primals[0], tangents[1]
