"""A user's own game and advantage function: finds them, and checks them before a run."""

import functools
import hashlib
import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import Split
from envs_jax.entries import find
from envs_jax.host import TextEnv
from envs_jax.players import RandomPlayer
from lamer_jax.config import Config, EnvConfig
from lamer_jax.config.task import HOST_KEYS
from lamer_jax.errors import LamerError, blamed
from lamer_jax.learn.advantages import advantages
from lamer_jax.rollout.trials import Trials
from lamer_jax.run import sources
from lamer_jax.text.custom import CustomText

_GAME = ("num_actions", "marks", "reset", "step", "observe", "legal_actions")
_SAMPLE = 256  # tasks of each split that are played at random


def is_game(env: EnvConfig) -> bool:
    """Whether `env.entry` is a game in JAX, and not a text environment."""
    with blamed(str(env.entry)):
        found = find(str(env.entry))
    if not isinstance(found, type) or not (issubclass(found, TextEnv) or hasattr(found, "observe")):
        raise LamerError(
            f"{env.entry} is no environment. Derive it from envs_jax.host.TextEnv, or give it the "
            f"members of a game: {', '.join(_GAME)}."
        )
    return not issubclass(found, TextEnv)


def game_text(config: Config) -> CustomText:
    env, entry = config.env, str(config.env.entry)
    for key in HOST_KEYS:
        if getattr(env, key) != EnvConfig.model_fields[key].default:
            raise LamerError(f"env.{key} has no effect on a game in JAX. Remove it.")
    with blamed(entry):
        game = find(entry)(**json.loads(env.args))
    if missing := [name for name in _GAME if not hasattr(game, name)]:
        raise LamerError(f"{entry} lacks {', '.join(missing)}. A game has {', '.join(_GAME)}.")
    try:
        with blamed(entry):
            state = jax.eval_shape(lambda: game.reset(jax.random.key(0), "train"))
            stepped = jax.eval_shape(game.step, state, jnp.int32(0))
            seen, legal = (jax.eval_shape(f, state) for f in (game.observe, game.legal_actions))
        _check_shapes(game, state, stepped, seen, legal)
        rows, cols = [1, 1, *seen.shape][-2:]
        text = CustomText(game, (rows, cols), config.reply.reasoning, config.model.from_scratch)
        _check_play(game, config)
    except ValueError as error:
        raise LamerError(f"In {entry}, {error}.") from None
    return text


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


def _check_play(game: Any, config: Config) -> None:
    """Looks for what would give wrong figures without an error."""
    player = RandomPlayer(game, legal_only=False)

    def turn(state: Any, key: jax.Array) -> tuple[Any, tuple]:
        after, reward = game.step(state, player.act(None, state, key))
        after = jax.tree.map(lambda old, new: jnp.where(state.done, old, new), state, after)
        return after, (
            game.observe(after),
            jnp.where(state.done, 0, reward),
            after.won > after.done,
        )

    def attempt(split: Split, key: jax.Array) -> tuple:
        start = game.reset(key, split)
        keys = jax.random.split(jax.random.fold_in(key, 1), config.trial.turns)
        return start, game.observe(start), *jax.lax.scan(turn, start, keys)[1]

    starts = {}
    for split in ("train", config.eval.split):
        with blamed(str(config.env.entry)):
            keys = jax.random.split(jax.random.key(0), _SAMPLE)
            start, *played = jax.jit(jax.vmap(functools.partial(attempt, split)))(keys)
        opening, seen, reward, unfinished_win = jax.device_get(played)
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
    if config.eval.split != "all" and starts["train"] & starts[config.eval.split]:
        raise ValueError(
            f"some {config.eval.split} tasks are training tasks too. Make reset keep the splits "
            "apart, or set eval.split to all, which reports scores as not held out"
        )


def _plain(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf


def advantage_function(config: Config) -> Callable[[Trials], jax.Array]:
    """The config's estimator, or the function that it names."""
    if (entry := config.credit.advantage_function) is None:
        return functools.partial(advantages, config=config.credit)
    with blamed(entry, "credit.advantage_function"):
        function = find(entry)

    def checked(trials: Trials) -> jax.Array:
        with blamed(entry, "credit.advantage_function"):
            advantage = function(trials, config.credit)
        return as_advantage(advantage, trials, entry)

    return checked


def as_advantage(advantage: Any, trials: Trials, source: str) -> jax.Array:
    """Refuses what would broadcast, and gives unused steps 0."""
    if (shape := getattr(advantage, "shape", type(advantage).__name__)) != trials.reward.shape:
        raise LamerError(
            f"{source} must be an array of shape {trials.reward.shape}, [tasks, trials, steps], "
            f"and not {shape}. Give each step its advantage."
        )
    return jnp.where(trials.live, advantage, 0).astype(jnp.float32)


def digests(config: Config) -> dict[str, str]:
    """Of the source of a user's environment and function. See `digests.MEANINGS`."""
    env, found = config.env, {}
    if env.name == "custom":
        game = is_game(env)
        found["environment"] = sources.reachable(find(str(env.entry)))
        found["env.entry"] = sources.members(find(str(env.entry))) if game else ""
    if entry := config.credit.advantage_function:
        found["advantage"] = sources.reachable(find(entry))
        found["credit.advantage_function"] = sources.members(find(entry))
    return {name: hashlib.sha256(text.encode()).hexdigest() for name, text in found.items() if text}
