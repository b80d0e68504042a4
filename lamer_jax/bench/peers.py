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
    """Says why a peer cannot do this work."""


def jumanji_sokoban(levels: SokobanLevels) -> Subject:
    """On the same levels and with the same limit on moves. It has no test for dead ends."""
    _require("jumanji", "tree")
    from jumanji.environments.routing import sokoban

    boards = levels.boards
    boxes, players = (boards & ~TARGET == thing for thing in (BOX, PLAYER))
    if levels.shape != (10, 10) or (boxes.sum((1, 2)) != 4).any():
        raise MissingError("Jumanji plays only Sokoban levels of 10x10 cells and 4 boxes.")
    fixed = np.where(boards == WALL, 1, 2 * (boards & TARGET)).astype(np.uint8)
    variable = (3 * players + 4 * boxes).astype(np.uint8)
    places = np.argwhere(players)[:, 1:].astype(np.int32)

    class Levels(sokoban.generator.Generator):  # Its default would download Boxoban.
        def __call__(self, rng_key: Any) -> Any:
            index = jax.random.randint(rng_key, (), 0, len(boards))
            return sokoban.State(
                key=rng_key,
                fixed_grid=jnp.asarray(fixed)[index],
                variable_grid=jnp.asarray(variable)[index],
                agent_location=jnp.asarray(places)[index],
                step_count=jnp.int32(0),
            )

    env = sokoban.Sokoban(generator=Levels(), time_limit=levels.max_moves)

    def step(state: Any, action: jax.Array) -> tuple[Any, jax.Array, Any]:
        state, now = env.step(state, action)
        return state, now.last(), (now.observation.grid, now.reward)

    return Subject(lambda key: env.reset(key)[0], step, levels.num_actions)


def jumanji_minesweeper(game: MineSweeper) -> Subject:
    """It has no flood fill and no opening click."""
    _require("jumanji", "tree")
    from jumanji.environments.logic.minesweeper import Minesweeper, generator

    env = Minesweeper(generator.UniformSamplingGenerator(game.size, game.size, game.mines))

    def step(state: Any, action: jax.Array) -> tuple[Any, jax.Array, Any]:
        row = jax.lax.div(action, jnp.int32(game.size))
        state, now = env.step(state, jnp.stack([row, action - row * game.size]))
        return state, now.last(), (now.observation.board, now.observation.action_mask, now.reward)

    def legal(state: Any) -> jax.Array:
        return state.board.ravel() == -1

    return Subject(lambda key: env.reset(key)[0], step, game.num_actions, legal)


def gym_sokoban_generator(game: Sokoban) -> Callable[[], Any]:
    """Makes one level of any solution length, with the walk's length that its environment uses."""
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
    """The folders of these packages."""
    specs = [importlib.util.find_spec(name) for name in names]
    if not all(spec and spec.origin for spec in specs):
        raise MissingError(f'To compare with {names[0]}: pip install -e ".[bench]"')
    return [Path(str(spec.origin)).parent for spec in specs if spec]
