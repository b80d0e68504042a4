"""One pass over a batch of trials: an AdamW update for each minibatch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from lamer_jax.config import Config, OptimConfig
from lamer_jax.learn.advantages import value_targets
from lamer_jax.learn.flops import useful_flops
from lamer_jax.learn.gradient import gradient
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.sharding import Hardware
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.grammar import Grammar

_ADAM = optax.scale_by_adam()


class Learner(NamedTuple):
    """The model, and the optimizer's state for the weights that are trained."""

    model: Decoder
    adam: optax.OptState
    reference: Decoder | None = None  # those weights as they began, for the KL term

    @classmethod
    def start(cls, model: Decoder, keep_reference: bool = False) -> "Learner":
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
    learner: Learner,
    trials: Trials,
    advantage: jax.Array | None,
    step: jax.Array,
    *,
    grammar: Grammar,
    config: Config,
    hardware: Hardware,
) -> tuple[Learner, dict[str, jax.Array]]:
    """Trains on [tasks, trials, steps], a minibatch of consecutive whole trials at a time.

    With no `advantage` it imitates the replies.
    """
    optim = config.optim
    rate, base, reference = learning_rate(optim, step), learner.model, learner.reference
    valued = base.arch.value_head and advantage is not None
    targets = value_targets(trials, config.credit) if valued else None

    def on_minibatch(learner: Learner, minibatch: tuple) -> tuple[Learner, Any]:
        steps, credit, target = minibatch
        model = base.updated(learner.model)
        grads, stats, tokens = gradient(
            model, steps, credit, grammar, config, hardware, target, reference
        )
        norm = optax.tree.norm(grads)
        grads = optax.tree.scale(jnp.minimum(1, optim.max_grad_norm / norm), grads)
        direction, adam = _ADAM.update(grads, learner.adam)
        model = jax.tree.map(
            lambda w, d: w - rate * (d + optim.weight_decay * w), learner.model, direction
        )
        used = jnp.isfinite(norm) & steps.live.any()  # All of its trials may have failed.
        learner = optax.tree.where(used, Learner(model, adam), learner)
        return learner, (stats, norm, used, tokens, useful_flops(model.arch, steps))

    size = config.train.minibatch_trials * trials.live.shape[-1]
    minibatches = jax.tree.map(
        lambda x: x.reshape(-1, size, *x.shape[3:]), (trials, advantage, targets)
    )
    (trained, adam, _), results = jax.lax.scan(
        on_minibatch, Learner(base.trained(), learner.adam), minibatches
    )
    stats, norm, used, tokens, flops = results
    metrics = {name: value.mean(where=used) for name, value in stats._asdict().items()}
    for name, term in (("kl", reference), ("value_loss", targets)):
        if term is None:
            del metrics[name]
    return Learner(base.updated(trained), adam, reference), metrics | {
        # Only the first minibatch meets the weights that did the sampling.
        "logprob_gap": stats.logprob_gap[(tokens > 0).argmax()],
        "grad_norm": norm.mean(where=used),
        "largest_weight": jnp.stack([jnp.abs(w).max() for w in jax.tree.leaves(trained)]).max(),
        "learning_rate": rate,
        "skipped_updates": (~jnp.isfinite(norm)).sum(),
        "update_tokens": tokens.sum(),
        "update_flops": flops.sum(),
    }
