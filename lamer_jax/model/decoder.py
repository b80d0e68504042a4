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
from lamer_jax.model.attention import ATTENDED, Kernels
from lamer_jax.model.cache import Cache
from lamer_jax.model.kinds import MIXERS
from lamer_jax.model.layers import PROJECTED, Block, Embedding, Linear, NextKey, RMSNorm, ValueHead
from lamer_jax.model.layout import Layout
from lamer_jax.model.mixer import Mixer
from lamer_jax.model.sharding import gather, map_weights

# A model from scratch starts with nearly even attention, quiet MLPs and small embeddings, so that
# every token of the prompt reaches the logits. With all gains 1 it learns to use its memory late.
_MLP_GAIN = 0.05
_EMBED_GAIN = 0.16
_HEAD_GAIN = 0.5


class SwiGLU(Block):
    """The gated MLP, down(silu(gate(x)) * up(x))."""

    def __init__(self, arch: Architecture, next_key: NextKey, dtype: str) -> None:
        super().__init__()
        linear = functools.partial(Linear, next_key, dtype, arch.lora, arch.adapter_rank)
        self.gate_proj = linear(mlp=arch.mlp, embed=arch.width)
        self.up_proj = linear(mlp=arch.mlp, embed=arch.width)
        self.down_proj = linear(embed=arch.width, mlp=arch.mlp, gain=_MLP_GAIN)

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.gate_proj, self.up_proj, self.down_proj

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [..., width] to [..., width]."""
        gate, up = self.project_in(x)
        return self.project_out(jax.nn.silu(gate) * up)


class Layer(nnx.Module):
    """One layer: a mixer of the given kind and then the MLP, each with a norm and a residual."""

    def __init__(self, kind: str, arch: Architecture, next_key: NextKey, dtype: str) -> None:
        self.kind = kind
        self.input_layernorm = RMSNorm(arch.width, arch.norm_eps, arch.norm_offset)
        setattr(self, MIXERS[kind].attribute, MIXERS[kind](arch, next_key, dtype))
        self.post_attention_layernorm = RMSNorm(arch.width, arch.norm_eps, arch.norm_offset)
        self.mlp = SwiGLU(arch, next_key, dtype)

    @property
    def mixer(self) -> Mixer:
        """The half of the layer that mixes the tokens."""
        return getattr(self, MIXERS[self.kind].attribute)

    @property
    def linears(self) -> tuple[Linear, ...]:
        """All of the layer's matrices."""
        return *self.mixer.linears, *self.mlp.linears

    @jax.named_scope("layer")
    def __call__(self, x: jax.Array, prepared: Any, cache: Any) -> tuple[jax.Array, Any]:
        """Maps [B, T, width] to [B, T, width], and also returns the layer's new cache."""
        y, cache = self.mixer(self.input_layernorm(x), prepared, cache)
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
        self.layers = nnx.List([Layer(kind, arch, next_key, dtype) for kind in arch.layer_kinds])
        self.stack: list[Layer] | None = nnx.data(None)  # see `stacked`
        self.norm = RMSNorm(arch.width, arch.norm_eps, arch.norm_offset)
        self.lm_head = None if arch.tied else embedding(gain=_HEAD_GAIN)
        self.value_head = ValueHead(arch.width) if arch.value_head else None

    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        layout: Layout = None,
        cache: Cache | None = None,
        remat: bool = False,
    ) -> tuple[jax.Array, Any]:
        """Maps int[B, T] tokens to hidden states [B, T, width], and returns the new cache too.

        `layout` decides which tokens come before which. With `remat` only each layer's input is
        kept for the backward pass.
        """
        arch = self.arch
        x = self.embed_tokens.look_up(tokens, self.dtype)
        kinds = dict.fromkeys(arch.layer_kinds)
        prepared = {kind: MIXERS[kind].prepare(arch, positions, layout) for kind in kinds}

        def apply(layer: Layer, x: jax.Array, layer_cache: Any) -> Any:
            return layer(x, prepared[layer.kind], layer_cache)

        looped = layout is not None and layout.kernels.loops_over(arch)
        assert cache is None or len(cache) == (arch.period if looped else arch.layers)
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
        """Applies the layers in a loop, so that only one period of their kinds is compiled.

        Only the factors of matrix products are in `dtype`, and all else is float32. A CPU has no
        other arithmetic in bfloat16, and would round after every operation.
        """
        # For a single token, copying a layer's float32 matrices would add a fifth to its time.
        reads_in_place = cache is not None and x.shape[1] == 1 and self.dtype == "float32"

        periods = self._periods()

        def one_period(carry: tuple, layers: list[Layer], index: jax.Array) -> tuple:
            x, caches = carry
            new_caches = []
            for place, layer in enumerate(layers):
                if reads_in_place:
                    _read_in_place(layer, [period[place] for period in periods], index)
                x, layer_cache = apply(layer, x, caches[place].at_layer(index) if caches else None)
                if layer_cache is not None:
                    new_caches.append(layer_cache.at_layer(None))
            return x, tuple(new_caches)

        start = x.astype(jnp.float32), cache or ()
        kept = () if remat else (PROJECTED, ATTENDED)
        x, cache = layer_loop.loop_over_layers(one_period, start, periods, self.stack, kept)
        return x.astype(self.dtype), cache

    def _periods(self) -> list[list[Layer]]:
        """Returns the layers in groups, which all have the same kinds."""
        layers, period = list(self.layers), self.arch.period
        return [layers[first : first + period] for first in range(0, len(layers), period)]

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
        if self.stack is not None or not kernels.loops_over(self.arch):
            return self
        trained = self.trained()
        frozen = jax.tree.map(lambda w, new: w if new is None else None, self, trained)
        model = self.with_layers(frozen.layers)
        model.stack = nnx.data(layer_loop.stack(trained._periods()))
        return model

    def unstacked(self) -> "Decoder":
        """Returns the model that `stacked` was called on."""
        if self.stack is None:
            return self
        periods = layer_loop.unstack(self.stack, self.arch.layers // self.arch.period)
        trained = [layer for period in periods for layer in period]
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
                layer.mixer.join_lora()
                layer.mlp.join_lora()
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


def _read_in_place(copy: Layer, originals: Sequence[Layer], index: jax.Array) -> None:
    """Gives each matrix of the loop's copy of a layer a `Choice`, so that no copy is read."""
    for linear, *others in zip(*(each.linears for each in (copy, *originals)), strict=True):
        linear.in_place = layer_loop.Choice(index, [other.weight[...] for other in others])
