"""Training on a batch of trials: an update of the weights for each minibatch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from lamer_jax.learn import old_policy
from lamer_jax.learn.flops import useful_flops
from lamer_jax.learn.gradient import Batch, gradient, no_stats
from lamer_jax.learn.microbatch import Setup
from lamer_jax.learn.optimizer import Optimizer, learning_rate, placed_like
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.sharding import Hardware
from lamer_jax.rollout.progress import select
from lamer_jax.rollout.trials import Trials

_ADAMW = Optimizer()


class TrainState(NamedTuple):
    """The model, and the optimizer's state for the weights that are trained."""

    model: Decoder
    optimizer: optax.OptState
    reference: Decoder | None = None  # those weights as they began, for the KL term

    @classmethod
    def start(
        cls, model: Decoder, keep_reference: bool = False, optimizer: Optimizer = _ADAMW
    ) -> "TrainState":
        reference = jax.tree.map(jnp.copy, model.trained()) if keep_reference else None
        return cls(model, optimizer.init(model.trained()), reference)

    def placed(self, hardware: Hardware) -> "TrainState":
        """Its shapes, each with its sharding."""
        state = hardware.placed(self)
        return state._replace(optimizer=placed_like(state.optimizer, state.model))


def update(
    state: TrainState,
    batch: Batch,
    step: jax.Array,
    optimizer: Optimizer,
    setup: Setup,
    kept: jax.Array | None = None,
    on_policy: jax.Array | bool = False,
    old_pass: bool = False,
) -> tuple[TrainState, dict[str, jax.Array]]:
    """Trains on [tasks, trials, steps], a minibatch of consecutive whole trials at a time.

    With `kept`, bool[tasks], only those groups are trained on, in as few minibatches as they fill.

    `on_policy` says that the weights of `state` have sampled the batch. Then no ratio differs from
    1 until a weight has moved, and with `old_pass` the old log-probabilities are computed again
    before that. See `old_policy.py`.
    """
    rate, base, reference = learning_rate(optimizer.config, step), state.model, state.reference
    (tasks, per_task, depth), size = batch.advantage.shape, setup.train.minibatch_trials
    filled: int | jax.Array = tasks * per_task // size
    if kept is not None:
        batch = select(kept, batch, jax.tree.map(jnp.zeros_like, batch))
        batch = jax.tree.map(lambda x: x[jnp.argsort(~kept, stable=True)], batch)
        filled = -(-kept.sum() * per_task // size)
    minibatches = jax.tree.map(lambda x: x.reshape(-1, size * depth, *x.shape[3:]), batch)
    if old_pass:
        # In a single epoch, the first minibatch needs none.
        first_needed = 1 if setup.train.epochs == 1 else 0
        last = jnp.where(on_policy, filled, 0)
        old = _old_log_probs(base, minibatches.trials, setup, first_needed, last)
        minibatches = minibatches._replace(old_log_probs=old)

    def on_minibatch(i: jax.Array, carry: tuple) -> tuple:
        now, sums, counts, flops, gap, unmoved = carry
        minibatch = jax.tree.map(lambda x: x[i % filled], minibatches)
        grads, stats, tokens = gradient(base.updated(now[0]), minibatch, reference, setup, unmoved)
        with jax.named_scope("optimizer"):
            stats["grad_norm"] = norm = optax.tree.norm(grads)
            used = jnp.isfinite(norm) & minibatch.trials.live.any()  # All may have failed.
            moved = optimizer.apply(now[0], grads, now[1], rate, stats["loss"])
            moved = optax.tree.where(used, moved, now)
            unmoved &= _equal(moved[0], now[0])
        # Only the first minibatch meets the weights that did the sampling.
        gap = jnp.where((counts[-1] == 0) & (tokens > 0), stats["logprob_gap"], gap)
        sums = {name: total + jnp.where(used, stats[name], 0) for name, total in sums.items()}
        counts += jnp.stack([used, ~jnp.isfinite(norm), tokens])
        flops += useful_flops(base.arch, minibatch.trials)
        return moved, sums, counts, flops, gap, unmoved

    zero = jnp.float32(0)
    nothing = no_stats(setup.objective, reference, batch) | {"grad_norm": zero}
    first = (base.trained(), state.optimizer), nothing, jnp.zeros(3, jnp.int32), zero, zero / 0
    (trained, moments), sums, (updates, skipped, tokens), flops, gap, _ = jax.lax.fori_loop(
        0, setup.train.epochs * filled, on_minibatch, (*first, jnp.asarray(on_policy))
    )
    metrics = {name: total / updates for name, total in sums.items()} | {
        "logprob_gap": gap,
        "largest_weight": jnp.stack([jnp.abs(w).max() for w in jax.tree.leaves(trained)]).max(),
        "learning_rate": rate,
        "skipped_updates": skipped,
        "update_tokens": tokens,
        "update_flops": flops,
    }
    if kept is not None:
        metrics |= {
            "dropped_groups": 1 - kept.mean(),
            "kept_tokens": batch.trials.reply_length.sum(),
        }
    return TrainState(base.updated(trained), moments, reference), metrics


def _old_log_probs(
    model: Decoder, minibatches: Trials, setup: Setup, first: int, last: jax.Array
) -> jax.Array:
    """Returns `minibatches.log_probs`, computed again from minibatch `first` up to `last`."""

    def replace(i: jax.Array, table: jax.Array) -> jax.Array:
        steps = jax.tree.map(lambda x: x[i], minibatches)
        return table.at[i].set(old_policy.log_probs(model, steps, setup))

    return jax.lax.fori_loop(first, last, replace, minibatches.log_probs)


def _equal(a: Decoder, b: Decoder) -> jax.Array:
    return jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))).all()
