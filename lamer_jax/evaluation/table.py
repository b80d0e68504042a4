"""An evaluation's trials as one flat table, with a row for each step."""

from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lamer_jax.experiment import credit, hooks
from lamer_jax.experiment.programs import Experiment
from lamer_jax.rollout import metrics
from lamer_jax.rollout.stepwise import stacked
from lamer_jax.rollout.trials import Trials


class TrialTable:
    """Takes an evaluation's batches in order. A task's trials are one group, whatever the batch."""

    def __init__(self) -> None:
        self._parts: list[pa.Table] = []
        self._waiting: Trials | None = None  # the first trials of a group

    def add(self, experiment: Experiment, trials: Trials, step: int, first: int) -> None:
        """[trials, 1], which begin at the evaluation's trial number `first`."""
        size = experiment.config.eval.trials_per_task
        if self._waiting is not None:
            first -= len(self._waiting.failed)
            trials = jax.tree.map(_joined, self._waiting, trials)
        whole = len(trials.failed) // size * size
        rest = jax.tree.map(lambda x: x[whole:], trials)
        self._waiting = rest if len(rest.failed) else None
        if whole:
            groups = jax.tree.map(lambda x: x[:whole].reshape(-1, size, *x.shape[2:]), trials)
            self._parts.append(_rows(experiment, groups, step, first))

    def whole(self) -> pa.Table:
        return pa.concat_tables(self._parts, promote_options="default")


def _joined(*arrays: np.ndarray) -> np.ndarray:
    """A policy's batches can differ in the room for their replies."""
    return stacked([row for array in arrays for row in array])


def _rows(experiment: Experiment, trials: Trials, step: int, first: int) -> pa.Table:
    config, live = experiment.config, np.asarray(trials.live)
    place, member, _ = np.nonzero(live)
    size, count = config.eval.trials_per_task, len(place)
    task, reflection = first // size + place, trials.reflection[live]
    # A reflection is numbered like the attempt that it looks back on, as in a `Step`.
    attempt = trials.attempt + ~trials.reflection
    begun = np.diff(attempt, prepend=0) > 0
    index = np.arange(live.shape[-1])
    turn = index - np.maximum.accumulate(index * begun, -1) + 1
    whole, later = credit.returns(trials, credit.credit_of(config))
    sampled = trials.lane_passes.any()  # and not a policy's own
    replies, actions = _texts(experiment, trials, live)
    kinds: list[str | None] = [*experiment.environment.kinds] or [None]
    names = experiment.tasks.names[first // size : first // size + len(live)]

    def floats(values: Any, given: Any = True) -> pa.Array:
        missing = np.broadcast_to(np.logical_not(given), count).copy()
        return pa.array(np.asarray(values, np.float32)[live], mask=missing)

    def integers(values: Any, mask: Any = None) -> pa.Array:
        return pa.array(np.asarray(values, np.int32), mask=mask)

    columns = {
        "train_step": integers(np.full(count, step)),
        "env": pa.repeat(config.env.name, count),
        "environment": pa.repeat(experiment.name, count),
        "split": pa.repeat(config.eval.split, count),
        "task_id": pa.array(names, pa.string()).take(place),
        "kind": pa.array(kinds, pa.string()).take(trials.kind[:, :, 0][place, member]),
        "task": integers(task + 1),
        "trial": integers(task * size + member + 1),
        "attempt": integers(attempt[live]),
        "turn": integers(turn[live], reflection),
        "reflection": reflection,
        "reply": replies,
        "action": pc.if_else(trials.choice[live] != 0, actions, None),
        "valid": trials.valid[live],
        "repeated": metrics.repeated(trials)[live],
        "won": trials.won[live],
        "reward": floats(trials.reward),
        "score": floats(trials.score, ~reflection & experiment.environment.scored),
        "return": floats(whole),
        "later_return": floats(later),
        "advantage": floats(*_advantages(experiment, trials)),
        "log_prob": floats(trials.log_probs.sum(-1), sampled),
        "entropy": floats(trials.entropy, sampled),
        "prompt_tokens": integers(trials.prompt_length[live]),
        "reply_tokens": integers(trials.reply_length[live]),
    }
    own = experiment.own_metrics(trials)
    return pa.table(columns | {name: floats(x, ~np.isnan(x[live])) for name, x in own.items()})


def _advantages(experiment: Experiment, trials: Trials) -> tuple[Any, bool]:
    """And whether they mean anything: a lone trial has no group to be compared with."""
    settings = credit.credit_of(experiment.config)
    if trials.reward.shape[1] == 1 and settings.estimator != "ppo":
        return trials.reward, False
    function = experiment.jitted.setdefault(
        repr(settings), jax.jit(hooks.advantage_function(settings))
    )
    return function(trials), True


def _texts(experiment: Experiment, trials: Trials, live: np.ndarray) -> tuple[pa.Array, pa.Array]:
    """Each step's reply and action. Only distinct replies are decoded."""
    dialogue, length = experiment.dialogue, trials.reply_length[live]
    index = np.arange(int(length.max(initial=0)))
    steps = np.flatnonzero(live)[:, None]
    tokens = trials.tokens.reshape(live.size, -1)[
        steps, np.minimum(trials.prompt_length[live][:, None] + index, trials.tokens.shape[-1] - 1)
    ]
    keys = np.column_stack([trials.choice[live], length, tokens * (index < length[:, None])])
    rows = np.ascontiguousarray(keys).view(f"V{keys.shape[1] * keys.itemsize}").ravel()
    _, firsts, which = np.unique(rows, return_index=True, return_inverse=True)
    distinct = [(ids[:size], choice) for choice, size, *ids in keys[firsts].tolist()]
    replies = [dialogue.vocabulary.decode(ids) for ids, _ in distinct]
    actions = [dialogue.action_text(ids, choice - 1) for ids, choice in distinct]
    return pa.array(replies, pa.string()).take(which), pa.array(actions, pa.string()).take(which)
