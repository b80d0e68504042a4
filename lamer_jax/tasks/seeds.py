"""Every random key is folded from a seed, one of these streams, and then (step, task, trial)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.config import EvalConfig

WEIGHTS, TRAIN_TASKS, TRAIN_TRIALS, EVAL_TASKS, EVAL_TRIALS, WARM_START = range(6)


def root(seed: int) -> jax.Array:
    """Returns the key of a seed, from which all of a run's keys are derived."""
    return jax.random.key(jnp.uint32(seed))


def derive(parent: jax.Array, *path: int | jax.Array) -> jax.Array:
    """Returns the key at the end of a path of numbers, which begins with a stream."""
    return functools.reduce(jax.random.fold_in, path, parent)


def key(seed: int, *path: int | jax.Array) -> jax.Array:
    """Returns the key of a seed and a path."""
    return derive(root(seed), *path)


def fold(keys: jax.Array, numbers: np.ndarray | jax.Array) -> jax.Array:
    """Returns key[..., n], with each of `numbers`, int[n], folded into each of `keys`, key[...]."""
    fold_numbers = jax.vmap(jax.random.fold_in, (None, 0))
    folded = jax.vmap(fold_numbers, (0, None))(keys.ravel(), numbers)
    return folded.reshape(*keys.shape, len(numbers))


def eval_tasks_key(config: EvalConfig) -> jax.Array:
    """Returns the key that draws an evaluation's tasks. It does not depend on the run's seed."""
    return key(config.task_seed, EVAL_TASKS)


def warm_start_keys(parent: jax.Array, step: int | jax.Array, trials: int) -> jax.Array:
    """Returns key[2, trials] for a warm-start step: the keys of the tasks, then of their play."""
    return jax.random.split(derive(parent, WARM_START, step), (2, trials))
