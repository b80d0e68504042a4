"""Draws a decoder's trained weights at random, with one compiled layer for all."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from lamer_jax.model.architecture import Architecture
from lamer_jax.model.decoder import Decoder, Layer


def random_weights(like: Decoder, key: jax.Array) -> Decoder:
    """Returns `Decoder(arch, nnx.Rngs(key)).trained()`, with the shardings of `like`."""
    first_layer = like.with_layers([like.layers[0]]).trained()
    shardings, tree = jax.tree.flatten(jax.tree.map(lambda x: x.sharding, first_layer))
    draw = _compiled(like.arch, like.dtype, tree, tuple(shardings))
    model = draw(key, 0)
    later_layers = [draw(key, index).layers[0] for index in range(1, like.arch.layers)]
    return model.with_layers([model.layers[0], *later_layers])


@functools.lru_cache(1)
def _compiled(arch: Architecture, dtype: str, tree: Any, shardings: tuple) -> Any:
    """Returns a function from a key and an index to the model with that layer alone."""
    keys_in_a_layer = _keys_in_a_layer(arch)

    def draw(key: jax.Array, index: jax.Array) -> Decoder:
        # `nnx.Rngs` numbers its keys in the order of their use: embedding, layers and head.
        layer = 1 + index * keys_in_a_layer + jnp.arange(keys_in_a_layer)
        numbers = iter([0, *layer, 1 + arch.layers * keys_in_a_layer])
        one_layer = dataclasses.replace(arch, layers=1)
        return Decoder(one_layer, lambda: jax.random.fold_in(key, next(numbers)), dtype).trained()

    return jax.jit(draw, out_shardings=jax.tree.unflatten(tree, shardings))


def _keys_in_a_layer(arch: Architecture) -> int:
    """Returns how many random keys a layer takes."""
    keys = []

    def next_key() -> jax.Array:
        keys.append(jax.random.key(0))
        return keys[-1]

    nnx.eval_shape(lambda: Layer(arch, next_key, "float32"))
    return len(keys)
