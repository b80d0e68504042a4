"""What all kinds of attention share, and the plain kind."""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import chex
import jax
import jax.numpy as jnp

from lamer_jax.model.architecture import Architecture
from lamer_jax.model.matmul import einsum
from lamer_jax.model.visibility import sees

# (q [B, T, heads, D], k and v [B, T, kv_heads, D], layer cache) -> (output like q, layer cache)
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any], tuple[jax.Array, Any]]

ATTENDED = "attended"  # the `checkpoint_name` of what blockwise attention keeps for its gradient
HIDDEN = -1e30  # a score; finite, so that a row that sees nothing of a block gives no NaN
# cuDNN gets a multiple of this many keys. At other lengths its backward pass is reported to give
# NaN in the gradient of the queries.
ALIGNMENT = 128
# A CPU unrolls at most this many layers. Their prefill can then leave out most of the last one.
_MOST_UNROLLED = 2

Kernel = Literal["blockwise", "cudnn", "plain", "pallas"]
NAMES = {"cudnn": "cuDNN", "pallas": "Pallas"}  # as they are shown


@dataclasses.dataclass(frozen=True)
class Kernels:
    """How attention is computed on a platform."""

    platform: str = "cpu"
    cache: Kernel = "blockwise"  # in the rollout; with `pallas`, prefill is blockwise
    update: Kernel = "blockwise"
    reason: str = ""  # why it is not the platform's fastest
    float32: bool = False  # `plain` widens its inputs, as the card has no bfloat16 products
    failed_check: bool = False  # `plain` stands in for a kernel that has failed at start-up

    def loops_over(self, arch: Architecture) -> bool:
        """Returns whether a model's layers run in a loop, and not unrolled. See `layer_loop.py`.

        One pass of the loop applies a whole period of the layers' kinds.
        """
        repeats = arch.layers > max(arch.period, _MOST_UNROLLED) and arch.layers % arch.period == 0
        return repeats and self.platform == "cpu" and self.cache == "blockwise"

    def __str__(self) -> str:
        cache, update = (NAMES.get(kernel, kernel) for kernel in (self.cache, self.update))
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
    kernel: Kernel,
    *,
    lengths: jax.Array | None = None,
    visible: jax.Array | None = None,
) -> jax.Array:
    """Attends with cuDNN. The `plain` kernel is the same call, computed by XLA with no loop.

    The queries of row b see either its first `lengths[b]` keys, or the keys that are `visible`,
    bool[B, T, S]. Each query has to see at least one key. cuDNN is never given both arguments,
    because JAX's own tests hardly cover that combination.
    """
    if visible is None:
        chex.assert_shape(lengths, q.shape[:1])
    else:
        assert lengths is None
        chex.assert_shape(visible, (*q.shape[:2], k.shape[1]))
    precision = "highest" if q.dtype == jnp.float32 else "default"
    with jax.default_matmul_precision(precision), _no_gradient_for_the_mask():
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            mask=None if visible is None else visible[:, None],
            key_value_seq_lengths=lengths,
            implementation="cudnn" if kernel == "cudnn" else "xla",
        )


@contextlib.contextmanager
def _no_gradient_for_the_mask() -> Iterator[None]:
    """Keeps JAX 0.10 from asking cuDNN for the gradient of the bias that it makes of a mask.

    That gradient is as large as the scores, and JAX 0.10 has no public switch for it. JAX 0.11.1
    and later leave it out by themselves.
    """
    if not jax.__version__.startswith("0.10."):
        yield
        return
    cudnn: Any = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
    original = cudnn.should_export_dbias
    cudnn.should_export_dbias = lambda *shapes: False
    try:
        yield
    finally:
        cudnn.should_export_dbias = original


def causal(q: jax.Array, k: jax.Array, v: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
    """Computes causal attention, as an `Attend` for which each row is one whole sequence."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    scores = einsum("btkgd,bskd->bkgts", grouped, k, out=jnp.float32) * q.shape[-1] ** -0.5
    index = jnp.arange(q.shape[1])
    weights = jax.nn.softmax(jnp.where(sees(index[:, None], index), scores, HIDDEN))
    return einsum("bkgts,bskd->btkgd", weights.astype(v.dtype), v).reshape(q.shape), cache


class Softmax(NamedTuple):
    """A softmax over keys that come a block at a time. Arrays are [B, kv_heads, group, T, ...]."""

    largest: jax.Array  # the largest score so far
    total: jax.Array  # the sum of exp(score - largest)
    weighted: jax.Array  # the values, summed with those weights

    @classmethod
    def start(cls, shape: tuple[int, ...]) -> "Softmax":
        """Returns the state before any key, for queries of shape [B, kv_heads, group, T, D]."""
        column = jnp.zeros((*shape[:-1], 1))
        return cls(column + HIDDEN, column, jnp.zeros(shape))

    def add(self, scores: jax.Array, values: jax.Array) -> "Softmax":
        """Returns the state after one more block of S keys.

        `scores` is [B, kv_heads, group, T, S], and `values` is [B, kv_heads, S, D]. After a visible
        key, a hidden one adds exactly 0.
        """
        largest = jnp.maximum(self.largest, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - largest)
        rescale = jnp.exp(self.largest - largest)
        weighted = einsum(
            "bkgts,bksd->bkgtd", weights.astype(values.dtype), values, out=jnp.float32
        )
        total = rescale * self.total + weights.sum(-1, keepdims=True)
        return Softmax(largest, total, rescale * self.weighted + weighted)

    @property
    def mean(self) -> jax.Array:
        """The attention output over the keys so far, [B, kv_heads, group, T, D]."""
        return self.weighted / self.total
