"""The protocols that games implement, and helpers that the built-in games share."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar, cast

import jax

from envs_jax.splits import Split

Reward = Literal["sparse", "shaped"]
Method = TypeVar("Method", bound=Callable[..., Any])


class Game(Protocol):
    """The protocol of a game in JAX, which is an immutable set of rules.

    The methods are pure and unbatched, so you can apply `jit` and `vmap` to them. A state is a
    pytree with the boolean scalars `done` and `won`. A step in a finished game changes nothing, and
    its reward is 0.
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
    """A `Game` that a language model can play, because its observations can be written in words.

    An observation is an array of integers with at most two axes.
    """

    @property
    def marks(self) -> Sequence[str]:
        """The words that stand for an observation's values. The value i is written `marks[i]`."""


class BoardGame(MarkedGame, Protocol):
    """A `MarkedGame` whose observation is a board, int8[rows, cols], and which can be drawn."""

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
