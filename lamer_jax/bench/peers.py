"""Other libraries' games, set up for the same work as ours. None of them downloads anything."""

import importlib.util
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import MineSweeper, Sokoban, SokobanLevels
from envs_jax.sokoban import BOX, PLAYER, TARGET, WALL
from lamer_jax.bench.harness import Subject


class MissingError(Exception):
    """A peer cannot do this work. The message says why."""


def jumanji_sokoban(levels: SokobanLevels) -> Subject:
    """Returns Jumanji's Sokoban on the same levels, with the same limit on moves.

    Unlike ours, it has no test for dead ends.
    """
    _require("jumanji", "tree")
    from jumanji.environments.routing import sokoban

    boards = levels.boards
    occupants = boards & ~TARGET
    boxes = occupants == BOX
    players = occupants == PLAYER
    if levels.shape != (10, 10) or (boxes.sum((1, 2)) != 4).any():
        raise MissingError("Jumanji plays only Sokoban levels of 10x10 cells and 4 boxes.")
    # Jumanji's codes are 1 for a wall, 2 for a target, 3 for the player and 4 for a box.
    fixed = np.where(boards == WALL, 1, 2 * (boards & TARGET)).astype(np.uint8)
    variable = (3 * players + 4 * boxes).astype(np.uint8)
    player_cells = np.argwhere(players)[:, 1:].astype(np.int32)

    class Levels(sokoban.generator.Generator):  # Its default would download Boxoban.
        def __call__(self, rng_key: Any) -> Any:
            index = jax.random.randint(rng_key, (), 0, len(boards))
            return sokoban.State(
                key=rng_key,
                fixed_grid=jnp.asarray(fixed)[index],
                variable_grid=jnp.asarray(variable)[index],
                agent_location=jnp.asarray(player_cells)[index],
                step_count=jnp.int32(0),
            )

    env = sokoban.Sokoban(generator=Levels(), time_limit=levels.max_moves)

    def step(state: Any, action: jax.Array) -> tuple[Any, jax.Array, Any]:
        state, timestep = env.step(state, action)
        return state, timestep.last(), (timestep.observation.grid, timestep.reward)

    return Subject(lambda key: env.reset(key)[0], step, levels.num_actions)


def jumanji_minesweeper(game: MineSweeper) -> Subject:
    """Returns Jumanji's Minesweeper with the size and the number of mines of `game`.

    Unlike ours, it has no flood fill and no opening click.
    """
    _require("jumanji", "tree")
    from jumanji.environments.logic.minesweeper import Minesweeper, generator

    env = Minesweeper(generator.UniformSamplingGenerator(game.size, game.size, game.mines))

    def step(state: Any, action: jax.Array) -> tuple[Any, jax.Array, Any]:
        row = jax.lax.div(action, jnp.int32(game.size))
        state, timestep = env.step(state, jnp.stack([row, action - row * game.size]))
        seen = timestep.observation.board, timestep.observation.action_mask, timestep.reward
        return state, timestep.last(), seen

    def legal(state: Any) -> jax.Array:
        return state.board.ravel() == -1

    return Subject(lambda key: env.reset(key)[0], step, game.num_actions, legal)


def gym_sokoban_generator(game: Sokoban) -> Callable[[], Any]:
    """Returns a function that makes one level of `game`'s size with gym-sokoban's generator.

    A level may have any solution length. The generator's walk is as long as in gym-sokoban's own
    environment.
    """
    (package,) = _require("gym_sokoban")
    # Importing the package would load Gym and `pkg_resources`, which the generator does not need.
    spec = importlib.util.spec_from_file_location("room_utils", package / "envs" / "room_utils.py")
    assert spec is not None and spec.loader is not None
    rooms = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(rooms)
    random.seed(0)
    np.random.seed(0)

    def generate() -> Any:
        while True:
            try:
                steps = int(1.7 * sum(game.shape))
                return rooms.generate_room(game.shape, num_steps=steps, num_boxes=game.boxes)
            except (RuntimeError, RuntimeWarning):  # Its environment tries again too.
                pass

    return generate


def _require(*names: str) -> list[Path]:
    """Returns the folders of these packages. Raises `MissingError` if one is not installed."""
    specs = [importlib.util.find_spec(name) for name in names]
    if not all(spec and spec.origin for spec in specs):
        raise MissingError(f'To compare with {names[0]}: pip install -e ".[bench]"')
    return [Path(str(spec.origin)).parent for spec in specs if spec]
