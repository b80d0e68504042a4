"""From `Trials` to trials in words."""

import itertools
from typing import Any

import jax
import numpy as np

from lamer_jax.experiment.programs import Experiment
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.view.step import Step
from lamer_jax.view.transcript import Transcript


def of_training(
    experiment: Experiment,
    trials: Trials,
    step: int,
    advantage: np.ndarray | None,
    count: int | None = None,
) -> list[Transcript]:
    """Up to `count` trials of a batch on the host, from different tasks first."""
    tasks, per_task, _ = trials.live.shape
    found = []
    for trial, task in itertools.islice(np.ndindex(per_task, tasks), count):
        steps = _steps(experiment.dialogue, trials, (task, trial), advantage)
        env = experiment.config.env.name
        found.append(Transcript(env, "train", step, task + 1, trial + 1, steps, experiment.name))
    return found


def of_evaluation(
    experiment: Experiment, trials: Trials, step: int, count: int, first: int = 0
) -> list[Transcript]:
    """Up to `count` of an evaluation's [trials, 1], which begin at its trial number `first`."""
    config, found = experiment.config, []
    for row in range(min(count, len(trials.live))):
        task, trial = divmod(first + row, config.eval.trials_per_task)
        steps = _steps(experiment.dialogue, trials, (row, 0), None)
        where = config.env.name, config.eval.split, step, task + 1, trial + 1
        found.append(Transcript(*where, steps, experiment.name))
    return found


def _steps(
    dialogue: Dialogue, trials: Trials, where: tuple[int, int], advantage: np.ndarray | None
) -> tuple[Step, ...]:
    own = jax.tree.map(lambda x: np.asarray(x[where]), trials)
    return in_words(dialogue, own, None if advantage is None else advantage[where])


def in_words(dialogue: Dialogue, own: Any, advantage: Any = None) -> tuple[Step, ...]:
    """Of one trial's `Trials`, which are [steps] and on the host."""
    decode = dialogue.vocabulary.decode

    def step(i: int) -> Step:
        cut, reflection = own.prompt_length[i], bool(own.reflection[i])
        turn = ((own.attempt == own.attempt[i]) & ~own.reflection)[: i + 1].sum()
        before, after = (
            "" if reflection else dialogue.spell_board(board[i])
            for board in (own.before, own.after)
        )
        return Step(
            attempt=int(own.attempt[i]) + (not reflection),
            turn=None if reflection else int(turn),
            prompt=decode(own.tokens[i, :cut]),
            reply=decode(own.tokens[i, cut : cut + own.reply_length[i]]),
            valid=bool(own.valid[i]),
            reward=float(own.reward[i]),
            won=bool(own.won[i]),
            advantage=None if advantage is None else float(advantage[i]),
            before=before,
            after=after,
        )

    return tuple(map(step, np.flatnonzero(own.live).tolist()))
