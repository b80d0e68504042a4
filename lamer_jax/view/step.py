"""One step of a trial, in words."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of a trial, which is a turn or a reflection."""

    attempt: int  # from 1; for a reflection, the attempt that it looks back on
    turn: int | None  # from 1; None for a reflection
    prompt: str
    reply: str
    valid: bool
    reward: float
    won: bool
    advantage: float | None  # None outside training
    before: str  # the board or page; empty for a reflection
    after: str
    # These are None in the trials that version 0.1.0 has logged.
    action: str | None = None  # as it was parsed; empty for a reflection or an invalid reply
    # The next two cover the whole reply, in nats, if our sampler drew it. Comparisons ignore
    # them, because their rounding varies with the batch.
    log_prob: float | None = dataclasses.field(default=None, compare=False)
    entropy: float | None = dataclasses.field(default=None, compare=False)
    step_return: float | None = None  # G, without the penalty for an invalid reply
    later_return: float | None = None  # the part of G that came from later attempts
    done: bool | None = None  # the game itself has ended with this turn

    @property
    def title(self) -> str:
        """A heading with the step's place in the trial and, for a turn, its reward."""
        if self.turn is None:
            return f"Reflection after attempt {self.attempt}"
        return f"Attempt {self.attempt}, turn {self.turn}: reward {self.reward:g}"
