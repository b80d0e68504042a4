"""The decoder. Its attributes carry the names that weights have in Hugging Face files."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import Attend, causal
from lamer_jax.model.cache import Cache, LayerCache
from lamer_jax.model.layers import (
    Embedding,
    JoinedLora,
    Linear,
    RMSNorm,
    ValueHead,
    apply_all,
    rotate,
    rotation,
)
from lamer_jax.model.sharding import gather, map_weights

Rotation = tuple[jax.Array, jax.Array]
Run = Callable[..., jax.Array]  # (a function, *its arguments) -> its result

# A model from scratch starts with nearly even attention, quiet MLPs and small embeddings, so that
# every token of the prompt reaches the logits. With all gains 1 it learns to use its memory late.
_QK_GAIN = 0.3
_MLP_GAIN = 0.05
_EMBED_GAIN = 0.16
_HEAD_GAIN = 0.5


def _without_remat(function: Callable[..., jax.Array], *args: Any) -> jax.Array:
    return function(*args)


def _with_remat(function: Callable[..., jax.Array], *args: Any) -> jax.Array:
    return jax.checkpoint(function)(*args)


class SelfAttention(nnx.Module):
    """Grouped-query self-attention with RoPE."""

    def __init__(self, arch: Architecture, rngs: nnx.Rngs) -> None:
        heads = arch.heads * arch.head_size
        kv_heads = arch.kv_heads * arch.head_size
        width, bias = arch.width, arch.qkv_bias
        linear = functools.partial(Linear, rngs, arch.lora, arch.adapter_rank)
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

    def __init__(self, arch: Architecture, rngs: nnx.Rngs) -> None:
        linear = functools.partial(Linear, rngs, arch.lora, arch.adapter_rank)
        self.gate_proj = linear(mlp=arch.mlp, embed=arch.width)
        self.up_proj = linear(mlp=arch.mlp, embed=arch.width)
        self.down_proj = linear(embed=arch.width, mlp=arch.mlp, gain=_MLP_GAIN)
        self.joined_in: JoinedLora | None = nnx.data(None)  # see `Decoder.for_sampling`
        self.joined_out: JoinedLora | None = nnx.data(None)

    @property
    def input_projections(self) -> tuple[Linear, ...]:
        """The gate and up projections, which both read the same input."""
        return self.gate_proj, self.up_proj

    def __call__(self, x: jax.Array, run: Run = _without_remat) -> jax.Array:
        """Maps [..., width] to [..., width]. `run` calls the activation and `down_proj`."""
        gate, up = apply_all(x, self.input_projections, self.joined_in)
        return run(SwiGLU._output, self, gate, up)

    def _output(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        (y,) = apply_all(jax.nn.silu(gate) * up, [self.down_proj], self.joined_out)
        return y


class Layer(nnx.Module):
    """One transformer layer: attention and then the MLP, each with a norm and a residual."""

    def __init__(self, arch: Architecture, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.self_attn = SelfAttention(arch, rngs)
        self.post_attention_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.mlp = SwiGLU(arch, rngs)

    @jax.named_scope("layer")
    def __call__(
        self, x: jax.Array, rope: Rotation, attend: Attend, cache: LayerCache | None, run: Run
    ) -> tuple[jax.Array, LayerCache | None]:
        """Maps [B, T, width] to [B, T, width], and also returns the layer's new cache.

        `run` calls the parts that are cheap to compute again.
        """
        normed = run(RMSNorm.__call__, self.input_layernorm, x)
        y, cache = self.self_attn(normed, rope, attend, cache)
        x = x + y
        normed = run(RMSNorm.__call__, self.post_attention_layernorm, x)
        return x + self.mlp(normed, run), cache


class Decoder(nnx.Module):
    """A pytree of weights that computes in `dtype`. Those that are trained are float32."""

    def __init__(self, arch: Architecture, rngs: nnx.Rngs, dtype: str = "float32") -> None:
        self.arch = arch
        self.dtype = dtype
        embedding = functools.partial(Embedding, rngs, vocab=arch.vocab, embed=arch.width)
        self.embed_tokens = embedding(gain=_EMBED_GAIN)
        self.layers = nnx.List([Layer(arch, rngs) for _ in range(arch.layers)])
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
        remat_elementwise: bool = False,
    ) -> tuple[jax.Array, Any]:
        """Maps int[B, T] tokens to hidden states [B, T, width], and returns the new cache too.

        `attend` decides what each token sees. With `remat` only each layer's input is kept for
        the backward pass. With `remat_elementwise` the results of the norms and of the MLP's
        activation are not kept.
        """
        x = self.embed_tokens.look_up(tokens, self.dtype)
        rope = rotation(positions, self.arch)
        run = _with_remat if remat_elementwise and not remat else _without_remat

        def apply(layer: Layer, x: jax.Array, layer_cache: LayerCache | None) -> Any:
            return layer(x, rope, attend, layer_cache, run)

        caches = []
        for index, layer in enumerate(self.layers):
            apply_layer = jax.checkpoint(apply) if remat else apply
            x, layer_cache = apply_layer(layer, x, cache[index] if cache else None)
            caches.append(layer_cache)
        return self.norm(x), tuple(caches)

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
