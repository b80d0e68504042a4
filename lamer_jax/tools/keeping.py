"""Keeps all trials of an evaluation. Arrow is imported only if they are wanted."""

import os
from typing import TYPE_CHECKING, Any

from lamer_jax.config.files import flatten
from lamer_jax.distributed import hosts
from lamer_jax.evaluation.held_out import Keep
from lamer_jax.experiment.environments import environment_digests
from lamer_jax.experiment.mix import Mix

if TYPE_CHECKING:
    from lamer_jax.storage.tables import Evaluation


class Keeper:
    """Writes them to `out`, or with `in_memory` leaves them in `evaluation`. Else does nothing."""

    evaluation: "Evaluation"

    def __init__(self, out: str | os.PathLike | None = None, in_memory: bool = False) -> None:
        self._out, self._is_wanted = out, out is not None or in_memory
        self.keep: Keep | None = None
        if out is not None:
            from lamer_jax.storage.tables import check_out

            check_out(out)

    def start(self) -> None:
        """Begins an evaluation, and forgets any that was given up."""
        if self._is_wanted:
            from lamer_jax.evaluation.table import TrialTable

            self._table = TrialTable()
            self.keep = self._table.add

    def finish(self, mix: Mix, metrics: dict[str, Any]) -> None:
        if self.keep is None:
            return
        from lamer_jax.storage.tables import Evaluation

        facts = flatten(mix.config), environment_digests(mix.first.members), metrics
        self.evaluation = Evaluation(trials := self._table.whole(), *facts)
        if self._out is not None:
            self.evaluation.write(self._out)
            if trials["advantage"].null_count == len(trials):
                hosts.say("The trials have no advantages: that needs eval.trials_per_task above 1.")
