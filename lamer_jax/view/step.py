"""One step of a trial, in words."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of a `Transcript`, which is a turn or a reflection.

    The fields from `action` on are None in trials that version 0.1.0 has logged.

    Attributes:
        attempt: The attempt's number, from 1. A reflection belongs to the attempt that it reviews.
        turn: The turn's number within its attempt, from 1, or None for a reflection.
        prompt: The text that the agent was shown.
        reply: The text that the agent wrote.
        valid: Whether the reply held a well-formed action or remark.
        reward: The step's reward.
        won: Whether this turn won the attempt.
        advantage: The step's advantage, or None outside training.
        before: The board or page before the turn. It is empty for a reflection.
        after: The board or page after the turn.
        action: The parsed action. It is empty for a reflection or an invalid reply.
        log_prob: The whole reply's log-probability, or None if our sampler did not draw the reply.
        entropy: The whole reply's entropy in nats, or None in the same case.
        step_return: The return G, without the penalty for an invalid reply.
        later_return: The part of G that came from later attempts.
        done: Whether the game itself ended with this turn.
    """

    attempt: int
    turn: int | None
    prompt: str
    reply: str
    valid: bool
    reward: float
    won: bool
    advantage: float | None
    before: str
    after: str
    action: str | None = None
    # Comparisons ignore the next two fields, because their rounding varies with the batch.
    log_prob: float | None = dataclasses.field(default=None, compare=False)
    entropy: float | None = dataclasses.field(default=None, compare=False)
    step_return: float | None = None
    later_return: float | None = None
    done: bool | None = None

    @property
    def title(self) -> str:
        """A heading with the step's place in the trial and, for a turn, its reward."""
        if self.turn is None:
            return f"Reflection after attempt {self.attempt}"
        return f"Attempt {self.attempt}, turn {self.turn}: reward {self.reward:g}"
