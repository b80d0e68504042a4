"""Times the rollout's own `decode` and `prefill`, on random prompts with every lane busy."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.bench.random_arrays import random_like, random_model
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.cache import Cache, empty_cache
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.kinds import layer_counts
from lamer_jax.rollout import generate
from lamer_jax.rollout.generate import Context
from lamer_jax.rollout.prefill import prefill
from lamer_jax.text.ids import Ids


def weights_read(arch: Architecture) -> int:
    """Returns how many matrix entries one decoding pass reads.

    The lookup of a token's embedding reads almost none, and is not counted.
    """
    return layer_counts(arch).weights + arch.width * arch.vocab


def entries_cached(arch: Architecture) -> int:
    """Returns how many entries the KV cache holds for one token."""
    return layer_counts(arch).cached


def keys_read(prompt: int, replies: np.ndarray) -> int:
    """Returns how many cached tokens are read to decode `replies`, their lengths as int[lanes].

    A reply's first token attends to the `prompt` tokens, and each later one to one token more.
    """
    return sum(n * prompt + n * (n - 1) // 2 for n in replies.tolist())


class Generation:
    """Times decoding and prefill on random weights, with `prompt` tokens in each lane.

    The environment must have no LoRA and no mask, so that its replies run to their limit.
    """

    def __init__(self, env: BoundEnvironment, prompt: int, repeats: int) -> None:
        self.env = env
        self.prompt = prompt
        self.repeats = repeats
        self.kernels = env.model.hardware.kernels
        self.dialogue = env.dialogue
        shapes = jax.eval_shape(Decoder.for_sampling, env.model.shapes.params)
        self._shapes = env.model.hardware.placed(shapes)

    @functools.cached_property
    def model(self) -> Decoder:
        """The decoder with random weights, which are made at their first use."""
        return random_model(self._shapes)

    def traced_decode(self, lanes: int) -> jax.stages.Traced:
        """Traces a program that decodes until all `lanes` have replied."""
        grammar = self.dialogue.grammar
        sampling = self.env.config.sampling

        def run(model: Decoder, context: Context, cache: Cache, active: jax.Array) -> tuple:
            return generate.decode(
                model, grammar, sampling, self.kernels, context, cache, active, quorum=lanes
            )

        return self._traced(run, lanes)

    def traced_prefill(self, lanes: int) -> jax.stages.Traced:
        """Traces a program that prefills the prompts of all `lanes`."""
        sizes = self.env.sizes.rollout_of(lanes)

        def run(model: Decoder, context: Context, cache: Cache, active: jax.Array) -> tuple:
            return prefill(model, sizes, self.kernels, context, cache, active, jnp.arange(lanes))

        return self._traced(run, lanes)

    def time_decode(self, program: Callable, lanes: int) -> dict[str, Any]:
        """Times a compiled `traced_decode`, and returns its figures."""
        seconds, after = self._time(program, lanes, filled=self.prompt - 1)
        arch = self.env.model.arch
        replies = np.asarray(after.reply.length)
        tokens = int(replies.sum())
        passes = int(replies.max())
        cache_dtype = jax.tree.leaves(self._cache(lanes))[0].dtype
        bytes_per_key = cache_dtype.itemsize * entries_cached(arch)
        weight_bytes = jnp.dtype(self.env.model.dtype).itemsize * weights_read(arch)
        return {
            "lanes": lanes,
            "prompt_tokens": self.prompt,
            "tokens": tokens,
            "passes": passes,
            "bytes": passes * weight_bytes + keys_read(self.prompt, replies) * bytes_per_key,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
        }

    def time_prefill(self, program: Callable, lanes: int) -> dict[str, Any]:
        """Times a compiled `traced_prefill`, and returns its figures."""
        seconds, after = self._time(program, lanes, filled=0)
        tokens = int(np.asarray(after.filled).sum())
        sizes = self.env.sizes.rollout_of(lanes)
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
        """Traces `run` on the shapes of its inputs. The program reuses the cache's buffers."""
        context = jax.eval_shape(functools.partial(self._contexts, lanes), 0)
        inputs = self._shapes, context, self._cache(lanes), np.ones(lanes, bool)
        return jax.jit(run, donate_argnums=2).trace(*inputs)

    def _time(self, program: Callable, lanes: int, filled: int) -> tuple[float, Context]:
        """Returns the median seconds of the calls after the first, and the last call's contexts."""
        context = jax.jit(self._contexts, static_argnums=0)(lanes, filled)
        cache = random_like(self._cache(lanes))
        active = jnp.ones(lanes, bool)
        times = []
        jax.block_until_ready((self.model, context, cache, active))
        for _ in range(1 + self.repeats):
            start = time.perf_counter()
            after, cache = jax.block_until_ready(program(self.model, context, cache, active))
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:]), after

    def _cache(self, lanes: int) -> Cache:
        """Returns the shapes of the KV cache."""
        arch = self.env.model.arch
        length = self.prompt + self.dialogue.max_reply
        return jax.eval_shape(
            lambda: empty_cache(arch, lanes, length, self.env.model.dtype, self.kernels)
        )

    def _contexts(self, lanes: int, filled: jax.Array) -> Context:
        """Returns each lane's context: a random prompt, of which `filled` tokens are cached."""
        dialogue = self.dialogue
        vocab = self.env.model.arch.vocab

        def one(key: jax.Array) -> Context:
            tokens = jax.random.randint(key, (self.prompt,), 0, vocab)
            prompt = Ids(tokens, jnp.int32(self.prompt))
            no = jnp.array(False)
            limit = jnp.int32(dialogue.max_reply)
            context = generate.open_context(dialogue, prompt, jnp.int32(0), no, no, limit, key)
            return context._replace(filled=jnp.int32(filled))

        return jax.vmap(one)(jax.random.split(jax.random.key(0), lanes))
