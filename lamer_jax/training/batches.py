"""Where the training loop gets its batches, which come from `algorithm.rollout`.

JAX runs a program in the background. So the loop can prefetch: it starts the next step's rollout
with the new weights, and writes the log of the last step while the devices are busy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from lamer_jax.algorithm.review import review
from lamer_jax.rollout.trials import Trials
from lamer_jax.runtime import out_of_memory
from lamer_jax.training.session import Session


class PlayedBatch(NamedTuple):
    """The trials of one step."""

    trials: Trials
    seconds: float  # of the rollout
    advantages: Any = None  # a user's, in place of those of the config


class Batches:
    """Plays the batch of a run's next step."""

    def __init__(
        self,
        session: Session,
        report: Callable[[str, list[str]], None],
        given: PlayedBatch | None = None,
    ) -> None:
        """`report` is told when and why trials have failed. A `given` batch is taken first."""
        self._session, self._report, self._given = session, report, given
        self._playing: tuple[Trials, float] | None = None  # and when it began

    def prefetch(self) -> None:
        """Starts the next rollout and returns at once, unless it is to be profiled."""
        session = self._session
        if session.interrupted() or session.config.log.profile_step in (
            session.step,
            session.step + 1,
        ):
            return
        for retry in out_of_memory.retries(session.next_environment):
            with retry:
                self._playing = self._start()

    def next_rollout(self) -> PlayedBatch | None:
        """Returns the next step's batch, which may have been prefetched, or None after a signal."""
        if self._given is not None:
            batch, self._given = self._given, None
            return batch
        if self._playing is None and self._session.interrupted():
            return None
        batch = self._finish()
        if self._session.interrupted():
            return None
        return self._reviewed(batch)

    def play(self) -> PlayedBatch:
        """Returns the next step's batch, whatever signals have come."""
        return self._reviewed(self._finish())

    def _start(self) -> tuple[Trials, float]:
        session = self._session
        start = session.algorithm.runner.clock()
        return session.algorithm.rollout(
            session.state.params, session.key, step=session.step + 1, check=False
        ), start

    def _finish(self) -> PlayedBatch:
        for retry in out_of_memory.retries(self._session.next_environment):
            with retry:
                playing, self._playing = self._playing, None
                trials, start = playing or self._start()
                jax.block_until_ready(trials)
        return PlayedBatch(trials, self._session.algorithm.runner.clock() - start)

    def _reviewed(self, batch: PlayedBatch) -> PlayedBatch:
        when = f"step {self._session.step + 1}"
        review(
            self._session.next_environment, batch.trials, lambda causes: self._report(when, causes)
        )
        return batch
