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
from lamer_jax.config import EnvConfig
from lamer_jax.config.games import HOST_KEYS
from lamer_jax.errors import LamerError, blamed
from lamer_jax.tasks.environment import Style
from lamer_jax.tasks.plugins import GAME_MEMBERS
from lamer_jax.text.custom import CustomText, is_key

_SAMPLE = 256  # tasks of each split that are played at random


def checked_text(
    entry: str, arguments: dict[str, Any], env: EnvConfig, style: Style
) -> tuple[CustomText, float | None]:
    """Returns the game in words, and the most that a random attempt has earned with a win."""
    for key in HOST_KEYS:
        if getattr(env, key) != EnvConfig.model_fields[key].default:
            raise LamerError(f"env.{key} has no effect on a game in JAX. Remove it.")
    with blamed(entry):
        game = find(entry)(**arguments)
    if missing := [name for name in GAME_MEMBERS if not hasattr(game, name)]:
        raise LamerError(
            f"{entry} lacks {', '.join(missing)}. A game has {', '.join(GAME_MEMBERS)}."
        )
    try:
        with blamed(entry):
            state = jax.eval_shape(lambda: game.reset(jax.random.key(0), "train"))
            stepped = jax.eval_shape(game.step, state, jnp.int32(0))
            seen, legal = (jax.eval_shape(f, state) for f in (game.observe, game.legal_actions))
        _check_shapes(game, state, stepped, seen, legal)
        rows, cols = [1, 1, *seen.shape][-2:]
        text = CustomText(game, (rows, cols), style.reasoning, style.symbolic)
        largest_win = _check_play(game, entry, style)
    except ValueError as error:
        raise LamerError(f"In {entry}, {error}.") from None
    if any(map(is_key, jax.tree.leaves(state))) and not hasattr(game, "task_features"):
        console.say(
            f"The state of {entry} has a random key, which does not count as part of the task. If "
            "it decides the task, give the game task_features(state)."
        )
    return text, largest_win


def _check_shapes(game: Any, state: Any, stepped: Any, seen: Any, legal: Any) -> None:
    def form(tree: Any) -> Any:
        return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)

    if any(form(getattr(state, name, None)) != "bool[]" for name in ("done", "won")):
        raise ValueError("a state must have `done` and `won`, each a boolean scalar")
    if not isinstance(stepped, tuple) or len(stepped) != 2 or getattr(stepped[1], "shape", 0) != ():
        raise ValueError("step must return the next state and a scalar reward")
    if form(stepped[0]) != form(state):
        raise ValueError(f"step must keep the state {form(state)}, but gives {form(stepped[0])}")
    if getattr(seen, "ndim", 3) > 2 or seen.dtype.kind not in "iub":
        raise ValueError(f"observe must give integers with at most two axes, not {form(seen)}")
    if form(legal) != f"bool[{game.num_actions}]":
        raise ValueError(f"legal_actions must give bool[{game.num_actions}], not {form(legal)}")


def _check_play(game: Any, entry: str, style: Style) -> float | None:
    """Looks for what would give wrong figures without an error. Returns the largest win."""
    player = RandomPlayer(game, legal_only=False)

    def turn(state: Any, key: jax.Array) -> tuple[Any, tuple]:
        after, reward = game.step(state, player.act(None, state, key))
        after = jax.tree.map(lambda old, new: jnp.where(state.done, old, new), state, after)
        return after, (
            game.observe(after),
            jnp.where(state.done, 0, reward),
            after.won > after.done,
            after.won,
        )

    def attempt(split: Split, key: jax.Array) -> tuple:
        start = game.reset(key, split)
        keys = jax.random.split(jax.random.fold_in(key, 1), style.trial.turns)
        return start, game.observe(start), *jax.lax.scan(turn, start, keys)[1]

    starts, wins = {}, list[float]()
    for split in ("train", style.split):
        with blamed(entry):
            keys = jax.random.split(jax.random.key(0), _SAMPLE)
            start, *played = jax.jit(jax.vmap(functools.partial(attempt, split)))(keys)
        opening, seen, reward, unfinished_win, won = jax.device_get(played)
        wins += reward.sum(-1)[won.any(-1)].tolist()
        values = np.append(opening, seen).astype(int)
        if values.min() < 0 or values.max() >= len(game.marks):
            raise ValueError(
                f"observe gives {values.min()} to {values.max()}, but marks has words for 0 to "
                f"{len(game.marks) - 1}. Add marks, or shift the values"
            )
        if start.done.any() or start.won.any():
            raise ValueError("reset gives a game that is over. Leave such tasks out")
        if unfinished_win.any() or not np.isfinite(reward).all():
            raise ValueError("step must set `done` along with `won`, and pay finite rewards")
        leaves = [np.asarray(_plain(leaf)) for leaf in jax.tree.leaves(start)]
        starts[split] = {b"".join(leaf[i].tobytes() for leaf in leaves) for i in range(_SAMPLE)}
    if (
        style.split != "all"
        and getattr(game, "has_splits", True)
        and starts["train"] & starts[style.split]
    ):
        raise ValueError(
            f"some {style.split} tasks are training tasks too. Make reset keep the splits "
            "apart, or give the game has_splits = False, which reports scores as not held out"
        )
    return max(wins, default=None)


def _plain(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf
