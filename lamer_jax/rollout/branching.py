"""Plays a batch whose trials branch from one first attempt for each task, the *trunk*.

The rollout's loop runs twice. In the first round, the first trial of each task plays the trunk, and
stops. In the second, every trial goes on from there. Both rounds are one piece of compiled code.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lamer_jax.rollout.progress import Progress, select
from lamer_jax.rollout.trials import Trials


class Round:
    """The queue of one run of the loop. This class plays every trial from its start to its end."""

    trunks: Progress | None = None  # [tasks]

    def trial(self, ticket: jax.Array) -> jax.Array:
        """Returns the trial at each place in the queue. Past its end, that is past the last."""
        return ticket

    def resume(self, new: Progress, trial: jax.Array) -> Progress:
        """Returns where each lane takes up its `trial`, given the progress of a `new` one."""
        return new

    def is_over(self, now: Progress) -> jax.Array:
        """Returns whether each lane has played all of its trial that belongs to this round."""
        return now.done

    def keep(self, trunks: Any, trial: jax.Array, now: Progress, is_over: jax.Array) -> Any:
        """Returns `trunks` with those that lanes have just finished."""
        return trunks


class _Branching(Round):
    """The first or the second round of a batch that branches."""

    trunks: Progress

    def __init__(self, is_first: jax.Array, trunks: Progress, per_task: int) -> None:
        self.trunks = trunks
        self._is_first = is_first
        self._per_task = per_task
        self._count = count = len(trunks.done) * per_task
        trial = jnp.arange(count)
        plays = jnp.where(is_first, trial % per_task == 0, ~trunks.done[trial // per_task])
        (self._queue,) = jnp.nonzero(plays, size=count, fill_value=count)

    def trial(self, ticket: jax.Array) -> jax.Array:
        return self._queue.at[ticket].get(mode="fill", fill_value=self._count)

    def resume(self, new: Progress, trial: jax.Array) -> Progress:
        trunk = jax.tree.map(lambda x: x[trial // self._per_task], self.trunks)
        # The start is the lane's own, because a text environment has just been reset there.
        return select(self._is_first, new, trunk._replace(start=new.start, state=new.state))

    def is_over(self, now: Progress) -> jax.Array:
        return now.done | (self._is_first & (now.attempt > 0))

    def keep(self, trunks: Progress, trial: jax.Array, now: Progress, is_over: jax.Array) -> Any:
        task = jnp.where(is_over & self._is_first, trial, self._count) // self._per_task
        return jax.tree.map(lambda x, y: x.at[task].set(y, mode="drop"), trunks, now)


class _Played(NamedTuple):
    trunks: Progress
    record: Trials


def in_two_rounds(
    play: Callable[[Round, Trials], Any], like_trunks: Progress, like_record: Trials
) -> Trials:
    """Returns [trials, steps], in which every trial holds a copy of its task's trunk.

    `play` runs the loop, and returns its last state. The other arguments give the shapes.
    """
    per_task = len(like_record.reward) // len(like_trunks.done)

    def one_round(number: jax.Array, played: _Played) -> _Played:
        is_first = number == 0
        loop = play(_Branching(is_first, played.trunks, per_task), played.record)
        copies = jax.tree.map(lambda x: x[::per_task].repeat(per_task, 0), loop.record)
        copies = copies._replace(shared=copies.live)
        return _Played(loop.trunks, select(is_first, copies, loop.record))

    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), _Played(like_trunks, like_record))
    return jax.lax.fori_loop(0, 2, one_round, blank).record
