"""The old log-probabilities, which are the denominator of the loss's ratio.

The sampler and the update round differently, so the sampler's log-probabilities would give a ratio
other than 1 even for the same weights. Until a weight has moved, the old log-probabilities are
therefore the new ones, which costs nothing. After that they are the sampler's, unless the loss
would mistake the rounding for a change of the policy. Then a forward pass computes them again.

A batch shows by itself whether a weight has moved: `Trials.policy_hash` covers the weights that
sampled it. So the update stays a pure function, and is right for a batch that is used twice.
"""

import jax
import jax.numpy as jnp

from envs_jax.splits import mix
from lamer_jax.config import LossConfig, SamplingConfig
from lamer_jax.model.attention import Kernels
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.ids import fingerprint

# The narrowest clipping range that rounding in each dtype seldom leaves.
_SAFE_RANGE = {"float32": 1e-4, "bfloat16": 0.1}


def feels_rounding(loss: LossConfig, sampling: SamplingConfig, dtype: str) -> bool:
    """Returns whether the loss would take the sampler's rounding for a change of the policy.

    That happens if the clipping range is narrow, as GSPO's is in bfloat16. It also happens with
    top-k and top-p, where rounding can move a token into or out of the set that is kept.
    """
    if sampling.top_k is not None or sampling.top_p < 1:
        return True
    return min(loss.clip_low, loss.clip_high) < _SAFE_RANGE[dtype]


def with_policy_hash(params: Decoder, trials: Trials, kernels: Kernels) -> Trials:
    """Returns the trials, marked as sampled by these weights."""
    return trials._replace(policy_hash=_policy_hashes(params, trials, kernels))


def is_on_policy(params: Decoder, trials: Trials, kernels: Kernels) -> jax.Array:
    """Returns bool[]: these very weights have sampled the batch, and nobody has changed it."""
    return ((_policy_hashes(params, trials, kernels) == trials.policy_hash) | ~trials.live).all()


def _policy_hashes(params: Decoder, trials: Trials, kernels: Kernels) -> jax.Array:
    """Returns the `Trials.policy_hash` that these weights give.

    The hash also covers each step's tokens and log-probabilities. A batch in which a user has
    replaced those is no longer one that the weights have sampled.
    """

    def hash_sum(x: jax.Array, axis: int | None) -> jax.Array:
        return mix(jax.lax.bitcast_convert_type(x, jnp.uint32)).sum(axis, dtype=jnp.uint32)

    weights = jax.tree.leaves(params.trained().stacked(kernels))
    sums = [hash_sum(weight.astype(jnp.float32), None) for weight in weights]
    weights_hash = fingerprint(jnp.hstack(sums))
    step_hashes = fingerprint(trials.tokens) + mix(
        hash_sum(trials.log_probs.astype(jnp.float32), -1)
    )
    return jnp.where(trials.live, mix(weights_hash + step_hashes) | 1, 0).astype(jnp.uint32)
