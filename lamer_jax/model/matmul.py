"""Matrix products, in the forms that are fast."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

_FEW_ROWS = 32
_TILE = 64  # rows of a matrix, in a GPU's products
# Without barriers, XLA would turn each product back into its usual form.
_barrier = jax.lax.optimization_barrier


def einsum(equation: str, x: jax.Array, y: jax.Array, out: Any = None) -> jax.Array:
    """Multiplies in the dtype of `x`. Float32 means float32: accelerators would round it."""
    precision = jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else None

    def product(out: Any) -> jax.Array:
        return jnp.einsum(
            equation, x, y.astype(x.dtype), precision=precision, preferred_element_type=out
        )

    if x.dtype == jnp.float32 or out is not None:
        return product(out)
    # XLA uses a CPU's bfloat16 instructions only for a product whose result is float32.
    return jax.lax.platform_dependent(
        cpu=lambda: product(jnp.float32).astype(x.dtype), default=lambda: product(None)
    )


@functools.partial(jax.jit, static_argnames="out")
def project(x: jax.Array, matrix: jax.Array, out: Any = None) -> jax.Array:
    """Multiplies [..., in] by a `matrix` of [out, in], which gives [..., out].

    Both factors get the dtype of `matrix`. The argument `out` is the result's dtype, by default
    that of `x`.
    """
    rows = x.reshape(-1, x.shape[-1])
    return _project(rows, matrix, out).reshape(*x.shape[:-1], len(matrix))


@jax.jit
def project_each(x: jax.Array, matrices: list[jax.Array]) -> list[jax.Array]:
    """Returns `project(x, matrix)` for each of `matrices`."""

    def joined(numbers: list[int]) -> dict[int, jax.Array]:
        """Multiplies by those of the matrices at once."""
        chosen = [matrices[number] for number in numbers]
        ends = list(itertools.accumulate(map(len, chosen)))
        products = jnp.split(project(x, jnp.concatenate(chosen)), ends[:-1], axis=-1)
        return dict(zip(numbers, products, strict=True))

    def in_few_products() -> list[jax.Array]:
        """On a GPU, XLA makes no joined copy if each matrix but the last fills whole tiles."""
        ragged = [number for number, matrix in enumerate(matrices[:-1]) if len(matrix) % _TILE]
        products = joined([number for number in range(len(matrices)) if number not in ragged])
        if ragged:
            products |= joined(ragged)
        return [products[number] for number in range(len(matrices))]

    return jax.lax.platform_dependent(
        cuda=in_few_products, default=lambda: [project(x, matrix) for matrix in matrices]
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _project(x: jax.Array, matrix: jax.Array, out: Any) -> jax.Array:
    """Computes `project` for [rows, in], in the form that is fastest on the platform."""
    if x.dtype != matrix.dtype:  # A CPU's loop over layers keeps its activations in float32.
        x, out = x.astype(matrix.dtype), out or x.dtype

    def usual() -> jax.Array:
        return einsum("ti,oi->to", x, matrix, out)

    def weights_first() -> jax.Array:
        """Computes the product with the matrix as the left factor.

        A CPU's float32 kernels rearrange the right factor, which for a few rows takes most of the
        time.
        """
        return _barrier(einsum("oi,it->ot", matrix, _barrier(x.T), out)).T

    if len(x) > _FEW_ROWS or x.dtype != jnp.float32:
        return usual()
    return jax.lax.platform_dependent(cpu=weights_first, default=usual)


def _forward(x: jax.Array, matrix: jax.Array, out: Any) -> tuple[jax.Array, tuple]:
    return _project(x, matrix, out), (x, matrix)


def _backward(_: Any, saved: tuple, d_y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the gradients of `x` and of `matrix`."""
    x, matrix = saved
    d_x_dtype = None if x.dtype == matrix.dtype else x.dtype
    x, d_y = x.astype(matrix.dtype), d_y.astype(matrix.dtype)

    def least_copied() -> jax.Array:
        """Returns the matrix's gradient with the least copying. A CPU has to transpose a factor."""
        if x.size + matrix.size < d_y.size:
            return _barrier(einsum("it,to->io", _barrier(_barrier(x).T), d_y)).T
        return einsum("ot,ti->oi", _barrier(_barrier(d_y).T), x)

    d_matrix = jax.lax.platform_dependent(
        cpu=least_copied, default=lambda: einsum("to,ti->oi", d_y, x)
    )
    return einsum("to,oi->ti", d_y, matrix, d_x_dtype), d_matrix


_project.defvjp(_forward, _backward)
