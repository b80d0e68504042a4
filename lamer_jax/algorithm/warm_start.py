"""The warm start as pure functions: a step of imitation, and all of a scripted player's steps."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from lamer_jax.algorithm.bound import BoundEnvironment, Environments, as_int32
from lamer_jax.learn.gradient import Stats
from lamer_jax.learn.update import TrainState
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.scripted import Examples


def demonstrations(env: BoundEnvironment, key: jax.Array, step: Any) -> Examples:
    """Returns the [tasks, trials, steps] that `train.warm_start.player` plays at a step."""
    settings = env.config.train.warm_start
    static = {"player": settings.player, "later_turns": settings.later_turns}
    return env.runner.run(env.rollouts.demonstration.call(None, key, as_int32(step), **static))


def imitate(
    env: BoundEnvironment, state: TrainState, examples: Examples
) -> tuple[TrainState, Stats]:
    """Trains on one batch of examples. It gives up `state`, which must have no reference."""
    microbatching = env.microbatching_for(examples)
    what = f"the warm start, for {microbatching}"
    static = {"microbatching": microbatching, "like": env.trial_shapes()}
    return env.runner.run(env.updates.imitate.call(what, state, examples, env.scalars, **static))


def imitated(environments: Environments, state: TrainState, key: jax.Array, steps: int) -> Decoder:
    """Returns the weights after all steps of a scripted player's warm start, in one `scan`."""
    schedule = [environments.at(step) for step in range(1, steps + 1)]
    used = list(dict.fromkeys(schedule))

    def on_environment(env: BoundEnvironment, state: TrainState) -> TrainState:
        return imitate(env, state, demonstrations(env, key, state.step + 1))[0]

    def one_step(state: TrainState, index: jax.Array) -> tuple[TrainState, None]:
        branches = [functools.partial(on_environment, env) for env in used]
        return jax.lax.switch(index, branches, state), None

    indices = jnp.array([used.index(env) for env in schedule])
    return jax.lax.scan(one_step, state._replace(reference=None), indices)[0].params
