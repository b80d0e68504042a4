"""The decoder's building blocks."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from lamer_jax.model.architecture import Lora
from lamer_jax.model.layer_loop import Choice
from lamer_jax.model.matmul import project, project_each
from lamer_jax.model.sharding import TENSOR, gather, is_cut

PROJECTED = "projected"  # the `checkpoint_name` of what a `Linear` keeps for the gradient
NextKey = Callable[[], jax.Array]  # gives a new random key at each call, as `nnx.Rngs` does


def parameter(value: jax.Array, *axes: str) -> nnx.Param:
    """Returns a weight that carries the logical name of each axis, for sharding."""
    return nnx.Param(value, logical_axes=axes, whole_shape=value.shape)


class Linear(nnx.Module):
    """A linear layer whose `weight` is [out, in], as in Hugging Face files.

    Rounding to bfloat16 would lose much of a small adapter that is merged into `weight`. So such a
    model also has the adapter's frozen factors, and applies them apart. A `weight` in float32
    includes the adapter all the same, as checkpoints and exports do, and one in bfloat16 does not.
    """

    def __init__(
        self,
        next_key: NextKey,
        dtype: str,
        lora: Lora | None = None,
        adapter_rank: int = 0,
        *,
        bias: bool = False,
        gain: float = 1,
        **axes: int,
    ) -> None:
        """Initializes the weights.

        `dtype` is that of a product's factors. `axes` gives the logical name and size of the output
        axis, and then of the input axis.
        """
        self.dtype = dtype
        (out_axis, out_size), (in_axis, in_size) = axes.items()
        weight = jax.random.normal(next_key(), (out_size, in_size)) * (gain * in_size**-0.5)
        self.weight = parameter(weight, *axes)
        self.bias = parameter(jnp.zeros(out_size), out_axis) if bias else None
        self.in_place: Choice | None = nnx.data(None)  # is read for `weight` in a CPU's decoding
        self.lora = lora
        if lora is not None:  # As in PEFT, so that learning rates carry over.
            a = jax.random.uniform(next_key(), (lora.rank, in_size), minval=-1) * in_size**-0.5
            self.lora_a = parameter(a, "rank", in_axis)
            self.lora_b = parameter(jnp.zeros((out_size, lora.rank)), out_axis, "rank")
        self.has_adapter = adapter_rank > 0
        if self.has_adapter:
            self.adapter_a = parameter(jnp.zeros((adapter_rank, in_size)), "adapter", in_axis)
            self.adapter_b = parameter(jnp.zeros((out_size, adapter_rank)), out_axis, "adapter")

    def without_adapter(self) -> nnx.Param:
        """Returns this device's part of `weight`, less the adapter if it includes one."""
        if not self.has_adapter or self.weight[...].dtype != jnp.float32:
            return self.weight
        b, a = (factor[...].astype(jnp.float32) for factor in (self.adapter_b, self.adapter_a))
        change = jnp.matmul(b, a, precision="highest")
        return jax.tree.map(lambda weight: weight - change, self.weight)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [..., in] to [..., out], in the dtype of x."""
        low_rank = None
        if self.lora is not None:
            reduced = checkpoint_name(self._times(x, self.lora_a), PROJECTED)
            low_rank = self._times(reduced, self.lora_b)
        return checkpoint_name(self.finish(x, self.product(x), low_rank), PROJECTED)

    def product(self, x: jax.Array) -> jax.Array:
        """Returns this device's W x."""
        if self.in_place is not None:
            return self.in_place.map(lambda matrix: project(x, matrix))
        return self._times(x, self.without_adapter())

    def _times(self, x: jax.Array, matrix: nnx.Param) -> jax.Array:
        return project(x, gather(matrix, self.dtype))

    def finish(self, x: jax.Array, y: jax.Array, low_rank: jax.Array | None) -> jax.Array:
        """Returns the layer's output for x, from this device's W x and LoRA's B A x."""
        if self.lora is not None and low_rank is not None:
            y += self.lora.scale * low_rank
        if self.has_adapter:
            y += self._times(self._times(x, self.adapter_a), self.adapter_b)
        if x.shape[-1] < self.weight.whole_shape[1]:  # Each device has summed over its inputs.
            y = jax.lax.psum(y, TENSOR)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class JoinedLora(nnx.Module):
    """The LoRA factors of matrices with the same input, joined into one pair for sampling.

    A decoding step on a GPU then takes two products for all of these matrices, and not three for
    each. Adding B A to the weights would take one, but bfloat16 would round small updates away.
    """

    def __init__(self, linears: Sequence[Linear]) -> None:
        self.a = nnx.data(jnp.concatenate([linear.lora_a[...] for linear in linears]))
        self.b = nnx.data(jax.scipy.linalg.block_diag(*(linear.lora_b[...] for linear in linears)))


class Block(nnx.Module):
    """Half a layer: some matrices that all read its input, and one that gives its output."""

    def __init__(self) -> None:
        self.joined_in: JoinedLora | None = nnx.data(None)
        self.joined_out: JoinedLora | None = nnx.data(None)

    @property
    def linears(self) -> tuple[Linear, ...]:
        """The matrices, of which the last gives the output."""
        raise NotImplementedError

    def join_lora(self) -> None:
        """Prepares LoRA's factors for sampling."""
        self.joined_in = JoinedLora(self.linears[:-1])
        self.joined_out = JoinedLora(self.linears[-1:])

    def project_in(self, x: jax.Array) -> list[jax.Array]:
        """Applies each matrix but the last to the block's input."""
        return _apply_all(x, self.linears[:-1], self.joined_in)

    def project_out(self, x: jax.Array) -> jax.Array:
        """Applies the last matrix."""
        return _apply_all(x, self.linears[-1:], self.joined_out)[0]


def _apply_all(x: jax.Array, linears: Sequence[Linear], lora: JoinedLora | None) -> list[jax.Array]:
    """Applies each of `linears` to x. `lora` holds their factors, if those have been joined."""
    if lora is None:
        return [linear(x) for linear in linears]
    if linears[0].in_place is None:
        *products, reduced = project_each(x, [*(linear.weight[...] for linear in linears), lora.a])
    else:
        products, reduced = [linear.product(x) for linear in linears], project(x, lora.a)
    ends = np.cumsum([y.shape[-1] for y in products])
    low_rank = jnp.split(project(reduced, lora.b), ends[:-1], axis=-1)
    return [
        linear.finish(x, product, change)
        for linear, product, change in zip(linears, products, low_rank, strict=True)
    ]


class Embedding(Linear):
    """A matrix with a row for each token, which embeds tokens or scores them."""

    def look_up(self, tokens: jax.Array, dtype: str) -> jax.Array:
        """Maps int[...] tokens to their embeddings, [..., width], in `dtype`."""
        rows = gather(self.weight)
        if not is_cut(self.weight, 0):
            return rows[tokens].astype(dtype)
        local = tokens - len(rows) * jax.lax.axis_index(TENSOR)
        embedded = rows.at[local].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return jax.lax.psum(embedded.astype(dtype), TENSOR)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Projects [..., width] to float32[..., vocab]."""
        scores = project(hidden, gather(self.weight).astype(hidden.dtype), out=jnp.float32)
        if is_cut(self.weight, 0):
            return jax.lax.all_gather(scores, TENSOR, axis=scores.ndim - 1, tiled=True)
        return scores


class ValueHead(nnx.Module):
    """PPO's critic, which shares the policy's trunk. It starts at 0."""

    def __init__(self, width: int) -> None:
        self.weight = parameter(jnp.zeros(width), "value")
        self.bias = parameter(jnp.zeros(1), "value")

    def estimate(self, hidden: jax.Array) -> jax.Array:
        """Maps [..., width] to float32[...]."""
        return (hidden.astype(jnp.float32) * self.weight[...]).sum(-1) + self.bias[0]


class RMSNorm(nnx.Module):
    """Root-mean-square normalization of the last axis, computed in float32.

    It scales its result by `offset` plus its weight.
    """

    def __init__(self, size: int, eps: float, offset: float = 0) -> None:
        self.weight = parameter(jnp.ones(size) - offset, "norm")
        self.offset = offset
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [..., size] to the same shape and dtype."""
        y = x.astype(jnp.float32).reshape(-1, x.shape[-1])
        y = y * jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + self.eps)
        return (y * (self.offset + self.weight[...])).astype(x.dtype).reshape(x.shape)
