"""Keeps all trials of an evaluation. Arrow is imported only if they are wanted."""

import os
from typing import TYPE_CHECKING, Any

from lamer_jax.algorithm.core import Algorithm
from lamer_jax.algorithm.environments import environment_digests
from lamer_jax.config.overrides import flatten
from lamer_jax.distributed import hosts
from lamer_jax.evaluation.held_out import Keep

if TYPE_CHECKING:
    from lamer_jax.storage.tables import Evaluation


class Keeper:
    """Keeps an evaluation's trials, in the file `out` or, with `in_memory`, in `evaluation`.

    With neither it does nothing. After `start`, `keep` is the function that takes each batch.
    """

    evaluation: "Evaluation"

    def __init__(self, out: str | os.PathLike | None = None, in_memory: bool = False) -> None:
        self._out = out
        self._is_wanted = out is not None or in_memory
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

    def finish(self, algorithm: Algorithm, metrics: dict[str, Any]) -> None:
        """Sets `evaluation` from the batches that were kept, and writes it to `out` if given."""
        if self.keep is None:
            return
        from lamer_jax.storage.tables import Evaluation

        settings = flatten(algorithm.config)
        digests = environment_digests(algorithm.environments.members)
        trials = self._table.whole()
        self.evaluation = Evaluation(trials, settings, digests, metrics)
        if self._out is not None:
            self.evaluation.write(self._out)
            if trials["advantage"].null_count == len(trials):
                hosts.say(
                    "The saved trials have no advantages. To compute them, set "
                    "eval.trials_per_task above 1."
                )
