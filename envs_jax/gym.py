"""A game as a Gymnasium environment. Needs the extra `gym`."""

import functools
from typing import Any

import jax
import numpy as np

from envs_jax.game import BoardGame
from envs_jax.splits import Split

try:
    import gymnasium
except ImportError as error:
    raise ImportError('envs_jax.gym needs Gymnasium: pip install -e ".[gym]"') from error

__all__ = ["GymEnv"]


class GymEnv(gymnasium.Env):
    """A Gymnasium environment that steps one JAX game from Python.

    `info` holds `action_mask` and `won`. An episode is truncated if it ends at the limit on moves,
    and terminated if it ends in any other way.
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self, game: BoardGame, split: Split = "train", render_mode: str | None = None
    ) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"Unknown render_mode {render_mode!r}. Choose ansi or rgb_array.")
        if render_mode == "rgb_array" and not hasattr(game, "render_image"):
            raise ValueError(
                f"{type(game).__name__} has no render_image method. Set render_mode to ansi."
            )
        self.game = game
        self.render_mode = render_mode
        self._state: Any = None

        def outputs(state: Any, reward: Any) -> tuple[Any, tuple]:
            ended = state.done, state.won, getattr(state, "timed_out", False)
            return state, (game.observe(state), game.legal_actions(state), reward, *ended)

        reset = functools.partial(game.reset, split=split)
        self._reset = jax.jit(lambda seed: outputs(reset(jax.random.key(seed)), 0.0))
        self._step = jax.jit(lambda state, action: outputs(*game.step(state, action)))
        _, (board, *_) = self._reset.eval_shape(np.uint32(0))
        self.observation_space = gymnasium.spaces.Box(0, len(game.marks) - 1, board.shape, np.int8)
        self.action_space = gymnasium.spaces.Discrete(game.num_actions)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Draws a task of the environment's split, and returns the observation and `info`."""
        super().reset(seed=seed)
        self._state, outputs = self._reset(self.np_random.integers(2**32, dtype=np.uint32))
        observation, *_, info = _on_host(*outputs)
        return observation, info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Returns the observation, the reward, terminated, truncated and `info`."""
        self._state, outputs = self._step(self._current_state(), np.int32(action))
        return _on_host(*outputs)

    def render(self) -> Any:
        """Returns the board as text or as pixels, by `render_mode`, or None if no mode is set."""
        if self.render_mode == "rgb_array":
            return np.array(self.game.render_image(self._current_state()))
        return self.game.render_text(self._current_state()) if self.render_mode else None

    def _current_state(self) -> Any:
        """Returns the game's state, or raises `ResetNeeded` before the first reset."""
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset() first.")
        return self._state


def _on_host(
    observation: Any, legal: Any, reward: Any, done: Any, won: Any, timed_out: Any
) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
    """Converts the arrays of one step to the five values that Gymnasium's `step` returns."""
    info = {"action_mask": np.array(legal, np.int8), "won": bool(won)}
    truncated = bool(timed_out)
    return np.array(observation), float(reward), bool(done) and not truncated, truncated, info
