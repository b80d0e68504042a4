"""From logits to the policy. The sampler and the loss both call this, so they cannot differ."""

import chex
import jax
import jax.numpy as jnp

from lamer_jax.config import SamplingConfig
from lamer_jax.fusion import unfused

_BANNED = -1e30  # finite, so that 0 * log(0) is 0 in the entropy and in its gradient
_BLOCK = 512  # tokens, in `draw`
_FAN_IN = 16  # in `_top_k`


def log_policy(
    logits: jax.Array, allowed: jax.Array, config: SamplingConfig, sampled: jax.Array | None = None
) -> jax.Array:
    """Returns the policy's log-probabilities, [vocab], from [vocab] logits.

    The mask `allowed`, the temperature, top-k and top-p are applied in that order.

    The loss passes the token that was `sampled`. It stays in the support even if an update has
    since pushed it out of the top k or p, where its ratio would be 0.
    """
    chex.assert_rank(logits, 1)
    logits = jnp.where(allowed, logits / config.temperature, _BANNED)
    if config.top_k is not None or config.top_p < 1:
        kept = logits >= _least_kept(jax.lax.stop_gradient(logits), config)
        if sampled is not None:
            kept |= jnp.arange(len(logits)) == sampled
        logits = jnp.where(kept, logits, _BANNED)
    return jax.nn.log_softmax(logits)


def entropy(log_probs: jax.Array) -> jax.Array:
    """Returns -sum(p log p) over the last axis."""
    return -unfused(jnp.exp(log_probs) * log_probs).sum(-1)


def draw(key: jax.Array, log_probs: jax.Array) -> jax.Array:
    """Samples a token from [vocab] log-probabilities.

    From a large vocabulary it draws first a block, and then a token in that block. That takes a few
    hundred random numbers, not one for each token. Inverting the cumulative sum would take only
    one, but then rounding would often change the token.
    """
    if len(log_probs) <= _BLOCK:
        return jax.random.categorical(key, log_probs)
    blocks = jnp.pad(log_probs, (0, -len(log_probs) % _BLOCK), constant_values=_BANNED)
    blocks = blocks.reshape(-1, _BLOCK)
    block_key, token_key = jax.random.split(key)
    block = jax.random.categorical(block_key, jnp.log(jnp.exp(blocks).sum(-1)))
    return block * _BLOCK + jax.random.categorical(token_key, blocks[block])


def _least_kept(logits: jax.Array, config: SamplingConfig) -> jax.Array:
    """Returns the lowest logit that top-k and top-p keep. Neither sorts the vocabulary."""
    if config.top_k is not None and config.top_k < len(logits):
        logits = logits[_top_k(logits, config.top_k)]
    if config.top_p == 1:
        return logits.min()
    probs = jax.nn.softmax(logits)
    # Read as integers, non-negative floats keep their order.
    bits = jax.lax.bitcast_convert_type(probs, jnp.int32)

    def try_bit(i: jax.Array, bound: jax.Array) -> jax.Array:
        """Sets the next bit of `bound` if the probabilities at or above it still reach top_p."""
        higher = bound | (1 << (30 - i))
        mass = jnp.where(bits >= higher, probs, 0).sum()
        return jnp.where(mass >= config.top_p, higher, bound)

    def search(unroll: bool) -> jax.Array:
        return jax.lax.fori_loop(0, 31, try_bit, jnp.int32(0), unroll=unroll)

    # A loop would cut a GPU's decoding step into several CUDA graphs.
    bound = jax.lax.platform_dependent(cuda=lambda: search(True), default=lambda: search(False))
    return jnp.where(bits >= bound, logits, jnp.inf).min()


def _top_k(values: jax.Array, k: int) -> jax.Array:
    """Returns the indices of the k largest values, which lie in the k blocks of largest maxima.

    For k above 16, a GPU's own top-k would sort the whole vocabulary at each token.
    """
    if len(values) <= 2 * k * _FAN_IN:
        return jax.lax.top_k(values, k)[1]
    blocks = jnp.pad(values, (0, -len(values) % _FAN_IN), constant_values=-jnp.inf)
    blocks = blocks.reshape(-1, _FAN_IN)
    best = _top_k(blocks.max(-1), k)
    which, within = jnp.divmod(jax.lax.top_k(blocks[best].ravel(), k)[1], _FAN_IN)
    return best[which] * _FAN_IN + within
