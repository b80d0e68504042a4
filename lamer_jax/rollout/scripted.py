"""A scripted player's turns and trials, by the rules that hold for a model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from envs_jax.players import Player
from lamer_jax.config import TrialConfig
from lamer_jax.rollout.progress import endings, select
from lamer_jax.text.game import TextGame


class Played(NamedTuple):
    """Of one trial, by attempt."""

    end: Any  # the state
    actions: jax.Array  # int[attempts, turns]
    live: jax.Array  # bool[attempts, turns]


def turn(player: Player, memory: Any, state: Any, keys: jax.Array) -> tuple[jax.Array, Any]:
    """An action of the syntax with a move for each key, or fewer if the game ends; and the memory.

    Actions are numbered by length, and then as their digits.
    """

    def one_move(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
        action, memory, before = carry
        move = player.act(memory, before, key)
        state, _ = player.game.step(before, move)
        moved = (action + 1) * player.game.num_actions + move, player.remember(memory, state), state
        return select(before.done & (action >= 0), carry, moved), None

    return jax.lax.scan(one_move, (jnp.int32(-1), memory, state), keys)[0][:2]


def trial(
    text: TextGame, rules: TrialConfig, player: Player, start: Any, keys: jax.Array
) -> Played:
    """`keys` is [attempts, turns, moves]."""

    def one_attempt(carry: tuple, given: tuple) -> tuple[tuple, Played]:
        attempt, attempt_keys = given

        def one_turn(carry: tuple, given: tuple) -> tuple[tuple, tuple]:
            memory, state, ended, _ = carry
            action, memory = turn(player, memory, state, given[1])
            state, _ = text.act(state, action)
            after = memory, state, *endings(rules, attempt, given[0], state.done, state.won)
            return select(ended, carry, after), (action, ~ended)

        memory, over = carry
        (memory, end, _, over), turns = jax.lax.scan(
            one_turn, (memory, start, over, over), (jnp.arange(rules.turns), attempt_keys)
        )
        return (memory, over), Played(end, *turns)

    first = player.begin(start), jnp.array(False)
    return jax.lax.scan(one_attempt, first, (jnp.arange(rules.attempts), keys))[1]
