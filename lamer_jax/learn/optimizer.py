"""The optimizer: any optax transformation, its learning rate, and where its state lies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from lamer_jax.config import OptimConfig
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.weights import named_leaves


def adamw(rate: jax.Array, config: OptimConfig) -> optax.GradientTransformation:
    """Returns AdamW, the built-in `optim.function`. Its state is only Adam's, as in checkpoints."""
    adam = optax.scale_by_adam(config.beta1, config.beta2)
    rest = optax.chain(optax.add_decayed_weights(config.weight_decay), optax.scale(-rate))

    def update(grads: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        direction, state = adam.update(grads, state)
        change, _ = rest.update(direction, rest.init(weights), weights)
        return change, state

    return optax.GradientTransformation(adam.init, update)


def learning_rate(config: OptimConfig, step: jax.Array) -> jax.Array:
    """Returns the learning rate at `step`.

    The rate rises linearly to its peak at `warmup_steps`. From there it is constant, or follows a
    cosine that has fallen to `final_fraction` after `decay_steps`.

    It does not depend on `train.steps`, so that a run can be made longer without changing it.
    """
    rate = jnp.float32(config.learning_rate)
    peak_step = max(config.warmup_steps, 1)
    if config.decay_steps is not None:
        schedule = optax.cosine_decay_schedule(
            config.learning_rate, config.decay_steps, config.final_fraction
        )
        rate = jnp.asarray(schedule(jnp.maximum(step - peak_step, 0)))
    return rate * jnp.minimum(step / peak_step, 1)


class Optimizer(NamedTuple):
    """An optax transformation with gradient clipping.

    `function` is called anew with each step's rate. Its transformation sees the weights as a
    dictionary by name.
    """

    config: OptimConfig = OptimConfig()
    function: Callable[[jax.Array, OptimConfig], optax.GradientTransformation] = adamw

    def init(self, weights: Any) -> optax.OptState:
        """Returns the optimizer's initial state for the trained `weights`."""
        rate = jnp.float32(self.config.learning_rate)
        return self.function(rate, self.config).init(named_leaves(weights))

    def apply(
        self,
        weights: Any,
        grads: Any,
        state: optax.OptState,
        rate: jax.Array,
        loss: jax.Array,
        norm: jax.Array | None = None,
    ) -> tuple[Any, optax.OptState]:
        """Clips the gradient, and returns the new weights and state.

        `norm` is the gradient's, if the caller has it already.
        """
        norm = optax.tree.norm(grads) if norm is None else norm
        limit = self.config.max_grad_norm
        clipped = jax.tree.map(lambda x: jax.lax.select(norm < limit, x, x / norm * limit), grads)
        named_grads = named_leaves(clipped)
        named_weights = named_leaves(weights)
        transformation = optax.with_extra_args_support(self.function(rate, self.config))
        change, state = transformation.update(named_grads, state, named_weights, value=loss)
        updated: Any = optax.apply_updates(named_weights, change)
        leaves = [updated[name] for name in named_weights]
        return jax.tree.unflatten(jax.tree.structure(weights), leaves), state


def placed_like(state: optax.OptState, weights: Decoder) -> optax.OptState:
    """Returns the shapes of an optimizer's state, sharded like the shapes of `weights`.

    An array with the name and the shape of a weight gets that weight's sharding.
    """
    named = named_leaves(weights)

    def place(path: tuple, array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        for part in path:
            weight = named.get(getattr(part, "key", ""))
            if weight is not None and weight.shape == array.shape:
                return array.update(sharding=weight.sharding)
        return array

    return jax.tree.map_with_path(place, state)
