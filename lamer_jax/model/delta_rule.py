"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), for one token and for chunks.

Each head has a memory S of [key size, value size]. A token lets it decay, corrects what it holds
for the token's key, and reads it:

    S ← alpha S,    u = beta (v - Sᵀk),    S ← S + k uᵀ,    output = Sᵀq

All arrays are float32. A token with alpha = 1 and beta = 0 changes nothing.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Inputs(NamedTuple):
    """What the rule needs of each token. All fields have the same leading axes."""

    q: jax.Array  # [..., heads, key size]
    k: jax.Array  # [..., heads, key size]
    v: jax.Array  # [..., heads, value size]
    log_alpha: jax.Array  # [..., heads]
    beta: jax.Array  # [..., heads]

    def only(self, live: jax.Array) -> "Inputs":
        """Returns inputs in which the tokens that are not `live`, bool[...], change nothing."""
        log_alpha, beta = (jnp.where(live[..., None], x, 0) for x in (self.log_alpha, self.beta))
        return self._replace(log_alpha=log_alpha, beta=beta)


def one_token(memory: jax.Array, x: Inputs) -> tuple[jax.Array, jax.Array]:
    """Applies a token in each of [lanes]. Returns the output, shaped like `x.v`, and the memory."""
    alpha = jnp.exp(x.log_alpha)[..., None]
    # One product reads the old memory for both the key and the query.
    read = jnp.matmul(jnp.stack([x.k, x.q], axis=-2), memory, precision="highest")
    u = x.beta[..., None] * (x.v - alpha * read[..., 0, :])
    output = alpha * read[..., 1, :] + (x.q * x.k).sum(-1, keepdims=True) * u
    return output, alpha[..., None] * memory + x.k[..., :, None] * u[..., None, :]


def chunks(
    initial: jax.Array, x: Inputs, parent: jax.Array, precision: str
) -> tuple[jax.Array, jax.Array]:
    """Applies [chunks, tokens] that form a tree, with matrix products.

    Memories are numbered: first come the `initial` ones, [n, heads, key size, value size], and then
    the one after each chunk. Chunk i starts from number `parent[i]`, which is below n + i. The
    number of tokens in a chunk is a power of two.

    Returns the output, shaped like `x.v`, and the memory after each chunk.
    """
    product = functools.partial(jnp.matmul, precision=precision)
    q, k, v, log_alpha, beta = (array.swapaxes(1, 2) for array in x)  # [chunks, heads, tokens, ...]
    # The decays from a chunk's start to token i, from token j to token i, and from j to the end.
    total = jnp.cumsum(log_alpha, axis=-1)[..., None]
    from_start = jnp.exp(total)
    between = jnp.exp(jnp.where(np.tri(q.shape[2], dtype=bool), total - total.mT, -jnp.inf))
    to_end = between[..., -1, :, None]

    # A token's correction u depends on those before it, and on the memory S at the chunk's start:
    # (I + A) u = beta (v - from_start k S). So u = from_values - from_keys S, whatever S will be.
    a = jnp.tril(beta[..., None] * between * product(k, k.mT), -1)
    solve = _inverse(a, precision) * beta[..., None, :]
    from_values, from_keys = product(solve, v), product(solve, from_start * k)

    # The memory after a chunk is then linear in S. Only that product is left for a loop.
    keys = (to_end * k).mT
    transition = from_start[..., -1:, :] * jnp.eye(k.shape[-1]) - product(keys, from_keys)
    added = jnp.concatenate([initial, product(keys, from_values)])
    memories = _propagate(added, transition, parent, precision)

    before = memories[parent]
    u = from_values - product(from_keys, before)
    output = product(from_start * q, before) + product(between * product(q, k.mT), u)
    return output.swapaxes(1, 2), memories[len(initial) :]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _inverse(a: jax.Array, precision: str) -> jax.Array:
    """Returns the inverse of I + a, for strictly lower triangular matrices [..., n, n].

    It inverts the blocks on the diagonal, and doubles their size in each round. A power series in
    `a` would take as many products, but loses all precision where keys repeat.
    """
    n = a.shape[-1]

    def in_blocks(size: int) -> np.ndarray:
        block = np.arange(n) // size
        return block[:, None] == block

    product = functools.partial(jnp.matmul, precision=precision)
    inverse = jnp.eye(n) - jnp.where(in_blocks(2), a, 0)
    size = 2
    while size < n:
        joining = jnp.where(in_blocks(2 * size) & ~in_blocks(size), a, 0)
        inverse -= product(product(inverse, joining), inverse)
        size *= 2
    return inverse


def _inverse_forward(a: jax.Array, precision: str) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(a, precision)
    return inverse, inverse


def _inverse_backward(precision: str, inverse: jax.Array, d_inverse: jax.Array) -> tuple[jax.Array]:
    product = functools.partial(jnp.matmul, precision=precision)
    return (-product(product(inverse.mT, d_inverse), inverse.mT),)


_inverse.defvjp(_inverse_forward, _inverse_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _propagate(
    added: jax.Array, transition: jax.Array, parent: jax.Array, precision: str
) -> jax.Array:
    """Returns all memories. A chunk's is what it has `added`, plus `transition` @ its parent's."""
    own = jnp.arange(len(added) - len(parent), len(added))
    return _add_products(added, transition, parent, own, precision)


def _propagate_forward(
    added: jax.Array, transition: jax.Array, parent: jax.Array, precision: str
) -> tuple[jax.Array, tuple]:
    memories = _propagate(added, transition, parent, precision)
    return memories, (memories[parent], transition, parent)


def _propagate_backward(precision: str, saved: tuple, d_memories: jax.Array) -> tuple:
    """Sends each chunk's gradient to its parent. JAX's own rule would copy every memory."""
    before, transition, parent = saved
    first = len(d_memories) - len(parent)
    own = jnp.arange(first, len(d_memories))
    d_added = _add_products(d_memories, transition.mT, own, parent, precision, reverse=True)
    return d_added, jnp.matmul(d_added[first:], before.mT, precision=precision), None


_propagate.defvjp(_propagate_forward, _propagate_backward)


def _add_products(
    arrays: jax.Array,
    matrices: jax.Array,
    sources: jax.Array,
    targets: jax.Array,
    precision: str,
    reverse: bool = False,
) -> jax.Array:
    """Computes `arrays[targets[i]] += matrices[i] @ arrays[sources[i]]` for one i after another."""

    def add(arrays: jax.Array, one: tuple) -> tuple[jax.Array, None]:
        matrix, source, target = one
        take = functools.partial(jax.lax.dynamic_index_in_dim, arrays, keepdims=False)
        total = take(target) + jnp.matmul(matrix, take(source), precision=precision)
        return jax.lax.dynamic_update_index_in_dim(arrays, total, target, 0), None

    # Unsigned indices need no check for being negative, which would be a kernel of its own.
    steps = matrices, sources.astype(jnp.uint32), targets.astype(jnp.uint32)
    return jax.lax.scan(add, arrays, steps, reverse=reverse)[0]
