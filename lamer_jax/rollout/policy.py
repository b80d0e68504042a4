"""From logits to the policy. The sampler and the loss both call this, so they cannot differ."""

import jax
import jax.numpy as jnp

from lamer_jax.config import SamplingConfig

_BANNED = -1e30  # finite, so that 0 * log(0) is 0 in the entropy and in its gradient


def log_policy(
    logits: jax.Array, allowed: jax.Array, config: SamplingConfig, sampled: jax.Array | None = None
) -> jax.Array:
    """Log-probabilities [vocab] after the mask, the temperature, top-k and top-p, in that order.

    The loss passes the token that was `sampled`. It stays in the support even if an update has
    since pushed it out of the top k or p, where its ratio would be 0.
    """
    logits = jnp.where(allowed, logits / config.temperature, _BANNED)
    if config.top_k is not None or config.top_p < 1:
        count = min(config.top_k or len(logits), len(logits))
        best, _ = jax.lax.top_k(jax.lax.stop_gradient(logits), count)
        if config.top_p < 1:
            share = jax.nn.softmax(best)
            best = jnp.where(jnp.cumsum(share) - share < config.top_p, best, jnp.inf)
        kept = logits >= best.min()
        if sampled is not None:
            kept |= jnp.arange(len(logits)) == sampled
        logits = jnp.where(kept, logits, _BANNED)
    return jax.nn.log_softmax(logits)
