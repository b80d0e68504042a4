"""The decoder. Its attributes carry the names that weights have in Hugging Face files."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from lamer_jax.model import layer_loop
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import ATTENDED, Attend, Kernels, causal
from lamer_jax.model.cache import Cache, LayerCache
from lamer_jax.model.layers import (
    PROJECTED,
    Embedding,
    JoinedLora,
    Linear,
    NextKey,
    RMSNorm,
    ValueHead,
    apply_all,
    rotate,
    rotation,
)
from lamer_jax.model.sharding import gather, map_weights

Rotation = tuple[jax.Array, jax.Array]

# A model from scratch starts with nearly even attention, quiet MLPs and small embeddings, so that
# every token of the prompt reaches the logits. With all gains 1 it learns to use its memory late.
_QK_GAIN = 0.3
_MLP_GAIN = 0.05
_EMBED_GAIN = 0.16
_HEAD_GAIN = 0.5


class SelfAttention(nnx.Module):
    """Grouped-query self-attention with RoPE."""

    def __init__(self, arch: Architecture, next_key: NextKey, dtype: str) -> None:
        heads = arch.heads * arch.head_size
        kv_heads = arch.kv_heads * arch.head_size
        width, bias = arch.width, arch.qkv_bias
        linear = functools.partial(Linear, next_key, dtype, arch.lora, arch.adapter_rank)
        self.head_size = arch.head_size
        self.q_proj = linear(heads=heads, embed=width, bias=bias, gain=_QK_GAIN)
        self.k_proj = linear(kv_heads=kv_heads, embed=width, bias=bias, gain=_QK_GAIN)
        self.v_proj = linear(kv_heads=kv_heads, embed=width, bias=bias)
        self.o_proj = linear(embed=width, heads=heads)
        self.q_norm = RMSNorm(arch.head_size, arch.norm_eps) if arch.qk_norm else None
        self.k_norm = RMSNorm(arch.head_size, arch.norm_eps) if arch.qk_norm else None
        self.joined_in: JoinedLora | None = nnx.data(None)  # see `Decoder.for_sampling`
        self.joined_out: JoinedLora | None = nnx.data(None)

    @property
    def input_projections(self) -> tuple[Linear, ...]:
        """The query, key and value projections, which all read the same input."""
        return self.q_proj, self.k_proj, self.v_proj

    def __call__(
        self, x: jax.Array, rope: Rotation, attend: Attend, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        """Maps [B, T, width] to [B, T, width], and also returns the layer's new cache."""
        q, k, v = (
            projected.reshape(*x.shape[:-1], -1, self.head_size)
            for projected in apply_all(x, self.input_projections, self.joined_in)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        y, cache = attend(rotate(q, *rope), rotate(k, *rope), v, cache)
        (y,) = apply_all(y.reshape(*x.shape[:-1], -1), [self.o_proj], self.joined_out)
        return y, cache


class SwiGLU(nnx.Module):
    """The gated MLP, down(silu(gate(x)) * up(x))."""

    def __init__(self, arch: Architecture, next_key: NextKey, dtype: str) -> None:
        linear = functools.partial(Linear, next_key, dtype, arch.lora, arch.adapter_rank)
        self.gate_proj = linear(mlp=arch.mlp, embed=arch.width)
        self.up_proj = linear(mlp=arch.mlp, embed=arch.width)
        self.down_proj = linear(embed=arch.width, mlp=arch.mlp, gain=_MLP_GAIN)
        self.joined_in: JoinedLora | None = nnx.data(None)  # see `Decoder.for_sampling`
        self.joined_out: JoinedLora | None = nnx.data(None)

    @property
    def input_projections(self) -> tuple[Linear, ...]:
        """The gate and up projections, which both read the same input."""
        return self.gate_proj, self.up_proj

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [..., width] to [..., width]."""
        gate, up = apply_all(x, self.input_projections, self.joined_in)
        (y,) = apply_all(jax.nn.silu(gate) * up, [self.down_proj], self.joined_out)
        return y


class Layer(nnx.Module):
    """One transformer layer: attention and then the MLP, each with a norm and a residual."""

    def __init__(self, arch: Architecture, next_key: NextKey, dtype: str) -> None:
        self.input_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.self_attn = SelfAttention(arch, next_key, dtype)
        self.post_attention_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.mlp = SwiGLU(arch, next_key, dtype)

    @property
    def linears(self) -> tuple[Linear, ...]:
        """The layer's seven matrices."""
        attention, mlp = self.self_attn, self.mlp
        return *attention.input_projections, attention.o_proj, *mlp.input_projections, mlp.down_proj

    @jax.named_scope("layer")
    def __call__(
        self, x: jax.Array, rope: Rotation, attend: Attend, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        """Maps [B, T, width] to [B, T, width], and also returns the layer's new cache."""
        y, cache = self.self_attn(self.input_layernorm(x), rope, attend, cache)
        x = x + y
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Decoder(nnx.Module):
    """A pytree of weights that computes in `dtype`. Those that are trained are float32."""

    def __init__(self, arch: Architecture, next_key: NextKey, dtype: str = "float32") -> None:
        self.arch = arch
        self.dtype = dtype
        embedding = functools.partial(
            Embedding, next_key, dtype, vocab=arch.vocab, embed=arch.width
        )
        self.embed_tokens = embedding(gain=_EMBED_GAIN)
        self.layers = nnx.List([Layer(arch, next_key, dtype) for _ in range(arch.layers)])
        self.stack: Layer | None = nnx.data(None)  # see `stacked`
        self.norm = RMSNorm(arch.width, arch.norm_eps)
        self.lm_head = None if arch.tied else embedding(gain=_HEAD_GAIN)
        self.value_head = ValueHead(arch.width) if arch.value_head else None

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        attend: Attend = causal,
        cache: Cache | None = None,
        remat: bool = False,
        looped: bool = False,
    ) -> tuple[jax.Array, Any]:
        """Maps int[B, T] tokens to hidden states [B, T, width], and returns the new cache too.

        `attend` decides what each token sees. With `remat` only each layer's input is kept for
        the backward pass. `looped` is `Kernels.loops_over`, for the kernels that made the cache.
        """
        assert cache is None or len(cache) == (1 if looped else self.arch.layers)
        x = self.embed_tokens.look_up(tokens, self.dtype)
        rope = rotation(positions, self.arch)

        def apply(layer: Layer, x: jax.Array, layer_cache: LayerCache | None) -> Any:
            return layer(x, rope, attend, layer_cache)

        through_layers = self._in_a_loop if looped else self._unrolled
        x, cache = through_layers(apply, x, cache, remat)
        return self.norm(x), cache

    def _unrolled(self, apply: Callable, x: jax.Array, cache: Cache | None, remat: bool) -> Any:
        """Applies the layers one after another, so that each is traced and compiled.

        A `jit` around the layer would trace it once. But in bfloat16 the gradient's forward pass
        would then round unlike a plain one, and a narrow clipping range would notice that.
        """
        caches = []
        for index, layer in enumerate(self.layers):
            apply_layer = jax.checkpoint(apply) if remat else apply
            x, layer_cache = apply_layer(layer, x, cache[index] if cache else None)
            caches.append(layer_cache)
        return x, tuple(caches)

    def _in_a_loop(self, apply: Callable, x: jax.Array, cache: Cache | None, remat: bool) -> Any:
        """Applies the layers in a loop, so that only one is compiled.

        Only the factors of matrix products are in `dtype`, and all else is float32. A CPU has no
        other arithmetic in bfloat16, and would round after every operation.
        """
        # For a single token, copying a layer's float32 matrices would add a fifth to its time.
        reads_in_place = cache is not None and x.shape[1] == 1 and self.dtype == "float32"

        def one_layer(carry: tuple, layer: Layer, index: jax.Array) -> tuple:
            x, stacked = carry
            if reads_in_place:
                layer = self._with_matrices_in_place(layer, index)
            layer_cache = None if stacked is None else stacked._replace(layer=index)
            x, layer_cache = apply(layer, x, layer_cache)
            stacked = None if layer_cache is None else layer_cache._replace(layer=None)
            return x, stacked

        start = x.astype(jnp.float32), cache[0] if cache else None
        kept = () if remat else (PROJECTED, ATTENDED)
        layers = list(self.layers)
        x, stacked = layer_loop.loop_over_layers(one_layer, start, layers, self.stack, kept)
        return x.astype(self.dtype), (stacked,)

    def _with_matrices_in_place(self, layer: Layer, index: jax.Array) -> Layer:
        """Gives each matrix of the loop's copy of a layer a `Choice`, so that no copy is read."""
        for linear, *originals in zip(
            *(each.linears for each in (layer, *self.layers)), strict=True
        ):
            linear.in_place = layer_loop.Choice(
                index, [original.weight[...] for original in originals]
            )
        return layer

    def with_layers(self, layers: Sequence[Layer]) -> "Decoder":
        """Returns a copy that has these layers in place of its own."""
        model = jax.tree.map(lambda x: x, self)
        model.arch = dataclasses.replace(self.arch, layers=len(layers))
        model.layers = nnx.List(jax.tree.map(lambda x: x, list(layers)))
        return model

    def stacked(self, kernels: Kernels) -> "Decoder":
        """Returns the form of the model that is fastest to differentiate and to compile.

        If the layers run in a loop, that is a copy whose trained weights have moved from `layers`
        to `stack`, which has one array for each kind of weight. Otherwise it is the model itself.
        """
        if self.stack is not None or not kernels.loops_over(self.arch.layers):
            return self
        trained = list(self.trained().layers)
        frozen = jax.tree.map(lambda w, new: w if new is None else None, list(self.layers), trained)
        model = self.with_layers(frozen)
        model.stack = layer_loop.stack(trained)
        return model

    def unstacked(self) -> "Decoder":
        """Returns the model that `stacked` was called on."""
        if self.stack is None:
            return self
        trained = layer_loop.unstack(self.stack, self.arch.layers)
        model = self.with_layers(layer_loop.filled_in(list(self.layers), trained))
        model.stack = None
        return model

    @property
    def head(self) -> Embedding:
        """The layer that holds the output embedding."""
        return self.embed_tokens if self.lm_head is None else self.lm_head

    def in_compute_dtype(self) -> "Decoder":
        """Returns a copy whose matrices are in the compute dtype, with their FSDP shards joined."""
        model = jax.tree.map(lambda x: x, self)  # a copy
        if self.arch.adapter_rank:
            for _, module in nnx.iter_graph(model):
                if isinstance(module, Linear):
                    module.weight = module.without_adapter()
        return map_weights(lambda w: gather(w, self.dtype if w[...].ndim == 2 else None), model)

    def for_sampling(self) -> "Decoder":
        """Returns a copy that gives the same results, and leaves decoding nothing to prepare."""
        model = self.in_compute_dtype()
        if self.arch.lora is not None:
            for layer in model.layers:
                attention, mlp = layer.self_attn, layer.mlp
                attention.joined_in = JoinedLora(attention.input_projections)
                attention.joined_out = JoinedLora([attention.o_proj])
                mlp.joined_in = JoinedLora(mlp.input_projections)
                mlp.joined_out = JoinedLora([mlp.down_proj])
        return model

    def trained(self) -> "Decoder":
        """Returns the same tree with None in place of each frozen weight."""
        if self.arch.lora is None and not self.arch.adapter_rank:
            return self
        if self.arch.lora is None:
            return map_weights(
                lambda w: None if "adapter" in w.logical_axes else w.get_value(), self
            )
        trained_axes = {"rank", "value"}  # those of LoRA's factors and of the value head
        return map_weights(
            lambda w: w.get_value() if trained_axes & set(w.logical_axes) else None, self
        )

    def updated(self, trained: "Decoder") -> "Decoder":
        """Returns this model with the weights that `trained` holds in place of its own."""
        return jax.tree.map(lambda old, new: old if new is None else new, self, trained)
