"""JAX's default random generator, written so that it compiles to straight-line code everywhere.

On a CPU, JAX runs Threefry's rounds as a loop, which writes its arrays to memory five times and
cannot be fused with the code around it. That loop would take most of a reset's time. This module
gives the same numbers without it, as JAX itself does on a GPU or TPU.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl, threefry_prng_impl

# The constants of Threefry-2x32 with 20 rounds.
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def unrolled(key: jax.Array) -> jax.Array:
    """Returns a key from which `jax.random` draws the same numbers as from `key`, but faster.

    The result has a dtype of its own, so keep it out of states. A key of another generator is
    returned as it is.
    """
    if jax.random.key_impl(key) != "threefry2x32" or not jax.threefry_partitionable.value:
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_UNROLLED)


def split(key: jax.Array) -> jax.Array:
    """Returns the same two keys as `jax.random.split(key)`, with the same dtype, but faster."""
    data = jax.random.key_data(jax.random.split(unrolled(key)))
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))
    return data


def _hash(key: jax.Array, counter: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the two words that `key`, uint32[2], gives for each `counter`, uint32[...]."""
    # This uses `lax` because it traces several times faster than the operators of `jnp`.
    first, second = (jnp.broadcast_to(word, counter.shape) for word in key)
    schedule = (first, second, first ^ second ^ _PARITY)
    x, y = first, second + counter
    for block in range(1, 6):
        for bits in _ROTATIONS[(block - 1) % 2]:
            x = jax.lax.add(x, y)
            high = jax.lax.shift_left(y, np.uint32(bits))
            low = jax.lax.shift_right_logical(y, np.uint32(32 - bits))
            y = jax.lax.bitwise_xor(x, jax.lax.bitwise_or(high, low))
        x = x + schedule[block % 3]
        y = y + schedule[(block + 1) % 3] + np.uint32(block)
    return x, y


def _counters(shape: Any) -> jax.Array:
    """Returns uint32[shape]: the flat index of each element."""
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _split(key: jax.Array, shape: Any) -> jax.Array:
    """Returns the data of new keys, uint32[*shape, 2]."""
    return jnp.stack(_hash(key, _counters(shape)), axis=-1)


def _fold_in(key: jax.Array, number: Any) -> jax.Array:
    """Returns the data of the key for a scalar `number`, uint32[2]."""
    return jnp.stack(_hash(key, jnp.asarray(number, jnp.uint32)))


def _random_bits(key: jax.Array, width: int, shape: Any) -> jax.Array:
    """Returns random unsigned integers of `width` bits."""
    if width != 32:
        return threefry_prng_impl.random_bits(key, width, shape)
    x, y = _hash(key, _counters(shape))
    return x ^ y


_UNROLLED: Any = define_prng_impl(
    key_shape=(2,),
    seed=threefry_prng_impl.seed,
    split=_split,
    random_bits=_random_bits,
    fold_in=_fold_in,
    name="unrolled_threefry2x32",
    tag="unrolled",
)
