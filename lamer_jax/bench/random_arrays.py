"""Fills shapes with random numbers on the device, by hashing the index of each entry."""

import functools
import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp

from lamer_jax.model.decoder import Decoder
from lamer_jax.model.weights import named_leaves

_BITS = 2**31 - 1


def random_model(like: Decoder) -> Decoder:
    """Returns a model with the shapes, dtypes and shardings of `like`, and random weights.

    Each shape of weight has its own small program, because one for the whole model is slow to
    compile.
    """
    weights = []
    for name, leaf in named_leaves(like).items():
        salt = zlib.crc32(name.encode()) & _BITS
        if leaf.ndim == 1:
            middle, reach = 1.0, 0.0
        elif name.endswith("lora_b"):
            middle, reach = 0.0, 0.0
        else:  # A matrix, [outputs, inputs], keeps the variance of its input.
            middle, reach = 0.0, (3 / leaf.shape[1]) ** 0.5
        weights.append(
            jax.device_put(_draw(leaf.shape, leaf.dtype, salt, middle, reach), leaf.sharding)
        )
    return jax.tree.unflatten(jax.tree.structure(like), weights)


def random_like(shapes: Any) -> Any:
    """Returns a pytree of arrays with these shapes and dtypes, and random entries in [-1, 1)."""
    leaves, structure = jax.tree.flatten(shapes)
    drawn = [_draw(x.shape, x.dtype, i, 0.0, 1.0) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, drawn)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw(shape: tuple[int, ...], dtype: Any, salt: int, middle: float, reach: float) -> jax.Array:
    """Returns an array whose entries are uniform within `reach` of `middle`."""

    def stir(x: jax.Array) -> jax.Array:
        return ((x ^ (x >> 15)) * 0x2C1B3C6D) & _BITS

    index = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
    uniform = (stir(stir(stir(index) ^ salt)) >> 7) * 2.0**-23 - 1
    return (middle + reach * uniform).astype(dtype)
