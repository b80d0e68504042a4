"""Checksums of arrays, computed where they lie. They are the same however an array is sharded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.splits import mix


def checksums(arrays: dict[str, Any]) -> dict[str, int]:
    """A change in one element always shows, and any other almost always."""
    # One at a time: with many collectives in flight, CPU devices can block each other for good.
    return {name: int(_checksum(array)) for name, array in arrays.items()}


@jax.jit
def _checksum(array: jax.Array) -> jax.Array:
    """Checkpoints hold these, so the formula can never change."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    elif (
        array.dtype.itemsize < 4
    ):  # An optimizer may keep less than float32, which holds it exactly.
        array = array.astype(jnp.float32)
    index = jnp.zeros(array.shape, jnp.uint32)
    for axis, size in enumerate(array.shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    return mix(jax.lax.bitcast_convert_type(array, jnp.uint32) + mix(index + 1)).sum()
