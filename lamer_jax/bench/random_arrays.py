"""Fills shapes with `noise`, on the device."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from lamer_jax.bench import noise
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.weights import named_leaves


def random_model(like: Decoder) -> Decoder:
    """One small program for each shape of weight: one for the whole model is slow to compile."""
    weights = [
        jax.device_put(
            _draw(x.shape, x.dtype, noise.salt(name), *noise.spread(name, x.shape)), x.sharding
        )
        for name, x in named_leaves(like).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), weights)


def random_like(shapes: Any) -> Any:
    """Entries in [-1, 1)."""
    leaves, structure = jax.tree.flatten(shapes)
    drawn = [_draw(x.shape, x.dtype, i, 0.0, 1.0) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, drawn)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw(shape: tuple[int, ...], dtype: Any, salt: int, middle: float, reach: float) -> jax.Array:
    index = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
    return (middle + reach * noise.uniform(index, salt)).astype(dtype)
