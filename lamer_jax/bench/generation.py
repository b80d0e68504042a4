"""Times the rollout's own `decode` and `prefill`, on random prompts with every lane busy."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.bench.random_arrays import random_like, random_model
from lamer_jax.experiment.programs import Experiment
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.cache import Cache, empty_cache
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout import generate
from lamer_jax.rollout.generate import Context
from lamer_jax.rollout.prefill import prefill
from lamer_jax.text.ids import Ids


def weights_read(arch: Architecture) -> int:
    """How many entries of matrices a decoding pass reads. Embedding a token reads next to none."""
    queries, keys = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
    return arch.width * (arch.layers * (2 * queries + 2 * keys + 3 * arch.mlp) + arch.vocab)


def entries_cached(arch: Architecture) -> int:
    """For one token."""
    return 2 * arch.layers * arch.kv_heads * arch.head_size


def keys_read(prompt: int, replies: np.ndarray) -> int:
    """A reply's first token attends to the prompt, and each later one to a token more."""
    return sum(n * prompt + n * (n - 1) // 2 for n in replies.tolist())


class Generation:
    """For an experiment with no LoRA and no mask, whose replies then run to their limit."""

    def __init__(self, experiment: Experiment, prompt: int, repeats: int) -> None:
        self.experiment, self.prompt, self.repeats = experiment, prompt, repeats
        self.kernels, self.dialogue = experiment.hardware.kernels, experiment.dialogue
        shapes = jax.eval_shape(Decoder.for_sampling, experiment.abstract_state().model)
        self._shapes = experiment.hardware.placed(shapes)

    @functools.cached_property
    def model(self) -> Decoder:
        return random_model(self._shapes)

    def traced_decode(self, lanes: int) -> jax.stages.Traced:
        grammar, sampling = self.dialogue.grammar, self.experiment.config.sampling

        def run(model: Decoder, context: Context, cache: Cache, active: jax.Array) -> tuple:
            return generate.decode(
                model, grammar, sampling, self.kernels, context, cache, active, quorum=lanes
            )

        return self._traced(run, lanes)

    def traced_prefill(self, lanes: int) -> jax.stages.Traced:
        sizes = self.experiment.sizes.rollout_of(lanes)

        def run(model: Decoder, context: Context, cache: Cache, active: jax.Array) -> tuple:
            return prefill(model, sizes, self.kernels, context, cache, active, jnp.arange(lanes))

        return self._traced(run, lanes)

    def time_decode(self, program: Callable, lanes: int) -> dict[str, Any]:
        seconds, after = self._time(program, lanes, filled=self.prompt - 1)
        arch, replies = self.experiment.arch, np.asarray(after.reply.length)
        tokens, passes = int(replies.sum()), int(replies.max())
        cached = jax.tree.leaves(self._cache(lanes))[0].dtype.itemsize * entries_cached(arch)
        weights = jnp.dtype(self.experiment.dtype).itemsize * weights_read(arch)
        return {
            "lanes": lanes,
            "prompt_tokens": self.prompt,
            "tokens": tokens,
            "passes": passes,
            "bytes": passes * weights + keys_read(self.prompt, replies) * cached,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
        }

    def time_prefill(self, program: Callable, lanes: int) -> dict[str, Any]:
        seconds, after = self._time(program, lanes, filled=0)
        tokens, sizes = int(np.asarray(after.filled).sum()), self.experiment.sizes.rollout_of(lanes)
        return {
            "lanes": lanes,
            "prompt_tokens": self.prompt,
            "rows": sizes.prefill_lanes,
            "row_tokens": sizes.prefill_tokens,
            "tokens": tokens,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
        }

    def _traced(self, run: Callable, lanes: int) -> jax.stages.Traced:
        context = jax.eval_shape(functools.partial(self._contexts, lanes), 0)
        inputs = self._shapes, context, self._cache(lanes), np.ones(lanes, bool)
        return jax.jit(run, donate_argnums=2).trace(*inputs)

    def _time(self, program: Callable, lanes: int, filled: int) -> tuple[float, Context]:
        """The median of the calls after the first."""
        context = jax.jit(self._contexts, static_argnums=0)(lanes, filled)
        cache, active, times = random_like(self._cache(lanes)), jnp.ones(lanes, bool), []
        jax.block_until_ready((self.model, context, cache, active))
        for _ in range(1 + self.repeats):
            start = time.perf_counter()
            after, cache = jax.block_until_ready(program(self.model, context, cache, active))
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:]), after

    def _cache(self, lanes: int) -> Cache:
        """Shapes."""
        arch, length = self.experiment.arch, self.prompt + self.dialogue.max_reply
        return jax.eval_shape(
            lambda: empty_cache(arch, lanes, length, self.experiment.dtype, self.kernels)
        )

    def _contexts(self, lanes: int, filled: jax.Array) -> Context:
        """Each has a prompt of its own, of which `filled` tokens count as cached."""
        dialogue, vocab = self.dialogue, self.experiment.arch.vocab

        def one(key: jax.Array) -> Context:
            tokens = jax.random.randint(key, (self.prompt,), 0, vocab)
            prompt, no = Ids(tokens, jnp.int32(self.prompt)), jnp.array(False)
            in_cache = Ids(jnp.pad(tokens, (0, dialogue.max_reply)), jnp.int32(filled))
            limit = jnp.int32(dialogue.max_reply)
            return generate.open_context(
                dialogue, prompt, jnp.int32(0), no, no, limit, key, in_cache
            )

        return jax.vmap(one)(jax.random.split(jax.random.key(0), lanes))
