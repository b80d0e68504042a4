"""Checksums of arrays, computed where they lie. They are the same however an array is sharded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.splits import mix


def checksums(arrays: dict[str, Any]) -> dict[str, int]:
    """Returns a 32-bit checksum of each array, by name.

    A change in one element always changes the checksum, and any other change almost always does.
    """
    # One at a time: with many collectives in flight, CPU devices can block each other for good.
    return {name: int(_checksum(array)) for name, array in arrays.items()}


@jax.jit
def _checksum(array: jax.Array) -> jax.Array:
    """Returns a uint32 scalar. Checkpoints store it, so the formula can never change."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    elif array.dtype.itemsize < 4:
        # An optimizer may keep its state in a narrower type, which float32 holds exactly.
        array = array.astype(jnp.float32)
    index = jnp.zeros(array.shape, jnp.uint32)
    for axis, size in enumerate(array.shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    return mix(jax.lax.bitcast_convert_type(array, jnp.uint32) + mix(index + 1)).sum()
