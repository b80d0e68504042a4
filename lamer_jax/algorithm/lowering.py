"""Traces an environment's programs on shapes alone, for `lamer plan` and the benchmarks."""

from typing import Any

import jax
import numpy as np

from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.tasks import seeds


def rollout(env: BoundEnvironment, **static: Any) -> jax.stages.Traced:
    """Traces the training rollout. What is compiled from it takes (params, key, step)."""
    inputs = env.model.shapes.params, seeds.root(0), np.int32(1)
    return env.rollouts.training.jitted.trace(*inputs, **{"sizes": env.sizes.training} | static)


def evaluation(env: BoundEnvironment) -> jax.stages.Traced:
    """Traces the rollout of one batch of an evaluation."""
    return env.evaluation_call(env.model.shapes.params, seeds.root(0), step=1, first=0).trace()


def update(env: BoundEnvironment, **static: Any) -> jax.stages.Traced:
    """Traces the update for any lengths.

    What is compiled from it takes (state, trials, advantages, env.scalars).
    """
    call = env.update_call(env.model.shapes, *env.batch_shapes(), env.sizes.longest_microbatch)
    return call.trace(**static)


def programs(env: BoundEnvironment, stage: str) -> list[jax.stages.Traced]:
    """Returns the programs of the "rollout" or the "update" that may need the most memory."""
    if stage == "update":
        return [update(env)]
    if not env.trains:
        return [evaluation(env)]
    config = env.config
    if env.eval_batch > config.train.trials or config.for_training().trial != config.trial:
        return [rollout(env), evaluation(env)]
    return [rollout(env)]
