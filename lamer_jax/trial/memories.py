"""The built-in values of `trial.memory`. Each is a `MemoryRule`, as a user would write one."""

import functools

import jax
import jax.numpy as jnp

from lamer_jax.config import TrialConfig
from lamer_jax.text.writer import Attempt, Text, Writer


class Both:
    """Shows the trajectory and the remark of every earlier attempt, as LaMer does.

    A reflection sees none of them. The memory is an `Attempt` with the leading axis [attempts - 1].
    """

    shows_trajectories = True
    shows_remarks = True

    def init(self, blank: Attempt, trial: TrialConfig) -> Attempt:
        slots = max(trial.attempts - 1, 1)
        return jax.tree.map(lambda x: jnp.zeros((slots, *x.shape), x.dtype), blank)

    def update(self, memory: Attempt, attempt: Attempt) -> Attempt:
        return jax.tree.map(lambda kept, new: kept.at[attempt.number].set(new), memory, attempt)

    def render(self, memory: Attempt, write: Writer) -> list[Text]:
        if write.reflecting:
            return []
        texts = []
        for number in range(len(memory.turns)):
            attempt = jax.tree.map(lambda x, number=number: x[number], memory)
            was_played = attempt.turns > 0
            if self.shows_trajectories:
                texts.append(write.trajectory(attempt).when(was_played))
            summary = write.outcome(attempt) + write.feedback(attempt)
            if self.shows_remarks:
                summary += write.remark(attempt, alone=not self.shows_trajectories)
            texts.append(summary.when(was_played))
        return texts


class Trajectories(Both):
    """Shows the trajectory of every earlier attempt."""

    shows_remarks = False


class Reflections(Both):
    """Shows the remark on every earlier attempt."""

    shows_trajectories = False


class Note:
    """Shows one remark, which each reflection sees and replaces. So the prompt does not grow.

    An empty or invalid reflection leaves the note as it is. The memory is the latest `Attempt`.
    """

    def init(self, blank: Attempt, trial: TrialConfig) -> Attempt:
        return blank

    def update(self, memory: Attempt, attempt: Attempt) -> Attempt:
        keep = functools.partial(jnp.where, attempt.has_remark)
        return attempt._replace(remark=jax.tree.map(keep, attempt.remark, memory.remark))

    def render(self, memory: Attempt, write: Writer) -> list[Text]:
        if write.reflecting:
            return [write.remark(memory)]
        return [write.outcome(memory), write.remark(memory)]


class Nothing:
    """Shows nothing, so that the attempts are independent tries."""

    def init(self, blank: Attempt, trial: TrialConfig) -> None:
        return None

    def update(self, memory: None, attempt: Attempt) -> None:
        return None

    def render(self, memory: None, write: Writer) -> list[Text]:
        return []
