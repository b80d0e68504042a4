"""The loss and the log-probabilities as functions that `jax.grad` accepts.

Both loop over as many microbatches as a batch fills, and a loop of varying length has no reverse
mode. So their derivatives are given by `gradient`, which is the function that the update uses.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from lamer_jax.learn.gradient import Batch, Stats, gradient
from lamer_jax.learn.log_probs import forward_log_probs
from lamer_jax.learn.microbatch import Setup
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.trials import Trials


def loss(
    setup_for: Callable[[Any], Setup],
    params: Decoder,
    scalars: Any,
    minibatch: Batch,
    reference: Decoder | None,
    on_policy: jax.Array,
) -> tuple[jax.Array, Stats]:
    """Returns the loss of a minibatch, [steps], and its statistics.

    `setup_for(scalars)` gives the objective. Only the trained weights of `params` have a gradient.
    """
    constants = jax.lax.stop_gradient((scalars, minibatch, reference, on_policy))
    value, stats = _loss(setup_for, params, constants)
    return value, jax.lax.stop_gradient(stats)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _loss(setup_for: Callable, params: Decoder, constants: tuple) -> tuple[jax.Array, Stats]:
    return _loss_forward(setup_for, params, constants)[0]


def _loss_forward(setup_for: Callable, params: Decoder, constants: tuple) -> tuple[tuple, tuple]:
    scalars, minibatch, reference, on_policy = constants
    grads, stats, _ = gradient(params, minibatch, reference, setup_for(scalars), on_policy)
    return (stats["loss"], stats), (params, grads)


def _loss_backward(setup_for: Callable, saved: tuple, cotangents: tuple) -> tuple[Decoder, None]:
    params, grads = saved
    d_loss, _ = cotangents
    return _with_frozen(params, jax.tree.map(lambda x: d_loss * x, grads)), None


_loss.defvjp(_loss_forward, _loss_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def log_probs(setup: Setup, params: Decoder, steps: Trials) -> jax.Array:
    """Returns the log-probability of each reply token of [steps], float[steps, max_reply].

    The objective of `setup` has to be a `likelihood`.
    """
    return forward_log_probs(params, steps, setup)


def _log_probs_forward(setup: Setup, params: Decoder, steps: Trials) -> tuple[jax.Array, tuple]:
    return forward_log_probs(params, steps, setup), (params, steps)


def _log_probs_backward(setup: Setup, saved: tuple, cotangent: jax.Array) -> tuple[Decoder, None]:
    params, steps = saved
    grads, _, _ = gradient(params, Batch(steps, advantage=cotangent), None, setup)
    return _with_frozen(params, grads), None


log_probs.defvjp(_log_probs_forward, _log_probs_backward)


def _with_frozen(params: Decoder, grads: Decoder) -> Decoder:
    """Returns a gradient with the structure of `params`, which is 0 for the frozen weights."""
    return jax.tree.map(jnp.zeros_like, params).updated(grads)
