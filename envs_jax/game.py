"""What every game offers."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar, cast

import jax

from envs_jax.splits import Split

Reward = Literal["sparse", "shaped"]
Method = TypeVar("Method", bound=Callable[..., Any])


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
        """Returns bool[num_actions]: the actions that change the board, if the game is not over."""


class MarkedGame(Game, Protocol):
    """A game whose observation is integers, with at most two axes. A language model can play it."""

    @property
    def marks(self) -> Sequence[str]:
        """A word for each value that an observed cell can have."""


class BoardGame(MarkedGame, Protocol):
    """A game whose observation is int8[rows, cols], and which can be drawn."""

    def render_text(self, state: Any) -> str:
        """The board, a line for each row. Not for use under `jit`."""

    def render_image(self, state: Any) -> jax.Array:
        """uint8[height, width, 3]: the board in RGB."""


def compiled(method: Method) -> Method:
    """Jits a method of a game. Called bare, as in a notebook, its loops would compile each time."""
    static = [name for name in ("self", "split") if name in inspect.signature(method).parameters]
    return cast(Method, jax.jit(method, static_argnames=static, inline=True))


def check_reward(reward: str) -> None:
    if reward not in ("sparse", "shaped"):
        raise ValueError(f"Unknown reward {reward!r}. Choose sparse or shaped.")
