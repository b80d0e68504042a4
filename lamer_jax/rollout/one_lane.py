"""Samples one reply at a time, on one device, and keeps the cache in between."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.config import SamplingConfig
from lamer_jax.model.cache import Cache, Reuse, empty_cache
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.sharding import Hardware
from lamer_jax.rollout import generate
from lamer_jax.rollout.generate import Context, decode
from lamer_jax.rollout.prefill import prefill
from lamer_jax.rollout.sizes import RolloutSizes
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.ids import Ids


class OneLane:
    """A sampler with a single lane, which reuses its cache from one call to the next."""

    def __init__(
        self,
        model: Decoder,
        dialogue: Dialogue,
        sampling: SamplingConfig,
        sizes: RolloutSizes,
        hardware: Hardware,
    ) -> None:
        kernels = hardware.kernels
        length = dialogue.max_context
        replicated = jax.P()

        def sample(
            model: Decoder, context: Context, in_cache: Ids, cache: Cache, given: jax.Array | None
        ) -> tuple[tuple[Ids, jax.Array], Ids, Cache]:
            reuse = Reuse.of(cache)
            lanes = jax.tree.map(lambda x: x[None], generate.reusing(context, in_cache, reuse))
            active = jnp.ones(1, bool)
            donor = jnp.zeros(1, jnp.int32)
            lanes, cache = prefill(model, sizes, kernels, lanes, cache, active, donor)
            policy = sampling if given is None else SamplingConfig()
            lanes, cache = decode(
                model, dialogue.grammar, policy, kernels, lanes, cache, active, given=given
            )
            context = jax.tree.map(lambda x: x[0], lanes)
            return (context.reply, context.log_probs), generate.in_cache(context, reuse), cache

        prepare = hardware.on_each(lambda model: model.for_sampling(), replicated, replicated)
        self._model = jax.jit(prepare)(model)
        self._sample = jax.jit(hardware.on_each(sample, replicated, replicated), donate_argnums=3)
        self._empty = lambda: jax.device_put(
            (Ids.empty(length), empty_cache(model.arch, 1, length, model.dtype, kernels)),
            hardware.everywhere,
        )
        self._kept: tuple[Ids, Cache] | None = None

    def __call__(self, context: Context, key: jax.Array) -> list[int]:
        """Samples a reply to an unbatched `context`, and returns its token ids."""
        (tokens, length), _ = self._run(context._replace(key=key), None)
        return tokens[:length].tolist()

    def log_prob(self, context: Context, reply: Sequence[int]) -> float:
        """Returns the log-probability of `reply`, or -inf if it is longer than the limit.

        It is taken under the mask, at temperature 1, and with no top-k or top-p.
        """
        if len(reply) > context.limit:
            return -math.inf
        given = np.pad(np.array(reply, np.int32), (0, len(context.log_probs) - len(reply)))
        _, log_probs = self._run(context._replace(key=jax.random.key(0)), given)
        return float(log_probs[: len(reply)].sum())

    def _run(self, context: Context, given: np.ndarray | None) -> tuple[Ids, np.ndarray]:
        """Returns a reply, sampled unless it is `given`, and its tokens' log-probabilities."""
        in_cache, cache = self._kept or self._empty()
        self._kept = None  # The call donates the cache, so an interrupt loses it.
        sampled, in_cache, cache = self._sample(self._model, context, in_cache, cache, given)
        self._kept = in_cache, cache
        return jax.device_get(sampled)
