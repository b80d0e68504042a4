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
    return _jumanji_subject(env, levels.num_actions, lambda action: action, ("grid",))


def jumanji_minesweeper(game: MineSweeper) -> Subject:
    """Returns Jumanji's Minesweeper with the size and the number of mines of `game`.

    Unlike ours, it has no flood fill and no opening click.
    """
    _require("jumanji", "tree")
    from jumanji.environments.logic.minesweeper import Minesweeper, generator

    env = Minesweeper(generator.UniformSamplingGenerator(game.size, game.size, game.mines))

    def row_and_col(action: jax.Array) -> jax.Array:
        row = jax.lax.div(action, jnp.int32(game.size))
        return jnp.stack([row, action - row * game.size])

    def legal(state: Any) -> jax.Array:
        return state.board.ravel() == -1

    return _jumanji_subject(env, game.num_actions, row_and_col, ("board", "action_mask"), legal)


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


def _jumanji_subject(
    env: Any,
    num_actions: int,
    to_action: Callable[[jax.Array], jax.Array],
    fields: tuple[str, ...],
    legal: Callable[[Any], jax.Array] | None = None,
) -> Subject:
    """Adapts a Jumanji environment to the harness.

    Args:
        env: The environment.
        num_actions: How many actions there are.
        to_action: Converts an action's number to what `env.step` takes.
        fields: The parts of an observation that an agent looks at.
        legal: Returns a state's legal actions, if only those are to be played.
    """
    from jumanji.wrappers import AutoResetWrapper

    # The harness vmaps this, which is all that Jumanji's `VmapAutoResetWrapper` does.
    wrapped = AutoResetWrapper(env)

    def seen(timestep: Any) -> tuple:
        return *(getattr(timestep.observation, name) for name in fields), timestep.reward

    def reset(key: jax.Array) -> Any:
        state, _ = env.reset(key)
        return state

    def step(state: Any, action: jax.Array) -> tuple[Any, jax.Array, Any]:
        state, timestep = env.step(state, to_action(action))
        return state, timestep.last(), seen(timestep)

    def step_and_reset(state: Any, action: jax.Array) -> tuple[Any, None, Any]:
        state, timestep = wrapped.step(state, to_action(action))
        return state, None, (*seen(timestep), timestep.last())

    plain = Subject(reset, step, num_actions, legal, flat_sums=True)
    return plain._replace(auto_reset=plain._replace(step=step_and_reset))


def _require(*names: str) -> list[Path]:
    """Returns the folders of these packages. Raises `MissingError` if one is not installed."""
    specs = [importlib.util.find_spec(name) for name in names]
    if not all(spec and spec.origin for spec in specs):
        raise MissingError(f'To compare with {names[0]}, run pip install -e ".[bench]"')
    return [Path(str(spec.origin)).parent for spec in specs if spec]
