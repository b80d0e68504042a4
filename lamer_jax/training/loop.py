"""The training loop. The command line, `Run` and the studies all train through `train_steps`."""

from collections.abc import Iterator

import jax

from lamer_jax.runtime import out_of_memory
from lamer_jax.training import callback as callbacks
from lamer_jax.training.batches import Batches
from lamer_jax.training.callback import STOP, Callback
from lamer_jax.training.log import Outcome, Row, RunLog
from lamer_jax.training.session import Session


def train_steps(
    session: Session, log: RunLog, batches: Batches, last_step: int, callback: Callback | None
) -> Iterator[Row]:
    """Trains up to `last_step`, and yields each step's metrics. `session` has to be `writing`."""
    algorithm, clock = session.algorithm, session.algorithm.runner.clock
    for step in range(session.step + 1, last_step + 1):
        env = algorithm.environments.at(step)
        with log.profiled(step):
            batch = batches.next_rollout()
            if batch is None:  # A signal has come.
                return

            start, trials, advantages = clock(), batch.trials, batch.advantages
            if advantages is None:
                advantages = algorithm.advantages(trials, env.name)
            for retry in out_of_memory.retries(env, trials, donated=session.state):
                with retry:
                    session.state, metrics = jax.block_until_ready(
                        algorithm.update(session.state, trials, advantages, env.name, donate=True)
                    )
            session.step = step
            outcome = Outcome.fetch(env, batch, advantages, metrics, clock() - start)

            row = log.row(outcome)
            with log.keeping_on_error(row):
                log.check_health(row, outcome)
                if log.evaluation_is_due():
                    row |= log.evaluate()
                row["time/compile"] = algorithm.runner.take_seconds()
                if callback is not None:
                    row |= callbacks.call(callback, row, outcome.trials)
                if row.get(STOP) and session.config.eval.every and "time/eval" not in row:
                    row |= log.evaluate()
            transcripts = log.transcripts(outcome)

            is_last = step == session.config.last_step or bool(row.get(STOP))
            pauses = is_last or "time/eval" in row or session.save_is_due()
            if step < last_step and not pauses:  # A save would queue up behind that rollout.
                batches.prefetch()
            log.write(row, transcripts, report=pauses, final=is_last)
            # The save comes last, so that the log never lags behind a checkpoint.
            if is_last or (session.save_is_due() and log.health.learning):
                session.save()
        yield row
        if row.get(STOP):
            return
