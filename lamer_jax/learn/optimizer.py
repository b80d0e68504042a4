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
    """The built-in `optim.function`. Its state is Adam's alone, as checkpoints have it."""
    adam = optax.scale_by_adam(config.beta1, config.beta2)
    rest = optax.chain(optax.add_decayed_weights(config.weight_decay), optax.scale(-rate))

    def update(grads: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        direction, state = adam.update(grads, state)
        return rest.update(direction, rest.init(weights), weights)[0], state

    return optax.GradientTransformation(adam.init, update)


def learning_rate(config: OptimConfig, step: jax.Array) -> jax.Array:
    """Rises to its height at `warmup_steps`. From there it is constant, or a cosine that has
    fallen to `final_fraction` after `decay_steps`.

    It does not depend on `train.steps`, so that a run can be made longer without changing it.
    """
    rate, peak = jnp.float32(config.learning_rate), max(config.warmup_steps, 1)
    if config.decay_steps is not None:
        decay = config.learning_rate, config.decay_steps, config.final_fraction
        rate = jnp.asarray(optax.cosine_decay_schedule(*decay)(jnp.maximum(step - peak, 0)))
    return rate * jnp.minimum(step / peak, 1)


class Optimizer(NamedTuple):
    """`function` is called anew with each step's rate. It sees weights as a dictionary by name."""

    config: OptimConfig = OptimConfig()
    function: Callable[[jax.Array, OptimConfig], optax.GradientTransformation] = adamw

    def init(self, weights: Any) -> optax.OptState:
        rate = jnp.float32(self.config.learning_rate)
        return self.function(rate, self.config).init(named_leaves(weights))

    def apply(
        self, weights: Any, grads: Any, state: optax.OptState, rate: jax.Array, loss: jax.Array
    ) -> tuple[Any, optax.OptState]:
        """Clips the gradient, and returns the new weights and state."""
        clip = optax.clip_by_global_norm(self.config.max_grad_norm)
        grads, named = (
            named_leaves(clip.update(grads, optax.EmptyState())[0]),
            named_leaves(weights),
        )
        transformation = optax.with_extra_args_support(self.function(rate, self.config))
        change, state = transformation.update(grads, state, named, value=loss)
        moved: Any = optax.apply_updates(named, change)
        return jax.tree.unflatten(jax.tree.structure(weights), [moved[n] for n in named]), state


def placed_like(state: optax.OptState, weights: Decoder) -> optax.OptState:
    """Of shapes. An array with the name and the shape of a weight gets that weight's sharding."""
    named = named_leaves(weights)

    def place(path: tuple, array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        for part in path:
            weight = named.get(getattr(part, "key", ""))
            if weight is not None and weight.shape == array.shape:
                return array.update(sharding=weight.sharding)
        return array

    return jax.tree.map_with_path(place, state)
