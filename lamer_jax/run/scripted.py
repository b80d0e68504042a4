"""Scripted players on the very tasks of a config's evaluation."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import players
from envs_jax.host import ANY_TEXT, Observation
from envs_jax.host.pool import Pool
from envs_jax.host.serving import Request
from lamer_jax import console
from lamer_jax.config import Config
from lamer_jax.errors import LamerError
from lamer_jax.rollout import scripted
from lamer_jax.rollout.progress import endings
from lamer_jax.run import exploration, failures, games
from lamer_jax.run.exploration import Attempts
from lamer_jax.run.seeds import eval_tasks_key
from lamer_jax.run.tasks import Tasks
from lamer_jax.text import game_dialogue, host_dialogue
from lamer_jax.text.bridge import check_opening
from lamer_jax.text.game import TextGame
from lamer_jax.text.host_game import HostGame
from lamer_jax.text.ids import fingerprint
from lamer_jax.view.caveats import caveats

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
    return scores(config, name).metrics


def scores(config: Config, name: str) -> exploration.Scores:
    _check_name(config, name)
    text = games.text_game(config)
    games.check_data(config, text)
    for note in games.notes(config, text):
        console.say(note)
    if isinstance(text, HostGame):
        attempts = play_randomly(config, text, lambda task, rng: rng.choice(task.split() or [""]))
    else:
        with _refusal(name):
            attempts = _play(config, text, player(config, text, name))
    played = attempts.path[:, 0] != 0
    passes = np.logical_or.accumulate(attempts.won[played], -1).mean(0)
    row: dict[str, Any] = {f"pass@{k}": float(share) for k, share in enumerate(passes, 1)}
    row["trials"] = int(played.sum())
    row |= {"failed_trials": int((~played).sum())} if isinstance(text, HostGame) else {}
    found = exploration.scores(row, attempts, Tasks(config, text).evaluated, config.eval)
    for caveat in caveats(found.metrics):
        console.say(caveat)
    return found


def play_randomly(config: Config, game: HostGame, query: Query) -> Attempts:
    """Takes each legal action with the same chance. `query` fills in free text from the opening."""
    rng, settings, env = random.Random(config.seed), config.eval, config.env
    numbers = np.arange(settings.trials) // settings.trials_per_task
    keys = np.asarray(host_dialogue.task_keys(eval_tasks_key(config), numbers))
    shape = settings.trials, config.trial.attempts
    record = Attempts(np.zeros(shape, bool), *np.zeros((2, *shape), np.uint32))
    batch, causes = max(config.train.trials, config.rollout.lanes), list[str]()

    def observe(task: int, actions: list[str], opening: str | None) -> Observation | None:
        """None if the environment has failed."""

        def failed(request: Request, cause: str) -> bool:
            causes.append(request.failure(cause))
            return False

        (seen,) = pool.play([request := Request(0, task, list(actions))], failed)
        try:
            if seen is not None and not actions:
                check_opening(seen, opening)
        except ValueError as error:
            failed(request, str(error))
            return None
        return seen

    def play(trial: int, task: int) -> bool:
        """Returns whether the environment has held up."""
        opening = None
        for attempt in range(config.trial.attempts):
            seen, turns, ended = observe(task, [], opening), list[tuple[str, str]](), False
            opening = seen.text if seen else ""
            while seen and not ended:
                if not seen.actions:
                    raise CannotPlay(f"{game.entry} lists no legal actions for a player to take.")
                action = rng.choice(seen.actions).replace(ANY_TEXT, query(opening, rng))
                turns.append((seen.text, action.strip()))
                if seen := observe(task, [action for _, action in turns], opening):
                    place = attempt, len(turns) - 1
                    ended, over = endings(config.trial, *place, seen.done, seen.won)
            if seen is None:
                return False
            record.won[trial, attempt], record.path[trial, attempt] = seen.won, _hash(turns)
            if seen.done and not seen.won:
                record.mistake[trial, attempt] = _hash([turns[-1:], seen.score])
            if over:
                break
        return True

    with contextlib.closing(
        Pool(game.entry, game.arguments, min(env.workers, 1), env.timeout)
    ) as pool:
        for trial, key in enumerate(keys):
            if trial % batch == 0:
                causes.clear()
            if not play(trial, game.task(settings.split, key)):
                for field in record:
                    field[trial] = 0
                failures.show(causes[-1:])
                last = trial + 1 == settings.trials
                failures.check(causes, env, everything=last and not record.path.any())
    return record


def _hash(value: Any) -> int:
    return int(fingerprint(np.frombuffer(ascii(value).encode(), np.uint8)))


def _play(config: Config, text: TextGame, player: players.Player) -> Attempts:
    settings, rules, moves = config.eval, config.trial, moves_per_turn(config)

    def one_trial(task_key: jax.Array, number: jax.Array) -> tuple:
        key = jax.random.fold_in(jax.random.key(np.uint32(config.seed)), number)
        keys = jax.random.split(key, (rules.attempts, rules.turns, moves))
        start = text.game.reset(task_key, settings.split)
        end, actions, live = scripted.trial(text, rules, player, start, keys)
        mistakes = jax.vmap(lambda state: game_dialogue.mistake(text, state))(end)
        return end.won, mistakes * live[:, 0], actions, live

    @jax.jit
    def one_batch(first: jax.Array) -> tuple:
        numbers = first + jnp.arange(_BATCH)
        tasks = numbers // settings.trials_per_task
        return jax.vmap(one_trial)(game_dialogue.task_keys(eval_tasks_key(config), tasks), numbers)

    batches = jax.device_get([one_batch(first) for first in range(0, settings.trials, _BATCH)])
    won, mistake, actions, live = (
        np.concatenate(x)[: settings.trials] for x in zip(*batches, strict=True)
    )
    return Attempts(won, exploration.path(actions, live), mistake)
