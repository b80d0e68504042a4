"""An evaluation's trials as one flat table, with a row for each step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lamer_jax.algorithm import hooks
from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.config import CreditConfig
from lamer_jax.evaluation import credit, transcripts
from lamer_jax.evaluation.totals import own_metrics
from lamer_jax.learn.advantages import advantages
from lamer_jax.rollout import metrics
from lamer_jax.rollout.stepwise import stacked
from lamer_jax.rollout.trials import Trials


class TrialTable:
    """Builds the table from an evaluation's batches, which have to come in order.

    A task's trials are one group for the advantages, even if they come in different batches.
    """

    def __init__(self) -> None:
        self._parts: list[pa.Table] = []
        self._waiting: Trials | None = None  # the first trials of a group

    def add(self, env: BoundEnvironment, trials: Trials, step: int, first: int) -> None:
        """Adds a batch of [trials, 1, steps], which starts at the trial number `first`."""
        per_task = env.config.eval.trials_per_task
        if self._waiting is not None:
            first -= len(self._waiting.failed)
            trials = jax.tree.map(_joined, self._waiting, trials)
        complete = len(trials.failed) // per_task * per_task
        rest = jax.tree.map(lambda x: x[complete:], trials)
        self._waiting = rest if len(rest.failed) else None
        if complete:
            groups = jax.tree.map(
                lambda x: x[:complete].reshape(-1, per_task, *x.shape[2:]), trials
            )
            self._parts.append(_rows(env, groups, step, first))

    def whole(self) -> pa.Table:
        """Returns the table of all complete groups that have been added."""
        return pa.concat_tables(self._parts, promote_options="default")


def _joined(*arrays: np.ndarray) -> np.ndarray:
    """Concatenates batches with padding, as a policy's can differ in the room for replies."""
    return stacked([row for array in arrays for row in array])


def _rows(env: BoundEnvironment, trials: Trials, step: int, first: int) -> pa.Table:
    """Returns a row for each live step of [tasks, trials, steps], from the trial number `first`."""
    config = env.config
    live = np.asarray(trials.live)
    task_index, trial_index, _ = np.nonzero(live)
    count = len(task_index)
    per_task = config.eval.trials_per_task
    first_task = first // per_task
    task = first_task + task_index
    reflection = trials.reflection[live]
    # A reflection is numbered like the attempt that it looks back on, as in a `Step`.
    attempt = trials.attempt + ~trials.reflection
    starts_attempt = np.diff(attempt, prepend=0) > 0
    index = np.arange(live.shape[-1])
    turn = index - np.maximum.accumulate(index * starts_attempt, -1) + 1
    step_return, later_return = credit.returns(trials, credit.credit_of(config))
    sampled = trials.lane_passes.any()  # A policy's replies have no log-probabilities.
    replies, actions = _texts(env, trials, live)
    kinds: list[str | None] = [*env.game.kinds] or [None]
    kind = np.where(trials.reflection, np.roll(trials.kind, 1, -1), trials.kind)
    names = env.tasks.names[first_task : first_task + len(live)]

    def floats(values: Any, given: Any = True) -> pa.Array:
        """Returns a column from [tasks, trials, steps], with null in the rows not `given`."""
        missing = np.broadcast_to(np.logical_not(given), count).copy()
        return pa.array(np.asarray(values, np.float32)[live], mask=missing)

    def integers(values: Any, mask: Any = None) -> pa.Array:
        return pa.array(np.asarray(values, np.int32), mask=mask)

    columns = {
        "train_step": integers(np.full(count, step)),
        "env": pa.repeat(config.env.name, count),
        "environment": pa.repeat(env.name, count),
        "split": pa.repeat(config.eval.split, count),
        "task_id": pa.array(names, pa.string()).take(task_index),
        "kind": pa.array(kinds, pa.string()).take(kind[live]),
        "task": integers(task + 1),
        "trial": integers(task * per_task + trial_index + 1),
        "attempt": integers(attempt[live]),
        "turn": integers(turn[live], reflection),
        "reflection": reflection,
        "reply": replies,
        "action": pc.if_else(trials.choice[live] != 0, actions, None),
        "valid": trials.valid[live],
        "repeated": metrics.repeated(trials)[live],
        "won": trials.won[live],
        "reward": floats(trials.reward),
        "score": floats(trials.score, ~reflection & env.game.scored),
        "return": floats(step_return),
        "later_return": floats(later_return),
        "advantage": floats(*_advantages(env, trials)),
        "log_prob": floats(trials.log_probs.sum(-1), sampled),
        "entropy": floats(trials.entropy, sampled),
        "prompt_tokens": integers(trials.prompt_length[live]),
        "reply_tokens": integers(trials.reply_length[live]),
    }
    if config.eval.table_prompts:
        columns["prompt"] = _prompts(env, trials, live)
    game_metrics = own_metrics(env, trials)
    for name, values in game_metrics.items():
        columns[name] = floats(values, ~np.isnan(values[live]))
    return pa.table(columns)


def _advantages(env: BoundEnvironment, trials: Trials) -> tuple[Any, bool]:
    """Returns the advantages, float[tasks, trials, steps], and whether they mean anything.

    They do not if a task has a single trial, which has no group to be compared with. PPO needs no
    group.
    """
    settings = credit.credit_of(env.config)
    if trials.reward.shape[1] == 1 and settings.estimator != "ppo":
        return trials.reward, False
    if settings.advantage_function is None:
        return advantages(trials, settings), True
    advantage = np.asarray(_users_function(env, settings)(trials))
    return transcripts.by_step(advantage, trials), True


@functools.lru_cache(1)
def _users_function(env: BoundEnvironment, settings: CreditConfig) -> Callable:
    """Returns `credit.advantage_function` as a compiled function of the trials."""
    function = hooks.function("credit.advantage_function", str(settings.advantage_function))
    return jax.jit(lambda trials: function(trials, settings))


def _prompts(env: BoundEnvironment, trials: Trials, live: np.ndarray) -> pa.Array:
    """Returns the prompt of each live step as the model got it, with the chat template."""
    decode = functools.cache(env.dialogue.vocabulary.decode)
    steps = zip(trials.tokens[live], trials.prompt_length[live], strict=True)
    return pa.array(
        [decode(tuple(ids[:length].tolist())) for ids, length in steps], pa.large_string()
    )


def _texts(env: BoundEnvironment, trials: Trials, live: np.ndarray) -> tuple[pa.Array, pa.Array]:
    """Returns the reply and the action of each live step. Only distinct replies are decoded."""
    dialogue = env.dialogue
    length = trials.reply_length[live]
    index = np.arange(int(length.max(initial=0)))
    steps = np.flatnonzero(live)[:, None]
    positions = np.minimum(trials.prompt_length[live][:, None] + index, trials.tokens.shape[-1] - 1)
    tokens = trials.tokens.reshape(live.size, -1)[steps, positions]
    keys = np.column_stack([trials.choice[live], length, tokens * (index < length[:, None])])
    # Viewed as bytes, each row is a single value that `np.unique` can compare.
    rows = np.ascontiguousarray(keys).view(f"V{keys.shape[1] * keys.itemsize}").ravel()
    _, firsts, inverse = np.unique(rows, return_index=True, return_inverse=True)
    distinct = [(ids[:size], choice) for choice, size, *ids in keys[firsts].tolist()]
    replies = pa.array([dialogue.vocabulary.decode(ids) for ids, _ in distinct], pa.string())
    actions = [dialogue.action_text(ids, choice - 1) for ids, choice in distinct]
    return replies.take(inverse), pa.array(actions, pa.string()).take(inverse)
