"""The sizes of a rollout's arrays. They decide its speed and memory, and not its results."""

from typing import NamedTuple

# Between replies an accelerator waits for the host several times, and reads all weights for a
# prefill however short. So it decodes until one lane in this many has replied.
_LANES_FOR_EACH_REPLY = 16


class RolloutSizes(NamedTuple):
    """The keys of `rollout`, with a number in place of each `auto`."""

    lanes: int
    prefill_lanes: int
    prefill_tokens: int

    def __str__(self) -> str:
        return (
            f"{self.lanes} lane(s), prefill in {self.prefill_lanes} x {self.prefill_tokens} tokens"
        )


def replies_awaited(platform: str, lanes: int) -> int:
    """Returns how many replies have to end before decoding pauses for the next prompts."""
    return 1 if platform == "cpu" else max(lanes // _LANES_FOR_EACH_REPLY, 1)
