"""One pass over a batch of trials: an AdamW update for each minibatch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from lamer_jax.config import OptimConfig
from lamer_jax.learn.flops import useful_flops
from lamer_jax.learn.gradient import Batch, Setup, gradient
from lamer_jax.model.decoder import Decoder

_ADAM = optax.scale_by_adam()


class TrainState(NamedTuple):
    """The model, and the optimizer's state for the weights that are trained."""

    model: Decoder
    adam: optax.OptState
    reference: Decoder | None = None  # those weights as they began, for the KL term

    @classmethod
    def start(cls, model: Decoder, keep_reference: bool = False) -> "TrainState":
        reference = jax.tree.map(jnp.copy, model.trained()) if keep_reference else None
        return cls(model, _ADAM.init(model.trained()), reference)


def learning_rate(config: OptimConfig, step: jax.Array) -> jax.Array:
    """Constant, or a cosine from step 1 that has fallen to `final_fraction` after `decay_steps`.

    It does not depend on `train.steps`, so that a run can be made longer without changing it.
    """
    if config.decay_steps is None:
        return jnp.float32(config.learning_rate)
    schedule = optax.cosine_decay_schedule(
        config.learning_rate, config.decay_steps, config.final_fraction
    )
    return jnp.asarray(schedule(step - 1))


def update(
    state: TrainState, batch: Batch, step: jax.Array, config: OptimConfig, setup: Setup
) -> tuple[TrainState, dict[str, jax.Array]]:
    """Trains on [tasks, trials, steps], a minibatch of consecutive whole trials at a time."""
    rate, base, reference = learning_rate(config, step), state.model, state.reference
    # Clipping and then AdamW, spelled out so that Adam's part is all the state that there is.
    optimizer = optax.chain(
        optax.clip_by_global_norm(config.max_grad_norm),
        _ADAM,
        optax.add_decayed_weights(config.weight_decay),
        optax.scale(-rate),
    )

    def on_minibatch(state: TrainState, minibatch: Batch) -> tuple[TrainState, Any]:
        model, steps, empty = base.updated(state.model), minibatch.trials, optax.EmptyState()
        grads, stats, tokens = gradient(model, minibatch, reference, setup)
        with jax.named_scope("optimizer"):
            norm = optax.tree.norm(grads)
            change, (_, adam, *_) = optimizer.update(  # type: ignore[misc]
                grads, (empty, state.adam, empty, empty), state.model
            )
            used = jnp.isfinite(norm) & steps.live.any()  # All of its trials may have failed.
            moved = TrainState(optax.apply_updates(state.model, change), adam)
            state = optax.tree.where(used, moved, state)
        return state, (stats, norm, used, tokens, useful_flops(model.arch, steps))

    size = setup.train.minibatch_trials * batch.advantage.shape[-1]
    minibatches = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[3:]), batch)
    (trained, adam, _), results = jax.lax.scan(
        on_minibatch, TrainState(base.trained(), state.adam), minibatches
    )
    stats, norm, used, tokens, flops = results
    metrics = {name: value.mean(where=used) for name, value in stats._asdict().items()}
    for name, term in (("kl", reference), ("value_loss", batch.value_target)):
        if term is None:
            del metrics[name]
    return TrainState(base.updated(trained), adam, reference), metrics | {
        # Only the first minibatch meets the weights that did the sampling.
        "logprob_gap": stats.logprob_gap[(tokens > 0).argmax()],
        "grad_norm": norm.mean(where=used),
        "largest_weight": jnp.stack([jnp.abs(w).max() for w in jax.tree.leaves(trained)]).max(),
        "learning_rate": rate,
        "skipped_updates": (~jnp.isfinite(norm)).sum(),
        "update_tokens": tokens.sum(),
        "update_flops": flops.sum(),
    }
