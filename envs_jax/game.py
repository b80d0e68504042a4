"""The protocols that games implement, and helpers that the built-in games share."""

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
        """The number of actions. An action is an integer from 0 to `num_actions - 1`."""

    def reset(self, key: jax.Array, split: Split = "train") -> Any:
        """Returns the first state of a random task of `split`."""

    def step(self, state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
        """Returns the next state and the scalar reward for a scalar `action`."""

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
        """Returns the board as text, with a line for each row. It cannot run under `jit`."""

    def render_image(self, state: Any) -> jax.Array:
        """Returns the board as an RGB image, uint8[height, width, 3]."""


def compiled(method: Method) -> Method:
    """Jits a method of a game, with `self` and `split` as static arguments.

    Otherwise a method that is called outside `jit`, as in a notebook, would compile its loops on
    every call.
    """
    static = [name for name in ("self", "split") if name in inspect.signature(method).parameters]
    return cast(Method, jax.jit(method, static_argnames=static, inline=True))


def check_reward(reward: str) -> None:
    """Raises a `ValueError` unless `reward` is "sparse" or "shaped"."""
    if reward not in ("sparse", "shaped"):
        raise ValueError(f"Unknown reward {reward!r}. Choose sparse or shaped.")
