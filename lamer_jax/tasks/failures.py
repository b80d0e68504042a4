"""What a run does about trials whose environment has raised, hung or died."""

from lamer_jax.errors import Halt, printable

_MAX_GIST_CHARACTERS = 300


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
        self.failed = failed
        self.trials = trials


def check(causes: list[str], max_failures: int, everything: bool) -> None:
    """Raises an error if a batch has `env.max_failures` failures, or if `everything` has failed.

    `causes` describes each failed trial, the latest last.
    """
    if len(causes) >= max_failures or everything:
        keys = "env.timeout" if len(causes) < max_failures else "env.timeout or env.max_failures"
        raise RepeatedFailures(
            f"The environment failed in {len(causes)} trials of one batch. The last error was: "
            f"{gist(causes[-1])} Fix the environment, or raise {keys}."
        )


def gist(cause: str) -> str:
    """Returns the last line of a traceback, as a short printable sentence."""
    last_line = cause.splitlines()[-1]
    return printable(last_line[:_MAX_GIST_CHARACTERS]).rstrip(".") + "."
