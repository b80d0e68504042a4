"""Keeps XLA from computing a value again wherever it is read."""

from typing import TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def unfused(arrays: T) -> T:
    """Returns a pytree of arrays unchanged, but makes XLA write them to memory at this point."""

    def through_a_branch(arrays: T) -> T:
        """Passes the arrays through a branch that is always taken.

        XLA for CPUs drops barriers before it fuses, but fuses nothing across a branch.
        """
        always = jax.lax.optimization_barrier(jnp.bool(True))
        return jax.lax.cond(always, lambda: arrays, lambda: jax.tree.map(jnp.zeros_like, arrays))

    barrier = jax.lax.optimization_barrier
    return jax.lax.platform_dependent(arrays, cpu=through_a_branch, default=barrier)
