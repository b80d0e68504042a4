"""Who plays an evaluation. Every player produces `Trials`, and `held_out` scores them all alike.

`ModelPlayer` is our own sampler. `policy.py` has a served model or a function, and `scripted.py` a
script. A person's trial in `lamer play` is recorded as a policy's is, by `rollout/stepwise.py`.
"""

from typing import Protocol

import jax

from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.distributed import hosts
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.progress import MemoryOverride
from lamer_jax.rollout.trials import Trials
from lamer_jax.runtime import out_of_memory
from lamer_jax.text.writer import Attempt


class Player(Protocol):
    """Plays the batches of an evaluation."""

    def play(
        self, env: BoundEnvironment, step: int, first: int, overrides: MemoryOverride | None
    ) -> tuple[Trials, Attempt | None]:
        """Returns up to [env.eval_batch, 1, steps] on the host, from the trial number `first` on.

        With `overrides`, which are the attempts to remember, it also returns each trial's own.
        """


class ModelPlayer:
    """The model, through the compiled rollout. `key` is the run's root key."""

    def __init__(self, params: Decoder, key: jax.Array) -> None:
        self._params, self._key = params, key

    def play(
        self, env: BoundEnvironment, step: int, first: int, overrides: MemoryOverride | None
    ) -> tuple[Trials, Attempt | None]:
        for retry in out_of_memory.retries(env, evaluates=True):
            with retry:
                played = env.play_evaluation(self._params, self._key, step, first, overrides)
                played = hosts.fetch(played)
        return played


def show_failures(causes: list[str]) -> None:
    """Says why trials have failed, where there is no workdir to write that to."""
    hosts.say("\n\n".join(causes))
