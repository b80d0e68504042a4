"""What all kinds of attention share, and the plain kind."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lamer_jax.model.products import einsum

# (q [B, T, heads, D], k and v [B, T, kv_heads, D], layer cache) -> (output like q, layer cache)
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]

HIDDEN = -1e30  # a score; finite, so that a row that sees nothing of a block gives no NaN


def causal(q: jax.Array, k: jax.Array, v: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
    """Each row of the batch is one whole sequence."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    scores = einsum("btkgd,bskd->bkgts", grouped, k, out=jnp.float32) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, HIDDEN))
    return einsum("bkgts,bskd->btkgd", weights.astype(v.dtype), v).reshape(q.shape), cache


class Softmax(NamedTuple):
    """A softmax over keys that come a block at a time. Arrays are [B, kv_heads, group, T, ...]."""

    largest: jax.Array  # score
    total: jax.Array  # of exp(score - largest)
    weighted: jax.Array  # the values, summed with those weights

    @classmethod
    def start(cls, shape: tuple[int, ...]) -> "Softmax":
        column = jnp.zeros((*shape[:-1], 1))
        return cls(column + HIDDEN, column, jnp.zeros(shape))

    def add(self, scores: jax.Array, values: jax.Array) -> "Softmax":
        """`values` is [B, kv_heads, S, D]. After a visible key, a hidden one adds exactly 0."""
        now = jnp.maximum(self.largest, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - now), jnp.exp(self.largest - now)
        more = einsum("bkgts,bksd->bkgtd", weights.astype(values.dtype), values, out=jnp.float32)
        total = fade * self.total + weights.sum(-1, keepdims=True)
        return Softmax(now, total, fade * self.weighted + more)

    @property
    def mean(self) -> jax.Array:
        return self.weighted / self.total
