"""Describes a run to the estimates of `lamer_jax.sizing`."""

from typing import Any

import jax

from lamer_jax.config import Config
from lamer_jax.distributed import mesh
from lamer_jax.learn.update import TrainState
from lamer_jax.sizing.devices import Device, capacity, describe
from lamer_jax.sizing.job import Batches, Lengths, Weights, typical_reply
from lamer_jax.text.dialogue import Dialogue

# A reply that a mask holds to its action has about this many tokens.
_BARE_ACTION = 12
_BARE_ACTION_IN_SYMBOLS = 1


def device(like: Any, memory: int | None, dtype: str) -> Device:
    """Describes one of JAX's devices, or imagined ones. `memory` replaces a real device's own."""
    if isinstance(like, mesh.Imagined):
        return describe(like.platform, like.memory, dtype)
    return describe(like.platform, memory or capacity(like), dtype, like.device_kind)


def weights(state: TrainState) -> Weights:
    """Counts the weights of a state, which may be shapes only."""

    def elements(tree: Any) -> int:
        return sum(x.size for x in jax.tree.leaves(tree))

    def size_in_bytes(tree: Any) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

    return Weights(
        total=elements(state.params),
        trained=elements(state.params.trained()),
        model_bytes=size_in_bytes(state.params),
        optimizer_bytes=size_in_bytes((state.optimizer, state.reference)),
    )


def lengths(config: Config, dialogue: Dialogue, longest: bool = False) -> Lengths:
    """Returns the lengths that are assumed for a trial of `config.trial`.

    A typical trial takes half of the steps that it may, and its replies are `typical_reply` long.
    The `longest` trial takes all of its steps, and its replies reach their limits.
    """
    trial, reply, prompt = config.trial, config.reply, dialogue.prompt
    limit = dialogue.grammar.turn_limit
    typical = typical_reply(limit)
    if reply.mask != "none" and not reply.reasoning and not config.model.thinking:
        bare = _BARE_ACTION_IN_SYMBOLS if config.model.from_scratch else _BARE_ACTION
        typical = min(limit, bare)
    steps = trial.max_steps if longest else (1 + trial.max_steps) / 2
    # The history grows with the steps, and in a typical trial stays far below the worst case.
    mean_growth = (prompt.capacity - prompt.first) * (steps - 1) / (2 * trial.max_steps)
    words_per_step = dialogue.max_context + 2 * dialogue.max_reply + dialogue.page_words
    return Lengths(
        first_prompt=prompt.first,
        added=prompt.added,
        prompt=prompt.first + int(mean_growth),
        reply=limit if longest else typical,
        steps=steps,
        longest_prompt=prompt.capacity,
        longest_context=dialogue.longest_context,
        record_bytes=4 * trial.max_steps * words_per_step,
        calls_host=dialogue.can_fail,
    )


def batches(config: Config, replicas: int) -> Batches:
    """Returns the batches of a run on that many replicas."""
    train = config.for_training().train
    evaluated = min(config.eval.trials, max(config.train.trials, config.rollout.at_once * replicas))
    evaluated += -evaluated % replicas  # Round up, so that all replicas get the same number.
    return Batches(
        train.trials, train.trials_per_task, train.minibatch_trials, train.epochs, evaluated
    )
