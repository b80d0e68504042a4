"""Checks a JAX game that brings no wording of its own, such as a user's, and words it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import Split
from envs_jax.entries import find
from envs_jax.players import RandomPlayer
from lamer_jax import console
from lamer_jax.config import EnvConfig, HostConfig
from lamer_jax.errors import LamerError, blamed
from lamer_jax.tasks.environment import Style
from lamer_jax.tasks.plugins import GAME_MEMBERS
from lamer_jax.text.custom import CustomText, is_key

_SAMPLED_TASKS = 256  # tasks of each split that are played at random


def checked_text(
    entry: str, arguments: dict[str, Any], env: EnvConfig, style: Style
) -> tuple[CustomText, float | None]:
    """Builds and checks the game that `entry` names.

    Returns the game in words, and the most that a won attempt has earned in random play. That
    reward is None if no attempt has won.
    """
    for key, field in HostConfig.model_fields.items():
        if key != "name" and env.get(key) != field.default:
            raise LamerError(f"env.{key} has no effect on a game in JAX. Remove it.")
    with blamed(entry):
        game = find(entry)(**arguments)
    missing = [name for name in GAME_MEMBERS if not hasattr(game, name)]
    if missing:
        raise LamerError(
            f"{entry} lacks {', '.join(missing)}. A game must have {', '.join(GAME_MEMBERS)}."
        )
    try:
        with blamed(entry):
            state = jax.eval_shape(lambda: game.reset(jax.random.key(0), "train"))
            stepped = jax.eval_shape(game.step, state, jnp.int32(0))
            observation = jax.eval_shape(game.observe, state)
            legal = jax.eval_shape(game.legal_actions, state)
        _check_shapes(game, state, stepped, observation, legal)
        missing_axes = 2 - len(
            observation.shape
        )  # A vector is shown as a row, and a scalar as a cell.
        rows, cols = (1,) * missing_axes + tuple(observation.shape)
        text = CustomText(game, (rows, cols), style.phrasing)
        largest_win = _check_play(game, entry, style)
    except ValueError as error:
        raise LamerError(f"In {entry}, {error}.") from None
    if any(map(is_key, jax.tree.leaves(state))) and not hasattr(game, "task_features"):
        console.say(
            f"The state of {entry} has a random key, which does not count as part of the task. If "
            "the key determines the task, give the game a method task_features(state)."
        )
    return text, largest_win


def _check_shapes(game: Any, state: Any, stepped: Any, observation: Any, legal: Any) -> None:
    """Raises a `ValueError` unless the game's functions give the right shapes and dtypes.

    The arguments are the abstract results of `reset`, `step`, `observe` and `legal_actions`.
    """

    def shapes(tree: Any) -> Any:
        return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)

    if any(shapes(getattr(state, name, None)) != "bool[]" for name in ("done", "won")):
        raise ValueError("a state must have `done` and `won`, each a boolean scalar")
    if not isinstance(stepped, tuple) or len(stepped) != 2 or getattr(stepped[1], "shape", 0) != ():
        raise ValueError("step must return the next state and a scalar reward")
    if shapes(stepped[0]) != shapes(state):
        raise ValueError(
            f"step must keep the state's shapes and types, {shapes(state)}, but it returns "
            f"{shapes(stepped[0])}"
        )
    if getattr(observation, "ndim", 3) > 2 or observation.dtype.kind not in "iub":
        raise ValueError(
            f"observe must give integers with at most two axes, not {shapes(observation)}"
        )
    if shapes(legal) != f"bool[{game.num_actions}]":
        raise ValueError(f"legal_actions must give bool[{game.num_actions}], not {shapes(legal)}")


def _check_play(game: Any, entry: str, style: Style) -> float | None:
    """Plays at random, and raises a `ValueError` for what would silently give wrong figures.

    Returns the most that a won attempt has earned, or None if no attempt has won.
    """
    player = RandomPlayer(game, legal_only=False)

    def turn(state: Any, key: jax.Array) -> tuple[Any, tuple]:
        after, reward = game.step(state, player.act(None, state, key))
        after = jax.tree.map(lambda old, new: jnp.where(state.done, old, new), state, after)
        observation = game.observe(after)
        reward = jnp.where(state.done, 0, reward)
        unfinished_win = after.won > after.done
        return after, (observation, reward, unfinished_win, after.won)

    def attempt(split: Split, key: jax.Array) -> tuple:
        start = game.reset(key, split)
        keys = jax.random.split(jax.random.fold_in(key, 1), style.trial.turns)
        opening = game.observe(start)
        _, turns = jax.lax.scan(turn, start, keys)
        return start, opening, *turns

    starts: dict[str, set[bytes]] = {}
    wins: list[float] = []
    for split in ("train", style.split):
        with blamed(entry):
            keys = jax.random.split(jax.random.key(0), _SAMPLED_TASKS)
            start, *played = jax.jit(jax.vmap(functools.partial(attempt, split)))(keys)
        opening, observations, reward, unfinished_win, won = jax.device_get(played)
        wins += reward.sum(-1)[won.any(-1)].tolist()
        values = np.append(opening, observations).astype(int)
        if values.min() < 0 or values.max() >= len(game.marks):
            raise ValueError(
                f"observe returns values from {values.min()} to {values.max()}, but marks has "
                f"words for 0 to {len(game.marks) - 1}. Add marks, or shift the values"
            )
        if start.done.any() or start.won.any():
            raise ValueError("reset returns a game that is already over. Leave such tasks out")
        if won.any() and not getattr(game, "has_wins", True):
            raise ValueError(
                "step sets `won`, but the game has has_wins = False. Remove has_wins, or never set "
                "`won`"
            )
        if unfinished_win.any() or not np.isfinite(reward).all():
            raise ValueError(
                "step must set `done` along with `won`, and must return finite rewards"
            )
        leaves = [np.asarray(_without_key_type(leaf)) for leaf in jax.tree.leaves(start)]
        starts[split] = {
            b"".join(leaf[i].tobytes() for leaf in leaves) for i in range(_SAMPLED_TASKS)
        }
    if (
        style.split != "all"
        and getattr(game, "has_splits", True)
        and starts["train"] & starts[style.split]
    ):
        raise ValueError(
            f"some {style.split} tasks are training tasks too. Make reset keep the splits apart, "
            "or set has_splits = False on the game. Its scores are then reported as not held out"
        )
    return max(wins, default=None)


def _without_key_type(leaf: jax.Array) -> jax.Array:
    """Returns a random key as its integers, which NumPy can hold, and any other array as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf
