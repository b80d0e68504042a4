"""The attention mask, against a stack in plain Python."""

import jax
import numpy as np

from lamer_jax.model.stack import stack_view
from lamer_jax.model.visibility import popped_at, sees


def test_the_rule_and_its_blocks_are_those_of_a_stack():
    rng, length, block, depth = np.random.default_rng(0), 48, 8, 12
    index = np.arange(length)
    in_blocks = jax.jit(stack_view, static_argnums=1)
    whole = jax.jit(
        lambda at: sees(
            index[:, None], index, jax.vmap(popped_at, (0, 0, None, None))(index, at, index, at)
        )
    )
    for _ in range(50):
        stack, positions, expected = [], [], np.zeros((length, length), bool)
        for token in range(length):
            grows = len(stack) < depth and rng.random() < 0.8
            positions.append(len(stack) if grows else rng.integers(max(len(stack), 1)))
            stack = [*stack[: positions[-1]], token]
            expected[token, stack] = True
        positions = np.array(positions)
        np.testing.assert_array_equal(whole(positions), expected)
        keys, visible, _ = jax.device_get(in_blocks(positions.reshape(-1, block), depth))
        for token in range(length):
            seen = keys[token // block][visible[token // block, token % block]]
            assert sorted(seen) == np.flatnonzero(expected[token]).tolist()
