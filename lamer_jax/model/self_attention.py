"""The layer of full attention."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.fusion import unfused
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import Attend, Kernels, causal
from lamer_jax.model.kv_cache import KVCache, cached, empty_kv_cache
from lamer_jax.model.layers import Linear, NextKey, RMSNorm
from lamer_jax.model.layout import Layout, Packed
from lamer_jax.model.mixer import Counts, Mixer, Room
from lamer_jax.model.tree_attention import tree_attention

Rotation = tuple[jax.Array, jax.Array]
_QK_GAIN = 0.3  # A model from scratch starts with nearly even attention. See `decoder.py`.


class SelfAttention(Mixer):
    """Grouped-query self-attention with RoPE."""

    attribute = "self_attn"

    def __init__(self, arch: Architecture, next_key: NextKey, dtype: str) -> None:
        super().__init__(arch, next_key, dtype)
        heads = arch.heads * arch.head_size
        kv_heads = arch.kv_heads * arch.head_size
        width, bias = arch.width, arch.qkv_bias
        linear = functools.partial(Linear, next_key, dtype, arch.lora, arch.adapter_rank)
        norm = functools.partial(RMSNorm, arch.head_size, arch.norm_eps, arch.norm_offset)
        self.head_size = arch.head_size
        self.gated = arch.gated_attention
        queries = 2 * heads if self.gated else heads  # Each head's query is followed by its gate.
        self.q_proj = linear(heads=queries, embed=width, bias=bias, gain=_QK_GAIN)
        self.k_proj = linear(kv_heads=kv_heads, embed=width, bias=bias, gain=_QK_GAIN)
        self.v_proj = linear(kv_heads=kv_heads, embed=width, bias=bias)
        self.o_proj = linear(embed=width, heads=heads)
        self.q_norm = norm() if arch.qk_norm else None
        self.k_norm = norm() if arch.qk_norm else None

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.q_proj, self.k_proj, self.v_proj, self.o_proj

    @staticmethod
    def counts(arch: Architecture) -> Counts:
        queries, keys = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
        gates = queries if arch.gated_attention else 0
        projected = 2 * queries + 2 * keys + gates
        return Counts(
            weights=arch.width * projected,
            projected=projected,
            activations=4 * queries + 2 * gates,
            queries=queries,
            cached=2 * keys,
        )

    @staticmethod
    def alignment(arch: Architecture) -> int:
        return 1

    @staticmethod
    def empty_cache(arch: Architecture, room: Room, dtype: str, kernels: Kernels) -> KVCache:
        return empty_kv_cache(arch, room.lanes, room.context, dtype, kernels)

    @staticmethod
    def prepare(
        arch: Architecture, positions: jax.Array, layout: Layout
    ) -> tuple[Rotation, Attend]:
        attend: Attend
        if layout is None:
            attend = causal
        elif isinstance(layout, Packed):
            attend = tree_attention(positions[0], layout.depth, layout.kernels)
        else:
            attend = cached(positions, layout.live, layout.lanes, layout.kernels, layout.shared)
        return _rotation(positions, arch), attend

    def __call__(
        self, x: jax.Array, prepared: tuple[Rotation, Attend], cache: Any
    ) -> tuple[jax.Array, Any]:
        rope, attend = prepared
        q, k, v = (y.reshape(*x.shape[:-1], -1, self.head_size) for y in self.project_in(x))
        gate = None
        if self.gated:
            q, gate = q[..., 0::2, :], q[..., 1::2, :]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        y, cache = attend(_rotate(q, *rope), _rotate(k, *rope), v, cache)
        if gate is not None:
            y *= jax.nn.sigmoid(gate)
        return self.project_out(y.reshape(*x.shape[:-1], -1)), cache


def _rotation(positions: jax.Array, arch: Architecture) -> Rotation:
    """Returns RoPE's cosines and sines for int[..., T] positions.

    Each is [..., T, 1, half], where `half` is half of the numbers in a head that are turned.
    """
    turned = int(arch.head_size * arch.rope_fraction)
    frequency = arch.rope_theta ** -(np.arange(0, turned, 2) / turned)
    scaling = arch.rope_scaling
    if scaling is not None:
        cycles = scaling.original_max_position_embeddings * frequency / (2 * np.pi)
        kept = np.interp(cycles, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        frequency = frequency * (kept + (1 - kept) / scaling.factor)
    angle = positions[..., None, None] * frequency.astype(np.float32)
    return unfused((jnp.cos(angle), jnp.sin(angle)))


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Applies RoPE to [..., T, heads, head_size]."""
    half = cos.shape[-1]
    a, b, rest = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x.dtype)
