"""Builds `Trials` for the tests of credit, from lists of steps."""

import jax.numpy as jnp
import numpy as np

from lamer_jax.rollout.trials import Trials


def step(attempt=0, reward=0.0, reflection=False, valid=True, anchor=0, shared=False):
    return {
        "attempt": attempt,
        "reward": float(reward),
        "reflection": reflection,
        "valid": valid,
        "shared": shared,
        "anchor": np.array([anchor, 0], np.uint32),
        "reply_length": 1,
    }


def batch(tasks, padding=2):
    """Takes tasks -> trials -> steps, of any lengths."""
    steps = max(len(trial) for task in tasks for trial in task) + padding
    shape = (len(tasks), max(map(len, tasks)), steps)
    fields = {name: np.zeros(shape) for name in Trials._fields}
    for name, value in step().items():
        fields[name] = np.zeros(shape + np.shape(value), np.asarray(value).dtype)
    for i, task in enumerate(tasks):
        for j, trial in enumerate(task):
            for k, one in enumerate(trial):
                for name, value in one.items():
                    fields[name][i, j, k] = value
    return Trials(**{name: jnp.asarray(value) for name, value in fields.items()})
