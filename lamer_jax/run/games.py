"""From a config to its game. The only part of a run that knows which games there are."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jax

from envs_jax import MineSweeper, Sokoban, SokobanLevels
from envs_jax.sokoban.rules import Rules
from lamer_jax import console
from lamer_jax.config import Config, EnvConfig
from lamer_jax.errors import LamerError
from lamer_jax.run import plugins
from lamer_jax.text.game import TextGame, reworded
from lamer_jax.text.game_dialogue import GameDialogue
from lamer_jax.text.host_dialogue import HostDialogue
from lamer_jax.text.host_game import HostGame
from lamer_jax.text.minesweeper import MineSweeperText
from lamer_jax.text.sokoban import SokobanText
from lamer_jax.text.vocabulary import Vocabulary


def text_game(config: Config) -> TextGame | HostGame:
    """The game that `config.env` names, in the wording that suits the model."""
    text = _with_own_wording(config)
    if texts := config.prompt.wording.model_dump(exclude_none=True):
        text.wording = reworded(text.wording, texts)
    return text


def _with_own_wording(config: Config) -> TextGame | HostGame:
    env = config.env
    if env.name == "custom" and plugins.is_game(env):
        return plugins.game_text(config)
    if env.name not in ("minesweeper", "sokoban"):
        return _host_game(config)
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


def dialogue(
    config: Config, text: TextGame | HostGame, vocabulary: Vocabulary
) -> GameDialogue | HostDialogue:
    if isinstance(text, HostGame):
        return HostDialogue(text, vocabulary, config)
    return GameDialogue(text, vocabulary, config)


def check_data(config: Config, text: TextGame | HostGame) -> None:
    """Reads what only playing needs."""
    if not isinstance(text, HostGame):
        return
    env = config.env
    if env.name == "webshop" and not (env.data or env.products):
        raise LamerError(
            "WebShop needs its files: set env.data to their folder. docs/webshop.md says where to "
            "get them. Or try webshop_tiny, which makes up a catalogue."
        )
    if env.workers and text.entry.startswith("__main__:"):
        raise LamerError(
            f"Worker processes cannot import {text.entry}. Move the class to a module, or set "
            "env.workers to 0."
        )
    if text.symbolic and config.prompt.menu_tokens:
        raise LamerError("A model from scratch is shown no menu. Set prompt.menu_tokens to 0.")
    text.check_held_out(config.eval.split)


def digests(text: TextGame | HostGame) -> dict[str, str]:
    if isinstance(text, HostGame):
        return {"tasks": text.digest(), "splits": text.splits_digest()}
    if isinstance(text.game, SokobanLevels):
        return {"levels": hashlib.sha256(text.game.boards.data).hexdigest()}
    return {}


def notes(config: Config, text: TextGame | HostGame) -> list[str]:
    """What a reader of the run's figures has to know about its tasks."""
    if isinstance(text, HostGame):
        split, made_up = config.eval.split, config.env.products
        counts = f"{len(text.tasks('train')):,} train and {len(text.tasks(split)):,} {split} tasks"
        shop = getattr(text.env, "catalogue", None) if config.env.name == "webshop" else None
        size = f", from {len(shop):,} {'synthetic ' * bool(made_up)}products" if shop else ""
        return [f"{config.env.entry or config.env.name}: {counts}{size}."]
    if config.env.name != "sokoban" or not isinstance(game := text.game, Rules):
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
        if borrowed := game._borrowed(config.eval.split):
            lines.append(
                f"So few levels leave the {config.eval.split} split empty, so it has {borrowed} "
                "that any larger collection would train on. They are held out from this file alone."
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


def _host_game(config: Config) -> HostGame:
    env, symbolic = config.env, config.model.from_scratch
    arguments: dict[str, Any]
    if env.name == "webshop":
        entry = "envs_jax.host.webshop:WebShop"
        arguments = env.model_dump(include={"data", "nouns", "goals", "split_by", "reward"})
        arguments["terse"] = symbolic
        if env.products:
            arguments["data"] = str(_synthetic_catalogue(env.products))
    elif env.name == "alfworld":
        entry = "envs_jax.host.alfworld:ALFWorld"
        arguments = env.model_dump(include={"data", "train_on"})
    else:
        entry, arguments = str(env.entry), json.loads(env.args)
    return HostGame(entry, arguments, config.reply.reasoning, symbolic)


def _synthetic_catalogue(products: int) -> Path:
    from envs_jax.host.webshop import index, write_catalogue

    folder = index.default_cache() / f"synthetic-{products}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            write_catalogue(written := Path(scratch, "new"), products)
            with contextlib.suppress(OSError):  # Another process has been quicker.
                os.rename(written, folder)
    return folder


def _game(env: EnvConfig) -> MineSweeper | Sokoban | SokobanLevels:
    if env.name == "minesweeper":
        return MineSweeper(env.size, env.mines, env.reward)
    if env.levels is not None:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as raised:
            game = SokobanLevels(env.levels, env.reward, env.max_moves, min_size=env.size)
        for warning in raised:
            console.say(f"Warning: {warning.message}")
        return game
    return Sokoban(
        env.size, env.boxes, env.reward, env.max_moves, env.min_solution, env.max_solution
    )
