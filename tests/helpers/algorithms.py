"""Calls an algorithm as a run does, with the key of its config's seed."""

import jax


def only_env(algorithm):
    (env,) = algorithm.environments
    return env


def key_of(algorithm):
    return jax.random.key(algorithm.config.seed)


def first_params(algorithm):
    return algorithm.init_params(key_of(algorithm))


def state_of(algorithm, params):
    return algorithm.init(key_of(algorithm), params)


def batch_at(algorithm, params, step):
    return algorithm.rollout(params, key_of(algorithm), step=step, check=False)


def first_update(algorithm, params, trials):
    """Returns the state and the metrics."""
    return algorithm.update(state_of(algorithm, params), trials, algorithm.advantages(trials))
