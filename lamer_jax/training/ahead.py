"""Compiles the programs that a run is about to need, side by side.

The list does not have to be complete, as any other program is compiled when it is first run.
"""

from collections.abc import Iterator

import jax

from lamer_jax.algorithm.core import Algorithm
from lamer_jax.algorithm.programs import Call
from lamer_jax.distributed import hosts


def compile_for_steps(algorithm: Algorithm, key: jax.Array, step: int, last_step: int) -> None:
    """Starts to compile what the steps after `step` need. `key` is the run's root key."""
    if step < last_step:
        algorithm.runner.compile_ahead(_calls(algorithm, key, step, last_step))


def compile_while_loading(algorithm: Algorithm, key: jax.Array, last_step: int) -> None:
    """Starts to compile for a new run that is about to read a pretrained model.

    Python cannot end while XLA compiles. So the weight files are checked first, and a run that has
    other inputs to read, such as a warm start, does not compile this early.
    """
    config, source = algorithm.config, algorithm.model.source
    if source.files is None or config.warm_steps or config.train.init_from:
        return
    with hosts.together():
        source.open_weights().close()
    compile_for_steps(algorithm, key, 0, last_step)


def _calls(algorithm: Algorithm, key: jax.Array, step: int, last_step: int) -> Iterator[Call]:
    """Yields the calls of the next step and of an evaluation, with shapes in place of arrays."""
    state, env = algorithm.model.shapes, algorithm.environments.at(step + 1)
    yield env.rollout_call(state.params, key, step + 1)

    trials, advantages = env.batch_shapes()
    advantages_call = env.advantages_call(trials)
    # A user's function may give an advantage for each token.
    advantages = advantages.update(shape=advantages_call.trace().out_info.shape)
    yield env.update_call(state, trials, advantages, env.sizes.usual_microbatch)

    every = algorithm.config.eval.every
    if every and (step == 0 or last_step // every > step // every):
        for evaluated in algorithm.environments:
            if evaluated.config.eval.memory == "own":
                yield evaluated.evaluation_call(state.params, key, step, first=0)
    yield advantages_call
