"""What a run does about trials whose environment has raised, hung or died."""

from lamer_jax.config import EnvConfig
from lamer_jax.distributed import hosts
from lamer_jax.errors import Halt, printable


class RepeatedFailures(Halt):
    """So many trials of one batch have failed that the run stops."""


class NoScore(Halt):
    """Some trials of an evaluation could not be played. The rest would give a wrong score."""

    def __init__(self, failed: int, trials: int) -> None:
        super().__init__(
            f"{failed} of the evaluation's {trials} trials could not be played, even when they "
            "were tried again, so there is no score. Fix the cause that is reported above, or "
            "raise env.timeout, and run the same command."
        )
        self.failed, self.trials = failed, trials


def check(causes: list[str], env: EnvConfig, everything: bool) -> None:
    """Takes the causes of one batch's failures, and whether no trial at all is left."""
    if len(causes) >= env.max_failures or everything:
        mend = (
            "env.timeout" if len(causes) < env.max_failures else "env.timeout or env.max_failures"
        )
        raise RepeatedFailures(
            f"The environment failed in {len(causes)} trials of one batch, most recently with: "
            f"{gist(causes[-1])} Mend it, or raise {mend}."
        )


def show(causes: list[str]) -> None:
    """A `report` for when there is no workdir to write to."""
    hosts.say("\n\n".join(causes))


def gist(cause: str) -> str:
    """The last line of a traceback."""
    return printable(cause.splitlines()[-1][:300]).rstrip(".") + "."
