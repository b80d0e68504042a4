"""Scripted players, which serve as baselines for learned ones."""

import dataclasses
import functools
import itertools
import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.game import Game
from envs_jax.minesweeper import CLOSED, MINE, MineSweeper
from envs_jax.sokoban import Sokoban, SokobanLevels
from envs_jax.splits import Split

__all__ = ["MineAvoider", "OptimalPlayer", "Player", "PosteriorPlayer", "RandomPlayer", "pass_at_k"]

_MAX_TABLE = 2**27  # the most entries, layouts x cells, in the table of `PosteriorPlayer`


class Player(Protocol):
    """The protocol of a scripted policy for a JAX game.

    The methods are pure and unbatched, like those of a game. The player's memory is a pytree that
    lasts for a whole trial.
    """

    @property
    def game(self) -> Game:
        """The game that this player plays."""

    def begin(self, state: Any) -> Any:
        """Returns the memory at the start of a task."""

    def act(self, memory: Any, state: Any, key: jax.Array) -> jax.Array:
        """Returns the next action, an integer scalar."""

    def remember(self, memory: Any, state: Any) -> Any:
        """Returns the memory after an action has led to `state`."""


@dataclasses.dataclass(frozen=True)
class RandomPlayer:
    """A player for any game that chooses uniformly among the legal actions.

    With `legal_only=False`, it chooses among all actions.
    """

    game: Game
    legal_only: bool = True

    def begin(self, state: Any) -> None:
        """Returns None, because this player has no memory."""
        return None

    def act(self, memory: None, state: Any, key: jax.Array) -> jax.Array:
        """Returns a random action."""
        return _best_action(key, self.game.legal_actions(state) | (not self.legal_only))

    def remember(self, memory: None, state: Any) -> None:
        """Returns None, because this player has no memory."""
        return None


@dataclasses.dataclass(frozen=True)
class OptimalPlayer:
    """A Sokoban player that follows a shortest solution. The game must be `exact`."""

    game: Sokoban | SokobanLevels

    def begin(self, state: Any) -> jax.Array:
        """Returns a shortest solution as the memory, int[max_moves], indexed by `state.moves`."""
        return jnp.roll(self.game.solve(state)[0], state.moves)

    def act(self, memory: jax.Array, state: Any, key: jax.Array) -> jax.Array:
        """Returns the solution's next move."""
        return memory.at[state.moves].get(mode="clip")

    def remember(self, memory: jax.Array, state: Any) -> jax.Array:
        """Returns the solution unchanged."""
        return memory


@dataclasses.dataclass(frozen=True)
class MineAvoider:
    """A MineSweeper player that opens a random closed cell, but never a mine that it has hit.

    It remembers every cell that it has seen in the trial.
    """

    game: MineSweeper

    def begin(self, state: Any) -> jax.Array:
        """Returns the first observation as the memory, int8[cells]."""
        return self.game.observe(state).ravel()

    def act(self, memory: jax.Array, state: Any, key: jax.Array) -> jax.Array:
        """Returns a random closed cell that is not a known mine."""
        return _best_action(key, self.game.legal_actions(state), memory != MINE)

    def remember(self, memory: jax.Array, state: Any) -> jax.Array:
        """Returns the memory, int8[cells], with the cells that are open in `state` added."""
        seen = self.game.observe(state).ravel()
        return jnp.where(seen == CLOSED, memory, seen)


@dataclasses.dataclass(frozen=True)
class PosteriorPlayer(MineAvoider):
    """A MineSweeper player that opens the cell that is least likely to hold a mine.

    It counts all layouts that agree with what it has seen. Among equally safe cells, it chooses the
    one that is most likely to open its neighbours too.
    """

    def __post_init__(self) -> None:
        game = self.game
        layouts = math.comb(game.num_actions, game.mines)
        if layouts * game.num_actions > _MAX_TABLE:
            raise ValueError(
                f"A {game.size}x{game.size} board with {game.mines} mines has too many layouts to "
                f"list ({layouts:,}). Use a smaller board or fewer mines, or use the player "
                "MineAvoider."
            )

    def act(self, memory: jax.Array, state: Any, key: jax.Array) -> jax.Array:
        """Returns the closed cell that is least likely to hold a mine."""
        boards = jnp.asarray(_every_board(self.game.size, self.game.mines))
        possible = ((boards == memory) | (memory == CLOSED)).all(-1)
        # Sums of ones, below 2^24, are exact in float32.
        mine_counts = jnp.float32(possible) @ jnp.float32(boards == MINE)
        empty_counts = jnp.float32(possible) @ jnp.float32(boards == 0)
        return _best_action(key, self.game.legal_actions(state), -mine_counts, empty_counts)


def pass_at_k(
    player: Player,
    key: jax.Array,
    *,
    steps: int,
    attempts: int = 3,
    trials: int = 1024,
    split: Split = "test",
) -> np.ndarray:
    """Returns float[attempts]: the share of trials that are won within 1, 2, ... attempts.

    Each trial draws a task of `split`, and each attempt takes up to `steps` actions.
    """
    game = player.game

    def one_step(carry: tuple[Any, Any], key: jax.Array) -> tuple[tuple[Any, Any], None]:
        memory, before = carry
        state, _ = game.step(before, player.act(memory, before, key))
        after = (player.remember(memory, state), state)
        over = before.done | before.won
        # A user's game may go on when it is stepped after its end.
        return jax.tree.map(lambda old, new: jnp.where(over, old, new), carry, after), None

    def one_trial(key: jax.Array) -> jax.Array:
        task_key, play_key = jax.random.split(key)
        start = game.reset(task_key, split)

        def one_attempt(memory: Any, keys: jax.Array) -> tuple[Any, jax.Array]:
            (memory, state), _ = jax.lax.scan(one_step, (memory, start), keys)
            return memory, state.won

        keys = jax.random.split(play_key, (attempts, steps))
        _, won = jax.lax.scan(one_attempt, player.begin(start), keys)
        return won

    play = jax.jit(jax.vmap(one_trial))
    batch_size = min(trials, 64)  # A player's tables can take megabytes for each trial.
    num_batches = (trials + batch_size - 1) // batch_size
    keys = jax.random.split(key, (num_batches, batch_size))
    won = np.concatenate([play(batch_keys) for batch_keys in keys])[:trials]
    return np.logical_or.accumulate(won, axis=1).mean(0)


def _best_action(key: jax.Array, *scores: jax.Array) -> jax.Array:
    """Returns the action with the highest first score. Each score is an array [actions].

    Ties are broken by the later scores in turn, and finally at random.
    """
    tied = jnp.ones(len(scores[0]), bool)
    for score in (*scores, jax.random.uniform(key, tied.shape)):
        score = jnp.where(tied, jnp.float32(score), -jnp.inf)
        tied = score == score.max()
    return jnp.argmax(tied)


@functools.cache
def _every_board(size: int, mines: int) -> np.ndarray:
    """Returns int8[layouts, cells]: every layout of mines, with all its cells open."""
    row, col = np.divmod(np.arange(size * size), size)
    near = (abs(row - row[:, None]) <= 1) & (abs(col - col[:, None]) <= 1)
    layouts = np.fromiter(itertools.combinations(range(size * size), mines), (np.int16, (mines,)))
    boards = np.zeros((len(layouts), size * size), np.int8)
    for cells in layouts.T:
        boards += near[cells]
    np.put_along_axis(boards, layouts, MINE, axis=1)
    return boards
