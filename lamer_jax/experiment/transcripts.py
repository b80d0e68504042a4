"""From `Trials` to trials in words."""

import itertools
from typing import Any

import jax
import numpy as np

from lamer_jax.config import Config
from lamer_jax.experiment import credit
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
    found, ids = [], [] if count == 0 else experiment.tasks.names_at(step)
    for trial, task in itertools.islice(np.ndindex(per_task, tasks), count):
        steps = steps_of(experiment, trials, (task, trial), advantage)
        where = experiment.config.env.name, "train", step, task + 1, trial + 1
        found.append(Transcript(*where, steps, experiment.name, ids[task]))
    return found


def of_evaluation(
    experiment: Experiment, trials: Trials, step: int, count: int, first: int = 0
) -> list[Transcript]:
    """Up to `count` of an evaluation's [trials, 1], which begin at its trial number `first`."""
    config, found = experiment.config, []
    for row in range(min(count, len(trials.live))):
        task, trial = divmod(first + row, config.eval.trials_per_task)
        steps = steps_of(experiment, trials, (row, 0))
        where = config.env.name, config.eval.split, step, task + 1, trial + 1
        found.append(Transcript(*where, steps, experiment.name, experiment.tasks.names[task]))
    return found


def steps_of(
    experiment: Experiment,
    trials: Trials,
    where: tuple[int, int],
    advantage: np.ndarray | None = None,
) -> tuple[Step, ...]:
    own = jax.tree.map(lambda x: np.asarray(x[where]), trials)
    advantage = None if advantage is None else advantage[where]
    return in_words(experiment.dialogue, experiment.config, own, advantage)


def in_words(
    dialogue: Dialogue, config: Config, own: Any, advantage: Any = None
) -> tuple[Step, ...]:
    """Of one trial's `Trials`, which are [steps] and on the host."""
    decode, batch = dialogue.vocabulary.decode, jax.tree.map(lambda x: x[None, None], own)
    whole, later = (x[0, 0] for x in credit.returns(batch, credit.credit_of(config)))
    sampled = own.lane_passes.any()  # and not typed, or a server's

    def step(i: int) -> Step:
        cut, reflection = own.prompt_length[i], bool(own.reflection[i])
        turn = ((own.attempt == own.attempt[i]) & ~own.reflection)[: i + 1].sum()
        before, after = (
            "" if reflection else dialogue.spell_board(board[i])
            for board in (own.before, own.after)
        )
        reply = own.tokens[i, cut : cut + own.reply_length[i]]
        return Step(
            attempt=int(own.attempt[i]) + (not reflection),
            turn=None if reflection else int(turn),
            prompt=decode(own.tokens[i, :cut]),
            reply=decode(reply),
            valid=bool(own.valid[i]),
            reward=float(own.reward[i]),
            won=bool(own.won[i]),
            advantage=None if advantage is None else float(advantage[i]),
            before=before,
            after=after,
            action=dialogue.action_text(reply.tolist(), int(own.choice[i]) - 1) * (not reflection),
            log_prob=float(own.log_probs[i].sum()) if sampled else None,
            entropy=float(own.entropy[i]) if sampled else None,
            step_return=float(whole[i]),
            later_return=float(later[i]),
            done=bool(own.done[i]),
        )

    return tuple(map(step, np.flatnonzero(own.live).tolist()))
