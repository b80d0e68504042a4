"""What all kinds of attention share, and the plain kind."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp

from lamer_jax.model.matmul import einsum

# (q [B, T, heads, D], k and v [B, T, kv_heads, D], layer cache) -> (output like q, layer cache)
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]

HIDDEN = -1e30  # a score; finite, so that a row that sees nothing of a block gives no NaN
ALIGNMENT = 64  # cuDNN gets a multiple of this many keys

Kernel = Literal["blockwise", "cudnn", "plain", "pallas"]


@dataclasses.dataclass(frozen=True)
class Kernels:
    """How attention is computed on a platform."""

    platform: str = "cpu"
    cache: Kernel = "blockwise"  # in the rollout; with `pallas`, prefill is blockwise
    update: Kernel = "blockwise"
    reason: str = ""  # why it is not the platform's quickest
    float32: bool = False  # `plain` widens its inputs, as the card has no bfloat16 products

    def __str__(self) -> str:
        names = {"cudnn": "cuDNN", "pallas": "Pallas"}
        cache, update = (names.get(kernel, kernel) for kernel in (self.cache, self.update))
        text = f"{cache} attention"
        if self.cache == "pallas":
            text += " in decoding, blockwise in prefill"
        elif cache != update:
            text += " in the rollout"
        if self.cache == "pallas" or cache != update:
            text += f" and {update} in the update"
        return f"{text} ({self.reason})" if self.reason else text


def masked(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    lengths: jax.Array,
    visible: jax.Array | None,
    kernel: Kernel,
) -> jax.Array:
    """The one call to cuDNN. The `plain` kernel is the same call, in XLA and with no loop.

    Row b has `lengths[b]` keys, of which its queries see those that are `visible`, bool[B, T, S].
    Each query has to see at least one.
    """
    chex.assert_shape(lengths, q.shape[:1])
    if visible is not None:
        chex.assert_shape(visible, (*q.shape[:2], k.shape[1]))
    with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else "default"):
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            mask=None if visible is None else visible[:, None],
            key_value_seq_lengths=lengths,
            implementation="cudnn" if kernel == "cudnn" else "xla",
        )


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
