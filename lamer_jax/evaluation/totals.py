"""The sums that a batch's metrics are made from, with those of its environment. On the host."""

import numpy as np

from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.distributed import hosts
from lamer_jax.rollout import metrics
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.views import name_hash


def totals(env: BoundEnvironment, trials: Trials, attempts: int) -> dict[str, float]:
    """Returns `metrics.totals`, with the environment's own."""
    sums = metrics.totals(trials, attempts, env.game.has_wins) | env.game.totals(trials, attempts)
    return sums | metrics.own_totals(own_metrics(env, trials))


def own_metrics(env: BoundEnvironment, trials: Trials) -> dict[str, np.ndarray]:
    """Returns `metrics.named`. Every process calls this alike, as each has met only some names."""
    if not trials.metrics.any():
        return {}
    met = hosts.gather(env.dialogue.metric_names())
    return metrics.named(trials, {name_hash(name): name for each in met for name in each})
