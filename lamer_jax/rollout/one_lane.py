"""Samples one reply at a time, on one device, and keeps the cache in between."""

import jax
import jax.numpy as jnp

from lamer_jax.config import RolloutConfig, SamplingConfig
from lamer_jax.model.cache import Cache, empty_cache
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.sharding import Hardware
from lamer_jax.rollout.generate import Context, decode, reusable
from lamer_jax.rollout.prefill import prefill
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.ids import Ids


class OneLane:
    def __init__(
        self,
        model: Decoder,
        dialogue: Dialogue,
        sampling: SamplingConfig,
        config: RolloutConfig,
        hardware: Hardware,
    ) -> None:
        kernels, length, whole = hardware.kernels, dialogue.max_context, jax.P()

        def sample(
            model: Decoder, context: Context, known: Ids, cache: Cache
        ) -> tuple[Ids, Ids, Cache]:
            kept = reusable(context.tokens, context.prompt_length, known)
            lanes = jax.tree.map(lambda x: x[None], context._replace(filled=kept))
            active, donor = jnp.ones(1, bool), jnp.zeros(1, jnp.int32)
            lanes, cache = prefill(model, config, kernels, lanes, cache, active, donor)
            lanes, cache = decode(model, dialogue.grammar, sampling, kernels, lanes, cache, active)
            context = jax.tree.map(lambda x: x[0], lanes)
            return context.reply, Ids(context.tokens, context.filled), cache

        prepare = hardware.on_each(lambda model: model.for_sampling(), whole, whole)
        self._model = jax.jit(prepare)(model)
        self._sample = jax.jit(hardware.on_each(sample, whole, whole), donate_argnums=3)
        self._empty = lambda: jax.device_put(
            (Ids.empty(length), empty_cache(model.arch, 1, length, model.dtype, kernels)),
            hardware.everywhere,
        )
        self._kept: tuple[Ids, Cache] | None = None

    def __call__(self, context: Context, key: jax.Array) -> list[int]:
        (known, cache), self._kept = self._kept or self._empty(), None  # An interrupt loses it.
        reply, known, cache = self._sample(self._model, context._replace(key=key), known, cache)
        self._kept, (tokens, length) = (known, cache), jax.device_get(reply)
        return tokens[:length].tolist()
