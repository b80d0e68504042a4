"""The unrolled generator gives the numbers of JAX's own."""

import chex
import jax
import numpy as np
import pytest

from envs_jax import threefry

KEY_DATA = np.random.default_rng(0).integers(2**32, size=(200, 2), dtype=np.uint32)


def draws(key):
    first, second = jax.random.split(key)
    folded = jax.random.fold_in(first, 2**31 + 5)
    return jax.random.uniform(folded, (3, 5)), jax.random.bits(second, (3,), np.uint8)


def test_an_unrolled_key_draws_the_same_numbers():
    keys = jax.random.wrap_key_data(KEY_DATA)
    ours = jax.jit(jax.vmap(lambda key: draws(threefry.unrolled(key))))(keys)
    chex.assert_trees_all_equal(ours, jax.jit(jax.vmap(draws))(keys))


@pytest.mark.parametrize(
    "make_key", [jax.random.key, jax.random.PRNGKey, lambda seed: jax.random.key(seed, impl="rbg")]
)
def test_a_split_gives_the_same_keys_of_the_same_kind(make_key):
    key = make_key(7)
    ours, expected = jax.jit(threefry.split)(key), jax.random.split(key)
    assert ours.dtype == expected.dtype and (ours == expected).all()


def test_the_older_threefry_scheme_is_left_to_jax():
    key = jax.random.key(0)
    with jax.threefry_partitionable(False):
        assert threefry.unrolled(key) is key
