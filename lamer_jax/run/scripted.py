"""Scripted players on the very tasks of a config's evaluation."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import players
from envs_jax.host import ANY_TEXT
from lamer_jax.config import Config
from lamer_jax.errors import LamerError
from lamer_jax.run import exploration, games
from lamer_jax.run.experiment import eval_tasks_key
from lamer_jax.run.exploration import Attempts
from lamer_jax.text import game_dialogue, host_dialogue
from lamer_jax.text.game import TextGame
from lamer_jax.text.host_game import HostGame
from lamer_jax.text.ids import fingerprint

_PLAYERS = {
    "minesweeper": ("RandomPlayer", "MineAvoider", "PosteriorPlayer"),
    "sokoban": ("RandomPlayer", "OptimalPlayer"),
}
_BATCH = 64  # A player's tables can take megabytes for each trial.

Query = Callable[[str, random.Random], str]


class CannotPlay(LamerError):
    """The game is too large for the player, or gives it nothing to choose from."""


def names(config: Config) -> tuple[str, ...]:
    return _PLAYERS.get(config.env.name, ("RandomPlayer",))


def moves_per_turn(config: Config) -> int:
    return config.env.moves_per_turn if config.env.name == "sokoban" else 1


def player(config: Config, text: TextGame, name: str) -> players.Player:
    _check_name(config, name)
    with _refusal(name):
        return getattr(players, name)(text.game)


def _check_name(config: Config, name: str) -> None:
    if name not in names(config):
        raise LamerError(
            f"{config.env.name} has no player {name!r}. Choose from {', '.join(names(config))}."
        )


@contextlib.contextmanager
def _refusal(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CannotPlay(f"{name} cannot play this game. {error}") from None


def evaluate_player(config: Config, name: str) -> dict[str, Any]:
    """The metrics of `evaluate` that do not concern a language model."""
    _check_name(config, name)
    text = games.text_game(config)
    games.check_data(config, text)
    if isinstance(text, HostGame):
        attempts = play_randomly(config, text, lambda task, rng: rng.choice(task.split() or [""]))
    else:
        with _refusal(name):
            attempts = _play(config, text, player(config, text, name))
    passes = np.logical_or.accumulate(attempts.won, -1).mean(0)
    row: dict[str, Any] = {f"pass@{k}": float(share) for k, share in enumerate(passes, 1)}
    row |= {"trials": config.eval.trials}
    row |= exploration.summarise(attempts, config.eval.trials_per_task)
    return {f"eval/{key}": value for key, value in row.items()}


def play_randomly(config: Config, game: HostGame, query: Query) -> Attempts:
    """Takes each legal action with the same chance. `query` fills in free text from the opening."""
    rng, settings = random.Random(config.seed), config.eval
    numbers = np.arange(settings.trials) // settings.trials_per_task
    keys = np.asarray(host_dialogue.task_keys(eval_tasks_key(config), numbers))
    shape = settings.trials, config.trial.attempts
    record = Attempts(np.zeros(shape, bool), *np.zeros((2, *shape), np.uint32))
    for trial, attempt in np.ndindex(shape):
        if record.won[trial].any():
            continue
        seen = opening = game.env.reset(game.task(settings.split, keys[trial]))
        turns: list[tuple[str, str]] = []
        while len(turns) < config.trial.turns and not seen.done:
            if not seen.actions:
                raise CannotPlay(f"{game.entry} lists no legal actions for a player to draw from.")
            action = rng.choice(seen.actions).replace(ANY_TEXT, query(opening.text, rng))
            turns.append((seen.text, action))
            seen = game.env.step(action)
        record.won[trial, attempt], record.path[trial, attempt] = seen.won, _hash(turns)
        if seen.done and not seen.won:
            record.mistake[trial, attempt] = _hash([turns[-1:], seen.score])
    return record


def _hash(value: Any) -> int:
    return int(fingerprint(np.frombuffer(ascii(value).encode(), np.uint8)))


def _play(config: Config, text: TextGame, player: players.Player) -> Attempts:
    """A player's action is one move, and an attempt has as many as the model's turns can hold."""
    game, settings = text.game, config.eval
    moves = config.trial.turns * moves_per_turn(config)

    def one_move(carry: tuple, key: jax.Array) -> tuple[tuple, tuple]:
        memory, before = carry
        action = player.act(memory, before, key)
        state, _ = game.step(before, action)
        return (player.remember(memory, state), state), (action, ~before.done)

    def one_trial(task_key: jax.Array, number: jax.Array) -> tuple:
        start = game.reset(task_key, settings.split)

        def one_attempt(memory: Any, keys: jax.Array) -> tuple[Any, tuple]:
            (memory, state), actions = jax.lax.scan(one_move, (memory, start), keys)
            return memory, (state.won, game_dialogue.mistake(text, state), *actions)

        key = jax.random.fold_in(jax.random.key(np.uint32(config.seed)), number)
        keys = jax.random.split(key, (config.trial.attempts, moves))
        return jax.lax.scan(one_attempt, player.begin(start), keys)[1]

    @jax.jit
    def one_batch(first: jax.Array) -> tuple:
        numbers = first + jnp.arange(_BATCH)
        tasks = numbers // settings.trials_per_task
        return jax.vmap(one_trial)(game_dialogue.task_keys(eval_tasks_key(config), tasks), numbers)

    batches = jax.device_get([one_batch(first) for first in range(0, settings.trials, _BATCH)])
    won, mistake, actions, moved = (
        np.concatenate(x)[: settings.trials] for x in zip(*batches, strict=True)
    )
    played = won.cumsum(-1) == won  # A trial ends at its first win.
    return Attempts(won & played, exploration.path(actions, moved) * played, mistake * played)
