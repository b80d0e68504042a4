"""Training on a batch of trials: an update of the weights for each minibatch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from lamer_jax.learn.flops import useful_flops
from lamer_jax.learn.gradient import Batch, Stats, gradient, no_stats
from lamer_jax.learn.log_probs import forward_log_probs
from lamer_jax.learn.microbatch import Setup
from lamer_jax.learn.optimizer import Optimizer, learning_rate, placed_like
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.sharding import Hardware
from lamer_jax.model.weights import named_leaves
from lamer_jax.rollout.progress import select
from lamer_jax.rollout.trials import Trials


class TrainState(NamedTuple):
    """A pytree of the weights, the optimizer's state and the step count.

    Attributes:
        params: The model's weights. With LoRA, they include the frozen weights.
        optimizer: The optax state for the trained weights.
        step: The number of batches trained on, which determines the learning rate.
        reference: The initial trained weights if the loss has a KL term, and otherwise None.
    """

    params: Decoder
    optimizer: optax.OptState
    step: jax.Array
    reference: Decoder | None = None

    @classmethod
    def start(
        cls, params: Decoder, keep_reference: bool = False, optimizer: Optimizer | None = None
    ) -> "TrainState":
        """Returns the state of step 0. To use a config's optimizer, call `Algorithm.init`."""
        reference = jax.tree.map(jnp.copy, params.trained()) if keep_reference else None
        optimizer = optimizer or Optimizer()
        return cls(params, optimizer.init(params.trained()), jnp.int32(0), reference)

    def placed(self, hardware: Hardware) -> "TrainState":
        """Returns the shapes of the state's arrays, each with its sharding on `hardware`."""
        state = hardware.placed(self)
        return state._replace(optimizer=placed_like(state.optimizer, state.params))


class _Carry(NamedTuple):
    """The state of the update's loop between two minibatches."""

    trained: Decoder  # the trained weights
    optimizer_state: optax.OptState
    sums: Stats  # over the minibatches whose update was applied
    counts: jax.Array  # int[3]: updates applied, updates skipped as not finite, and tokens
    flops: jax.Array
    logprob_gap: jax.Array  # of the first minibatch that has tokens; NaN until then
    on_policy: jax.Array  # bool: the weights are still those that sampled the batch


def without_groups(batch: Batch, kept: jax.Array) -> Batch:
    """Returns the batch with only unused steps in the groups that are not `kept`, bool[tasks]."""
    return select(kept, batch, jax.tree.map(jnp.zeros_like, batch))


def update(
    state: TrainState,
    batch: Batch,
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
    kernels = setup.hardware.kernels
    # Stacked weights compile much faster. But they are copies, so they have to be small, and the
    # optimizer must treat every number alike.
    if state.params.arch.lora is not None and optimizer.config.function == "adamw":
        state = _rearranged(state, lambda weights: weights.stacked(kernels))
    step = state.step + 1
    rate = learning_rate(optimizer.config, step)
    base, reference = state.params, state.reference
    tasks, per_task, depth = batch.trials.reward.shape
    size = setup.train.minibatch_trials
    filled: int | jax.Array = tasks * per_task // size
    if kept is not None:
        batch = without_groups(batch, kept)
        # Move the kept groups to the front, so that they fill the first minibatches.
        batch = jax.tree.map(lambda x: x[jnp.argsort(~kept, stable=True)], batch)
        filled = -(-kept.sum() * per_task // size)
    minibatches = jax.tree.map(lambda x: x.reshape(-1, size * depth, *x.shape[3:]), batch)
    if old_pass:
        # In a single epoch, the first minibatch needs none.
        first_needed = 1 if setup.train.epochs == 1 else 0
        last = jnp.where(on_policy, filled, 0)
        old = _old_log_probs(base, minibatches.trials, setup, first_needed, last)
        minibatches = minibatches._replace(old_log_probs=old)

    def arrays(weights: Decoder) -> list[jax.Array]:
        """Returns the weights in as few arrays as the platform's compiler wants."""
        return jax.tree.leaves(weights.stacked(kernels))

    def on_minibatch(i: jax.Array, carry: _Carry) -> _Carry:
        minibatch = jax.tree.map(lambda x: x[i % filled], minibatches)
        model = base.updated(carry.trained)
        grads, stats, tokens = gradient(model, minibatch, reference, setup, carry.on_policy)
        with jax.named_scope("optimizer"):
            norm = optax.tree.norm(arrays(grads))
            stats["grad_norm"] = norm
            # A minibatch has no live step if all of its trials have failed.
            applied = jnp.isfinite(norm) & minibatch.trials.live.any()
            unchanged = carry.trained, carry.optimizer_state

            def changed() -> tuple[Decoder, optax.OptState]:
                weights, optimizer_state = unchanged
                return optimizer.apply(weights, grads, optimizer_state, rate, stats["loss"], norm)

            if kernels.loops_over(base.arch):
                # Outside a branch, XLA's analysis of this loop grows with the square of the depth.
                trained, optimizer_state = jax.lax.cond(applied, changed, lambda: unchanged)
            else:
                trained, optimizer_state = optax.tree.where(applied, changed(), unchanged)
            unmoved = jax.tree.map(jnp.array_equal, arrays(trained), arrays(carry.trained))
            still_on_policy = carry.on_policy & jnp.hstack(unmoved).all()
        # Only the first minibatch meets the weights that did the sampling.
        tokens_so_far = carry.counts[-1]
        is_first = (tokens_so_far == 0) & (tokens > 0)
        logprob_gap = jnp.where(is_first, stats["logprob_gap"], carry.logprob_gap)
        sums = {
            name: total + jnp.where(applied, stats[name], 0) for name, total in carry.sums.items()
        }
        return _Carry(
            trained=trained,
            optimizer_state=optimizer_state,
            sums=sums,
            counts=carry.counts + jnp.stack([applied, ~jnp.isfinite(norm), tokens]),
            flops=carry.flops + useful_flops(base.arch, minibatch.trials),
            logprob_gap=logprob_gap,
            on_policy=still_on_policy,
        )

    zero = jnp.float32(0)
    initial = _Carry(
        trained=base.trained(),
        optimizer_state=state.optimizer,
        sums=no_stats(setup.objective, reference, batch) | {"grad_norm": zero},
        counts=jnp.zeros(3, jnp.int32),
        flops=zero,
        logprob_gap=zero / 0,
        on_policy=jnp.asarray(on_policy),
    )
    final = jax.lax.fori_loop(0, setup.train.epochs * filled, on_minibatch, initial)
    updates, skipped, tokens = final.counts
    largest = [jnp.abs(weight).max() for weight in arrays(final.trained)]
    metrics = {name: total / updates for name, total in final.sums.items()} | {
        "logprob_gap": final.logprob_gap,
        "largest_weight": jnp.hstack(largest).max(),
        "learning_rate": rate,
        "skipped_updates": skipped,
        "update_tokens": tokens,
        "update_flops": final.flops,
    }
    if kept is not None:
        metrics |= {
            "dropped_groups": 1 - kept.mean(),
            "kept_tokens": batch.trials.reply_length.sum(),
        }
    state = TrainState(base.updated(final.trained), final.optimizer_state, step, None)
    if base.stack is not None:
        state = _rearranged(state, Decoder.unstacked)
    return state._replace(reference=reference), metrics


def _rearranged(state: TrainState, rearrange: Callable[[Decoder], Decoder]) -> TrainState:
    """Applies `rearrange` to the weights, and to Adam's two moments of the trained ones."""
    trained = state.params.trained()
    names = list(named_leaves(trained))

    def moment(by_name: dict[str, jax.Array]) -> dict[str, jax.Array]:
        arrays = [by_name[name] for name in names]
        like_weights = jax.tree.unflatten(jax.tree.structure(trained), arrays)
        return named_leaves(rearrange(like_weights))

    adam: Any = state.optimizer
    optimizer = adam._replace(mu=moment(adam.mu), nu=moment(adam.nu))
    return state._replace(params=rearrange(state.params), optimizer=optimizer)


def _old_log_probs(
    model: Decoder, minibatches: Trials, setup: Setup, first: int, last: jax.Array
) -> jax.Array:
    """Returns `minibatches.log_probs`, computed again from minibatch `first` up to `last`."""

    def replace(i: jax.Array, table: jax.Array) -> jax.Array:
        steps = jax.tree.map(lambda x: x[i], minibatches)
        return table.at[i].set(forward_log_probs(model, steps, setup))

    return jax.lax.fori_loop(first, last, replace, minibatches.log_probs)
