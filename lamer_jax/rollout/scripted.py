"""A scripted player's trial, in the prompts and replies that a model would have had."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from envs_jax.players import Player
from lamer_jax.errors import LamerError
from lamer_jax.rollout import progress
from lamer_jax.rollout.loop import close_context
from lamer_jax.rollout.progress import Progress, select
from lamer_jax.rollout.stepwise import fresh_context, with_reply
from lamer_jax.rollout.trials import Trials
from lamer_jax.text.game_dialogue import GameDialogue
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG
from lamer_jax.text.ids import Ids, Pieces, join


class Examples(NamedTuple):
    """The fields of `Trials` that imitation needs."""

    tokens: Any
    prompt_length: Any
    reply_length: Any


class Script:
    """Plays a game in JAX by the rules that hold for a model. Its methods are unbatched.

    It gives no reasoning. Its remark is the attempt's last action, as prompts show it.
    """

    def __init__(self, dialogue: GameDialogue, player: Player, moves_per_turn: int) -> None:
        self._dialogue, self._player, self._moves = dialogue, player, moves_per_turn
        encode, grammar = dialogue.vocabulary.encode, dialogue.grammar
        replies = (encode(grammar.spell(ACTION_TAG, s)) for s in dialogue.text.spellings)
        self._actions = Pieces([grammar.read(False, reply) for reply in replies])
        # A placeholder for the remark separates the text before it from the text after it.
        tags = grammar.spell(REMARK_TAG, "\0").split("\0")
        self._tags = Pieces([encode(tag) for tag in tags])
        needs = {"max_tokens": self._actions.lengths.max()}
        if dialogue.trial.reflects:
            action_tokens = jax.eval_shape(dialogue.prompt.blank_attempt).actions.tokens.shape[-1]
            needs["reflection_tokens"] = self._tags.lengths.sum() + action_tokens
        for key, needed in needs.items():
            if needed > getattr(grammar.config, key):
                raise LamerError(
                    f"reply.{key} is {getattr(grammar.config, key)}, but a reply of the warm "
                    f"start's player can take {needed} tokens. Raise reply.{key} to at least "
                    f"{needed}."
                )

    def play(self, start: Any, key: jax.Array, task_key: Any = 0) -> Trials:
        """Returns the [steps] of one trial of an evaluation."""
        rules = self._dialogue.trial
        keys = jax.random.split(key, (rules.attempts, rules.turns, self._moves))
        return self._trial(
            start, task_key, lambda now: keys[now.attempt, now.history.current.turns]
        )

    def demonstrate(self, start: Any, key: jax.Array, later_turns: bool = True) -> Examples:
        """Returns the [steps] of one trial of a warm start.

        Without `later_turns`, the turns after the first attempt are left unused.
        """
        keys = jax.random.split(key, self._dialogue.trial.max_steps)
        steps = self._trial(start, key, lambda now: jax.random.split(keys[now.step], self._moves))
        used = later_turns | steps.reflection | (steps.attempt == 0)
        lengths = (jnp.where(used, x, 0) for x in (steps.prompt_length, steps.reply_length))
        return Examples(steps.tokens, *lengths)

    def _trial(
        self, start: Any, task_key: Any, keys_of_moves: Callable[[Progress], jax.Array]
    ) -> Trials:
        """Plays one trial, with the random keys that `keys_of_moves` gives for each step."""
        dialogue = self._dialogue

        def one_step(carry: tuple[Progress, Any], _: None) -> tuple[tuple, Trials]:
            now, memory = carry
            action, remembered = turn(self._player, memory, now.state, keys_of_moves(now))
            reply = self._actions.join(action[None], dialogue.max_reply)
            if dialogue.trial.reflects:
                reply = select(now.reflection, self._remark(now), reply)
            context = with_reply(dialogue, fresh_context(dialogue, now), reply)
            after, step = close_context(dialogue, now, context, None)
            step = select(now.done, jax.tree.map(jnp.zeros_like, step), step)
            after = select(now.done, now, after)
            memory = select(now.reflection, memory, remembered)
            if dialogue.rules.chooses_starts:
                after, memory = select(
                    after.restarts, self._restart(after, memory), (after, memory)
                )
            return (after, memory), step

        first = (
            progress.begin(dialogue, start, progress.seed_of(task_key)),
            self._player.begin(start),
        )
        _, steps = jax.lax.scan(one_step, first, length=dialogue.trial.max_steps)
        return steps

    def _restart(self, now: Progress, memory: Any) -> tuple[Progress, Any]:
        """Begins an attempt at the schedule's choice. On another task the player knows nothing."""
        is_same = progress.seed_of(now.chosen) == progress.seed_of(now.start)
        memory = select(is_same, memory, self._player.begin(now.chosen))
        return progress.restart(self._dialogue, now, now.chosen), memory

    def _remark(self, now: Progress) -> Ids:
        """Returns the reply to a reflection: the attempt's last action, in remark tags."""
        attempt, tags = now.history.current, self._tags
        last = jax.tree.map(lambda x: x[attempt.turns - 1], attempt.actions)
        return join(
            jnp.append(tags.pool, last.tokens),
            jnp.array([tags.starts[0], len(tags.pool), tags.starts[1]]),
            jnp.array([tags.lengths[0], last.length, tags.lengths[1]]),
            self._dialogue.max_reply,
        )


def turn(player: Player, memory: Any, state: Any, keys: jax.Array) -> tuple[jax.Array, Any]:
    """Returns an action of the game's syntax, and the player's memory after it.

    The action has a move for each key, or fewer if the game ends. Actions are numbered by length,
    and then as their digits.
    """

    def one_move(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
        action, memory, before = carry
        move = player.act(memory, before, key)
        state, _ = player.game.step(before, move)
        longer_action = (action + 1) * player.game.num_actions + move
        moved = longer_action, player.remember(memory, state), state
        return select(before.done & (action >= 0), carry, moved), None

    no_moves = jnp.int32(-1)
    (action, memory, _), _ = jax.lax.scan(one_move, (no_moves, memory, state), keys)
    return action, memory
