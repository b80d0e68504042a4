"""One step of a trial, in words."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Step:
    """A turn or a reflection."""

    attempt: int  # from 1; of a reflection, the one that it looks back on
    turn: int | None  # from 1; None for a reflection
    prompt: str
    reply: str
    valid: bool
    reward: float
    won: bool
    advantage: float | None  # None outside training
    before: str  # the board or page; empty for a reflection
    after: str

    @property
    def title(self) -> str:
        if self.turn is None:
            return f"Reflection after attempt {self.attempt}"
        return f"Attempt {self.attempt}, turn {self.turn}: reward {self.reward:g}"
