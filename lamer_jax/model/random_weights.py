"""Draws a decoder's trained weights at random, with one compiled period of layers for all."""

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
    arch = like.arch
    first_layers = like.with_layers(like.layers[: arch.period]).trained()
    shardings, tree = jax.tree.flatten(jax.tree.map(lambda x: x.sharding, first_layers))
    draw = _compiled(arch, like.dtype, tree, tuple(shardings))
    model = draw(key, 0)
    layers = list(model.layers)
    while len(layers) < arch.layers:
        layers += draw(key, len(layers) // arch.period).layers
    return model.with_layers(layers[: arch.layers])


@functools.lru_cache(1)
def _compiled(arch: Architecture, dtype: str, tree: Any, shardings: tuple) -> Any:
    """Returns a function from a key and an index to the model with only that period of layers."""
    one_period = dataclasses.replace(arch, layers=arch.period)
    keys_of = {kind: _keys_in_a_layer(kind, arch) for kind in set(arch.layer_kinds)}
    in_a_period = sum(keys_of[kind] for kind in one_period.layer_kinds)
    in_all_layers = sum(keys_of[kind] for kind in arch.layer_kinds)

    def draw(key: jax.Array, index: jax.Array) -> Decoder:
        # `nnx.Rngs` numbers its keys in the order of their use: embedding, layers and head.
        layers = 1 + index * in_a_period + jnp.arange(in_a_period)
        numbers = iter([0, *layers, 1 + in_all_layers])
        return Decoder(one_period, lambda: jax.random.fold_in(key, next(numbers)), dtype).trained()

    return jax.jit(draw, out_shardings=jax.tree.unflatten(tree, shardings))


def _keys_in_a_layer(kind: str, arch: Architecture) -> int:
    """Returns how many random keys a layer of that kind takes."""
    keys = []

    def next_key() -> jax.Array:
        keys.append(jax.random.key(0))
        return keys[-1]

    nnx.eval_shape(lambda: Layer(kind, arch, next_key, "float32"))
    return len(keys)
