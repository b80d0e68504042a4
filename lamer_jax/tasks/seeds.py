"""Every random key is folded from a seed, one of these streams, and then (step, task, trial)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.config import EvalConfig

WEIGHTS, TRAIN_TASKS, TRAIN_TRIALS, EVAL_TASKS, EVAL_TRIALS, WARM_START = range(6)


def key(seed: int | jax.Array, *path: int | jax.Array) -> jax.Array:
    return functools.reduce(jax.random.fold_in, path, jax.random.key(jnp.uint32(seed)))


def fold(keys: jax.Array, numbers: np.ndarray | jax.Array) -> jax.Array:
    """Adds an axis to `keys`, with a key for each number."""
    each = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))
    return each(keys.ravel(), numbers).reshape(*keys.shape, len(numbers))


def eval_tasks_key(config: EvalConfig) -> jax.Array:
    return key(config.task_seed, EVAL_TASKS)


def warm_start_keys(seed: int, step: int, trials: int) -> jax.Array:
    """[2, trials]: of each trial's task, and of its play."""
    return jax.random.split(key(seed, WARM_START, step), (2, trials))
