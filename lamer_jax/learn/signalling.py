"""A bonus for reflections that tell attempts apart. It is our addition to the paper's method.

A reflection earns nothing until later attempts read it, and reading earns nothing until reflections
mean something. The bonus ends that deadlock from the writer's side, and knows nothing of the game.
"""

import jax
import jax.numpy as jnp

from lamer_jax.rollout.trials import Trials
from lamer_jax.text.ids import fingerprint

# The fields of `Trials` that are read, beside `reflection`, `valid` and `reply_length`.
FIELDS = ("tokens", "prompt_length", "log_probs", "entropy", "remark_hash")
_FADING = 2.0  # nats from the target entropy, within which the pull towards it fades


def signalling(trials: Trials, target_entropy: float | jax.Array) -> jax.Array:
    """Returns the bonus of each valid reflection, and 0 for other steps: [tasks, trials, steps].

    For a remark m after the prompt c, with H the entropy of the reflection, the bonus is

    -log p(m) + clip((H - target_entropy) / 2, -1, 1) (log pi(m | c) + H)

    less its mean over the batch. p(m) is the remark's share of the batch. The first term spreads
    the batch over many remarks, and the second pulls each prompt's entropy to the target. Far above
    the target, the sum has the policy gradient of the mutual information between c and m.

    Each distinct prompt has the same weight in p, in the mean and in the result. Otherwise the rare
    attempts, which are those that explore, would all get the same remark.
    """
    shape = trials.reflection.shape
    counted = (trials.reflection & trials.valid & trials.live).ravel()
    in_prompt = jnp.arange(trials.tokens.shape[-1]) < trials.prompt_length[..., None]
    prompts = fingerprint(jnp.where(in_prompt, trials.tokens + 1, 0)).ravel()
    weight = counted / jnp.maximum(_sum_over_equal(counted.astype(jnp.float32), prompts), 1)
    share = weight / jnp.maximum(weight.sum(), 1)

    remark_share = _sum_over_equal(share, trials.remark_hash.ravel())
    rarity = -jnp.log(jnp.where(counted, remark_share, 1))
    entropy = trials.entropy.ravel()
    log_prob = trials.log_probs.sum(-1, where=trials.reply_mask).ravel()
    pull = jnp.clip((entropy - target_entropy) / _FADING, -1, 1)
    bonus = rarity + pull * (log_prob + entropy)
    return (counted.sum() * share * (bonus - (share * bonus).sum())).reshape(shape)


def _sum_over_equal(x: jax.Array, hashes: jax.Array) -> jax.Array:
    """Returns, for each of [steps], the sum of `x` over the steps with the same hash."""
    _, groups = jnp.unique(hashes, size=len(hashes), return_inverse=True)
    return jax.ops.segment_sum(x, groups, len(x))[groups]
