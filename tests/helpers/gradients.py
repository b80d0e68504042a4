"""Real rollouts of a tiny batch, and their gradients."""

import dataclasses
import functools

import jax

from lamer_jax.algorithm import hooks
from lamer_jax.algorithm.build import assemble
from lamer_jax.learn.gradient import Batch, gradient
from lamer_jax.learn.objective import reinforcement
from lamer_jax.learn.optimizer import Optimizer
from tests.helpers.algorithms import (
    batch_at,
    first_params,
    only_env,
)


def flat(tree):
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), tree)


def rolled_out(config):
    algorithm = assemble(config)
    model = first_params(algorithm)
    trials = batch_at(algorithm, model, 1)
    return algorithm, model, trials, jax.random.normal(jax.random.key(0), trials.live.shape)


def loss_function(config):
    function = hooks.function("loss.function", config.function)
    return lambda tokens: function(tokens, config)


def optimizer_of(config):
    return Optimizer(config.optim, hooks.function("optim.function", config.optim.function))


def setup_of(algorithm, config):
    objective = reinforcement(loss_function(config.loss), config.loss, config.sampling)
    sizes = dataclasses.replace(only_env(algorithm).sizes, train=config.train)
    return (
        only_env(algorithm)
        .updates.setup(objective, sizes.longest_microbatch)
        ._replace(train=config.train)
    )


def run_gradient(algorithm, config, model, trials, advantage):
    program = jax.jit(functools.partial(gradient, setup=setup_of(algorithm, config)))
    return program(model, Batch(*flat((trials, advantage))), None)


TINY = {"train.tasks": 2, "train.trials_per_task": 2, "train.minibatch_trials": 2}
