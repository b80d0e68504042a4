"""From `Trials` to trials in words."""

import itertools
from typing import Any

import jax
import numpy as np

from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.config import Config
from lamer_jax.evaluation import credit
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.view.step import Step
from lamer_jax.view.transcript import Transcript


def of_training(
    env: BoundEnvironment,
    trials: Trials,
    step: int,
    advantage: np.ndarray | None,
    count: int | None = None,
) -> list[Transcript]:
    """Returns up to `count` trials of a batch on the host, from different tasks first.

    A step whose tokens each have an `advantage` shows their mean.
    """
    if advantage is not None:
        advantage = by_step(advantage, trials)
    tasks, per_task, _ = trials.live.shape
    task_ids = [] if count == 0 else env.tasks.names_at(step)
    transcripts = []
    for trial, task in itertools.islice(np.ndindex(per_task, tasks), count):
        steps = steps_of(env, trials, (task, trial), advantage)
        heading = env.config.env.name, "train", step, task + 1, trial + 1
        transcripts.append(Transcript(*heading, steps, env.name, task_ids[task], env.game.has_wins))
    return transcripts


def by_step(advantage: np.ndarray, trials: Trials) -> np.ndarray:
    """Returns float[tasks, trials, steps]: each step's advantage, or the mean of its tokens'."""
    if advantage.ndim == trials.live.ndim:
        return advantage
    return advantage.sum(-1, where=trials.reply_mask) / np.maximum(trials.reply_length, 1)


def of_evaluation(
    env: BoundEnvironment, trials: Trials, step: int, count: int, first: int = 0
) -> list[Transcript]:
    """Returns up to `count` trials of an evaluation's batch, which is [trials, 1, steps].

    The batch starts at the evaluation's trial number `first`.
    """
    config = env.config
    transcripts = []
    for row in range(min(count, len(trials.live))):
        task, trial = divmod(first + row, config.eval.trials_per_task)
        steps = steps_of(env, trials, (row, 0))
        heading = config.env.name, config.eval.split, step, task + 1, trial + 1
        transcripts.append(
            Transcript(*heading, steps, env.name, env.tasks.names[task], env.game.has_wins)
        )
    return transcripts


def steps_of(
    env: BoundEnvironment,
    trials: Trials,
    where: tuple[int, int],
    advantage: np.ndarray | None = None,
) -> tuple[Step, ...]:
    """Returns the steps of one trial of a batch, in words.

    `where` indexes the task and the trial. `trials` and `advantage` are [tasks, trials, steps].
    """
    trial = jax.tree.map(lambda x: np.asarray(x[where]), trials)
    advantage = None if advantage is None else advantage[where]
    return in_words(env.dialogue, env.config, trial, advantage)


def in_words(
    dialogue: Dialogue, config: Config, trial: Any, advantage: Any = None
) -> tuple[Step, ...]:
    """Returns the live steps of one trial, in words.

    `trial` is a `Trials` on the host, with the axis [steps] alone. `advantage` is float[steps].
    """
    decode = dialogue.vocabulary.decode
    batch = jax.tree.map(lambda x: x[None, None], trial)
    step_returns, later_returns = credit.returns(batch, credit.credit_of(config))
    sampled = trial.lane_passes.any()  # A person's or a server's replies have no log-probabilities.

    def step(i: int) -> Step:
        prompt_length = trial.prompt_length[i]
        reply = trial.tokens[i, prompt_length : prompt_length + trial.reply_length[i]]
        if trial.reflection[i]:
            # A reflection is numbered like the attempt that it looks back on.
            attempt = int(trial.attempt[i])
            turn = None
            before = after = action = ""
        else:
            attempt = int(trial.attempt[i]) + 1
            turns_of_attempt = (trial.attempt == trial.attempt[i]) & ~trial.reflection
            turn = int(turns_of_attempt[: i + 1].sum())
            before = dialogue.spell_board(trial.before[i])
            after = dialogue.spell_board(trial.after[i])
            action = dialogue.action_text(reply.tolist(), int(trial.choice[i]) - 1)
        return Step(
            attempt=attempt,
            turn=turn,
            prompt=decode(trial.tokens[i, :prompt_length]),
            reply=decode(reply),
            valid=bool(trial.valid[i]),
            reward=float(trial.reward[i]),
            won=bool(trial.won[i]),
            advantage=None if advantage is None else float(advantage[i]),
            before=before,
            after=after,
            action=action,
            log_prob=float(trial.log_probs[i].sum()) if sampled else None,
            entropy=float(trial.entropy[i]) if sampled else None,
            step_return=float(step_returns[0, 0, i]),
            later_return=float(later_returns[0, 0, i]),
            done=bool(trial.done[i]),
        )

    return tuple(map(step, np.flatnonzero(trial.live).tolist()))
