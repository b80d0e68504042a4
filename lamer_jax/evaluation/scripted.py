"""Scripted players, on the very tasks of a model's evaluation."""

import functools
import random
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax.host import ANY_TEXT
from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.config import Config, HostConfig, LossConfig, OptimConfig
from lamer_jax.config.hooks import is_users
from lamer_jax.config.overrides import environments, with_overrides, with_settings
from lamer_jax.config.task import ADAPTED, LIMITS, MEASURED
from lamer_jax.rollout import progress
from lamer_jax.rollout.loop import close_context
from lamer_jax.rollout.progress import MemoryOverride, Progress, select
from lamer_jax.rollout.scripted import Script
from lamer_jax.rollout.stepwise import Stepper, fresh_context, stacked, with_reply
from lamer_jax.rollout.trials import Trials
from lamer_jax.tasks import seeds
from lamer_jax.tasks.environment import CannotPlay
from lamer_jax.tasks.jax_game import refusal
from lamer_jax.text.game_dialogue import GameDialogue
from lamer_jax.text.grammar import ACTION_TAG
from lamer_jax.text.host_dialogue import HostDialogue
from lamer_jax.text.ids import Ids

Query = Callable[[str, random.Random], str]  # from the opening to an action's free text

_AT_ONCE = 64  # A player's tables can take megabytes for each trial.
_REPLY_TOKENS = 64  # A longer action of a text environment gets more room.
# What a script has no use for: devices, a model's options, and training.
_FOR_THE_RUN = {
    "cluster.auto_detect": False,
    **{f"mesh.{axis}": None for axis in ("data", "fsdp", "tensor")},
    **{"model.thinking": False, "train.filter": None, "train.filter_share": 0.25},
}


def any_word(opening: str, rng: random.Random) -> str:
    """Returns a random word of the opening."""
    return rng.choice(opening.split() or [""])


def config_for_a_script(config: Config) -> Config:
    """Returns the config with the same tasks and turns, and prompts and replies that suit a script.

    A script writes no reflections and needs no mask. Its tokens are not a model's, so every limit
    on a text is chosen anew.
    """
    method = "lamer" if config.method == "reflexion" else config.method
    config = with_overrides(config, _FOR_THE_RUN | {"method": method})
    settings = {}
    for name, own in ({"": config} | environments(config)).items():
        settings[name] = {"reply.mask": "none", "reply.force_tags": False, "eval.memory": "own"}
        settings[name] |= dict.fromkeys(
            ("reply.max_tokens", "reply.reflection_tokens"), _REPLY_TOKENS
        )
        if own.trial.reflects or is_users("trial.memory", own.trial.memory):
            settings[name]["trial.memory"] = "trajectories"
        if isinstance(own.env, HostConfig):
            settings[name] |= dict.fromkeys(MEASURED)
        unset = (key for key in ADAPTED if key in LIMITS or own.is_unset(key))
        settings[name]["unset"] = " ".join(unset)
    config = with_settings(config, settings)
    return config.model_copy(update={"loss": LossConfig(), "optim": OptimConfig()})


class ScriptedPlayer:
    """A `Player`: one of `envs_jax.players` in a game, and random actions in a text environment.

    Its environments have to come from `config_for_a_script`.
    """

    def __init__(self, name: str, seed: int, query: Query = any_word) -> None:
        self._name, self._seed, self._query = name, seed, query
        self._in_jax = functools.cache(self._compile)
        self._on_host = functools.cache(_Lanes)

    def play(
        self, env: BoundEnvironment, step: int, first: int, overrides: MemoryOverride | None
    ) -> tuple[Trials, None]:
        numbers = first + np.arange(env.eval_batch)
        keys = env.tasks.eval_keys(numbers // env.config.eval.trials_per_task)
        if isinstance(env.dialogue, HostDialogue):
            trials = self._in_text(env, np.asarray(keys), numbers)
        else:
            with refusal(self._name):
                trials = jax.device_get(self._in_jax(env)(keys, numbers))
        return jax.tree.map(lambda x: x[:, None], trials), None

    def _compile(self, env: BoundEnvironment) -> Callable[[jax.Array, np.ndarray], Trials]:
        dialogue = cast(GameDialogue, env.dialogue)
        script = Script(dialogue, env.game.player(self._name), env.game.moves_per_turn)

        def one_trial(inputs: tuple[jax.Array, jax.Array]) -> Trials:
            task_key, number = inputs
            start = dialogue.text.game.reset(task_key, env.config.eval.split)
            return script.play(start, seeds.key(self._seed, number), task_key)

        size = _largest_divisor(env.eval_batch, _AT_ONCE)
        return jax.jit(lambda *inputs: jax.lax.map(one_trial, inputs, batch_size=size))

    def _in_text(self, env: BoundEnvironment, task_keys: np.ndarray, numbers: np.ndarray) -> Trials:
        """Returns [trials, steps] in which each legal action has had the same chance."""
        lanes = self._on_host(env)
        bridge = lanes.dialogue.bridge
        generators = [random.Random(f"{self._seed} {number}") for number in numbers]

        def choose(offset: int, lane: int, first_turn: bool) -> str:
            actions, rng = bridge.listed_actions(lane, first_turn), generators[offset + lane]
            if not actions:
                raise CannotPlay(f"{env.game.entry} lists no legal actions for a player to take.")
            action = rng.choice(actions)
            return action.replace(ANY_TEXT, self._query(bridge.opening(lane), rng)).strip()

        size = _largest_divisor(len(numbers), env.config.rollout.at_once)
        groups = [
            lanes.play(task_keys[offset : offset + size], functools.partial(choose, offset))
            for offset in range(0, len(numbers), size)
        ]
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), stacked(groups))


class _Lanes:
    """Plays trials of a text environment side by side, with actions that Python chooses."""

    def __init__(self, env: BoundEnvironment) -> None:
        self.dialogue = dialogue = cast(HostDialogue, env.dialogue)
        self._split = env.config.eval.split
        self._spelled = functools.lru_cache(4096)(Stepper(dialogue).spelled)

        def advance(now: Progress, reply: Ids, served: Any) -> tuple[Progress, Trials]:
            context = with_reply(dialogue, fresh_context(dialogue, now), reply)
            after, step = close_context(dialogue, now, context, served)
            step = step._replace(cut_reply=jnp.array(False))
            blank = jax.tree.map(jnp.zeros_like, step)
            return select(now.done, now, after), select(now.done, blank, step)

        def begin(start: Any, task_key: jax.Array) -> Progress:
            return progress.begin(dialogue, start, progress.seed_of(task_key))

        def restart(now: Progress, start: Any) -> Progress:
            return select(now.restarts, progress.restart(dialogue, now, start), now)

        self._begin = jax.jit(jax.vmap(begin))
        self._restart = jax.jit(jax.vmap(restart))
        self._advance = jax.jit(jax.vmap(advance))

    def play(self, task_keys: np.ndarray, choose: Callable[[int, bool], str]) -> Trials:
        """Returns [lanes, steps]. `choose` takes a lane, and whether an attempt begins there."""
        bridge, lanes = self.dialogue.bridge, np.arange(len(task_keys))
        now = self._begin(
            bridge.open(self._split, 0, np.ones(len(lanes), bool), task_keys), task_keys
        )
        steps: list[Trials] = []
        while not np.all(now.done):
            active = ~np.asarray(now.done)
            first_turn = np.asarray(now.history.current.turns) == 0
            can_act = active & ~np.asarray(now.state.info.failed)
            actions = [choose(i, bool(first_turn[i])) if can_act[i] else "" for i in lanes.tolist()]
            replies = self._replies(actions)
            served = bridge.step(0, active, replies, first_turn, now.attempt)
            now, step = self._advance(now, replies, served)
            if np.any(now.restarts):
                choices = jax.device_get((now.restarts, now.start.task, now.chosen))
                now = self._restart(now, bridge.reopen(self._split, 0, *choices))
            steps.append(jax.device_get(step))
        unused = [jax.tree.map(np.zeros_like, steps[0])] * (
            self.dialogue.trial.max_steps - len(steps)
        )
        trials = jax.tree.map(lambda x: x.swapaxes(0, 1), stacked(steps + unused))
        for name, field in trials._asdict().items():
            if name != "failed":  # A trial that could not be played has only that flag.
                field[trials.failed.any(-1)] = 0
        return trials

    def _replies(self, actions: list[str]) -> Ids:
        spelled = [self._spelled(ACTION_TAG, action) for action in actions]
        room = self.dialogue.max_reply
        while room < max(map(len, spelled)):
            room *= 2
        tokens: Any = np.zeros((len(actions), room), np.int32)
        for row, ids in zip(tokens, spelled, strict=True):
            row[: len(ids)] = ids
        lengths: Any = np.array([len(ids) for ids in spelled], np.int32)
        return Ids(tokens, lengths)


def _largest_divisor(number: int, most: int) -> int:
    """A size that divides a batch leaves no rest, which would have to be compiled by itself."""
    return max(size for size in range(1, most + 1) if number % size == 0)
