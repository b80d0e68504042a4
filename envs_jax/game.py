"""What every game offers."""

from typing import Any, Literal, Protocol

import jax

Split = Literal["train", "validation", "test"]


class Game(Protocol):
    """An immutable set of rules. Its methods are pure and unbatched: `jit` and `vmap` them.

    A state is a pytree with the boolean scalars `done` and `won`. Stepping a finished game
    changes nothing and pays 0.
    """

    @property
    def num_actions(self) -> int:
        """Actions are the integers below this."""

    def reset(self, key: jax.Array, split: Split = "train") -> Any:
        """Returns the start of a random task of that split."""

    def step(self, state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
        """Returns the next state and the reward."""

    def observe(self, state: Any) -> jax.Array:
        """Returns what the player sees."""

    def legal_actions(self, state: Any) -> jax.Array:
        """Returns bool[num_actions]: the actions that change something."""
