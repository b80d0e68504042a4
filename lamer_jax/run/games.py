"""From a config to its game. The only part of a run that knows which games there are."""

import functools

import jax

from envs_jax import Game, MineSweeper, Sokoban, SokobanLevels
from envs_jax.sokoban.rules import Rules
from lamer_jax.config import Config, EnvConfig
from lamer_jax.errors import LamerError
from lamer_jax.text.game import TextGame
from lamer_jax.text.minesweeper import MineSweeperText
from lamer_jax.text.sokoban import SokobanText


def text_game(config: Config) -> TextGame:
    """The game that `config.env` names, in the wording that suits the model."""
    env = config.env
    try:
        game = _game(env)
        for split in ("train", config.eval.split):  # Tracing finds a split with no tasks.
            jax.eval_shape(functools.partial(game.reset, split=split), jax.random.key(0))
    except ValueError as error:
        raise LamerError(f"In {'env.levels' if env.levels else 'env'}: {error}") from None
    style = config.trial.turns, config.reply.reasoning, config.model.from_scratch
    if isinstance(game, MineSweeper):
        return MineSweeperText(game, *style)
    return SokobanText(game, env.moves_per_turn, *style)


def notes(config: Config, game: Game) -> list[str]:
    """What a reader of the run's figures has to know about its tasks."""
    if not isinstance(game, Rules):
        return []
    env, lines = config.env, []
    moves = min(env.max_moves, config.trial.turns * env.moves_per_turn)
    if isinstance(game, SokobanLevels):
        train, validation, test = (len(game.indices(s)) for s in ("train", "validation", "test"))
        lines.append(
            f"{env.levels}: {len(game):,} level(s) on {game.shape[0]}x{game.shape[1]} cells; "
            f"{train:,} train, {validation:,} validation, {test:,} test. An attempt has at most "
            f"{moves} moves (trial.turns, env.moves_per_turn, env.max_moves)."
        )
    elif moves < env.max_solution:
        lines.append(
            f"An attempt has at most {moves} moves, so levels that need up to "
            f"{env.max_solution} (env.max_solution) cannot all be won."
        )
    if not game.exact:
        lines.append(
            "These levels are too large for the exact dead-end test. An attempt ends at a "
            "cornered or frozen box, and goes on at other dead ends."
        )
    return lines


def _game(env: EnvConfig) -> MineSweeper | Sokoban | SokobanLevels:
    if env.name == "minesweeper":
        return MineSweeper(env.size, env.mines, env.reward)
    if env.levels is not None:
        return SokobanLevels(env.levels, env.reward, env.max_moves, min_size=env.size)
    return Sokoban(
        env.size, env.boxes, env.reward, env.max_moves, env.min_solution, env.max_solution
    )
