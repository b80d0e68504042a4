"""Qwen3.5's layer of linear attention: a short convolution, and then the gated delta rule."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from lamer_jax.model.architecture import Architecture, LinearShape
from lamer_jax.model.attention import Kernels
from lamer_jax.model.delta_rule import Inputs
from lamer_jax.model.layers import Linear, NextKey, RMSNorm, parameter
from lamer_jax.model.layout import Layout
from lamer_jax.model.mixer import Counts, Mixer, Room
from lamer_jax.model.recurrence import Recur, StateCache, Tokens, recurrence
from lamer_jax.model.sharding import TENSOR

_UNIT_LENGTH_EPS = 1e-6
# In a model from scratch the output is quiet, and the heads forget at these rates for each token.
_OUT_GAIN = 0.1
_SLOWEST, _FASTEST = 1e-3, 1e-1


class Convolution(nnx.Module):
    """The weights of a causal convolution of each channel by itself, shaped as in files."""

    def __init__(self, next_key: NextKey, channels: int, taps: int) -> None:
        weight = jax.random.normal(next_key(), (channels, 1, taps)) * taps**-0.5
        self.weight = parameter(weight, "heads", "one", "taps")


class LinearAttention(Mixer):
    """A mixer that has a recurrent state of fixed size in place of a KV cache."""

    attribute = "linear_attn"

    def __init__(self, arch: Architecture, next_key: NextKey, dtype: str) -> None:
        super().__init__(arch, next_key, dtype)
        self.shape = shape = _shape(arch)
        # The rule is computed in float32. A model in bfloat16 can let tensor cores round a little.
        self.precision = "highest" if dtype == "float32" else "high"
        heads, values = shape.value_heads, shape.value_heads * shape.value_size
        linear = functools.partial(Linear, next_key, dtype, arch.lora, arch.adapter_rank)
        self.in_proj_qkv = linear(heads=shape.channels, embed=arch.width)
        self.in_proj_z = linear(heads=values, embed=arch.width)
        self.in_proj_b = linear(heads=heads, embed=arch.width)
        self.in_proj_a = linear(heads=heads, embed=arch.width)
        self.conv1d = Convolution(next_key, shape.channels, shape.taps)
        self.A_log = parameter(jnp.log(jnp.geomspace(_SLOWEST, _FASTEST, heads)), "heads")
        self.dt_bias = parameter(jnp.zeros(heads), "heads")
        self.norm = RMSNorm(shape.value_size, arch.norm_eps)
        self.out_proj = linear(embed=arch.width, heads=values, gain=_OUT_GAIN)

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a, self.out_proj

    @staticmethod
    def counts(arch: Architecture) -> Counts:
        shape = _shape(arch)
        heads = shape.value_heads
        values = heads * shape.value_size
        projected = shape.channels + values + 2 * heads
        memory = values * shape.key_size
        # The gradient needs several arrays of each size, and a memory for each chunk. They are
        # float32, so they count twice.
        in_the_rule = 6 * heads * (shape.key_size + shape.value_size + shape.chunk)
        in_the_rule += 3 * shape.channels + 2 * memory // shape.chunk
        return Counts(
            weights=arch.width * (projected + values),
            projected=projected,
            activations=projected + 2 * in_the_rule,
            state=memory + (shape.taps - 1) * shape.channels,
        )

    @staticmethod
    def alignment(arch: Architecture) -> int:
        return _shape(arch).chunk

    @staticmethod
    def empty_cache(arch: Architecture, room: Room, dtype: str, kernels: Kernels) -> StateCache:
        return StateCache.empty(_shape(arch), room.lanes, room.prompt)

    @staticmethod
    def prepare(arch: Architecture, positions: jax.Array, layout: Layout) -> Recur:
        return recurrence(_shape(arch), positions, layout)

    def __call__(self, x: jax.Array, prepared: Recur, cache: Any) -> tuple[jax.Array, Any]:
        channels, z, b, a = (y.astype(jnp.float32) for y in self.project_in(x))
        log_alpha = -jnp.exp(self.A_log[...]) * jax.nn.softplus(a + self.dt_bias[...])

        def to_inputs(convolved: jax.Array) -> Inputs:
            return Inputs(*self._heads(jax.nn.silu(convolved)), log_alpha, jax.nn.sigmoid(b))

        taps = self.conv1d.weight[...][:, 0].T
        y, cache = prepared(Tokens(channels, taps, to_inputs, self.precision), cache)
        y = self.norm(y).reshape(z.shape) * jax.nn.silu(z)
        return self.project_out(y.astype(x.dtype)), cache

    def _heads(self, channels: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Splits [B, T, channels] into q, k and v, with a head for each value head of this device.

        The channels are in the files' order: all queries, all keys, and all values. So a device's
        share of them is not that of its heads, and the devices of a replica exchange them first.
        """
        shape = self.shape
        devices = shape.channels // channels.shape[-1]
        if devices > 1:
            channels = jax.lax.all_gather(channels, TENSOR, axis=2, tiled=True)
        keys = shape.key_heads * shape.key_size
        parts = jnp.split(channels, [keys, 2 * keys], axis=-1)
        if devices > 1:
            own = jax.lax.axis_index(TENSOR)
            parts = [x.reshape(*x.shape[:2], devices, -1)[:, :, own] for x in parts]
        q, k = (_unit_length(x.reshape(*x.shape[:2], -1, shape.key_size)) for x in parts[:2])
        q, k = (x.repeat(shape.value_heads // shape.key_heads, axis=2) for x in (q, k))
        return q * shape.key_size**-0.5, k, parts[2].reshape(*q.shape[:3], -1)


def _shape(arch: Architecture) -> LinearShape:
    assert arch.linear is not None
    return arch.linear


def _unit_length(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + _UNIT_LENGTH_EPS)
