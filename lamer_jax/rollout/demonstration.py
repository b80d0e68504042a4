"""A scripted player's trial, in the prompts and replies that a model would have had."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from envs_jax.players import Player
from lamer_jax.errors import LamerError
from lamer_jax.rollout import progress, scripted
from lamer_jax.rollout.progress import Progress, select
from lamer_jax.text.game_dialogue import GameDialogue
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG
from lamer_jax.text.ids import Ids, Pieces, join


class Examples(NamedTuple):
    """The fields of `Trials` that imitation needs."""

    tokens: Any
    prompt_length: Any
    reply_length: Any


class Demonstrator:
    """It gives no reasoning. Its remark is the failed attempt's last action, as prompts show it."""

    def __init__(self, dialogue: GameDialogue, player: Player, moves_per_turn: int) -> None:
        self._dialogue, self._player, self._moves = dialogue, player, moves_per_turn
        encode, grammar = dialogue.vocabulary.encode, dialogue.grammar
        replies = (encode(grammar.spell(ACTION_TAG, s)) for s in dialogue.text.spellings)
        self._actions, limits = Pieces([grammar.read(False, r) for r in replies]), grammar.config
        self._tags = Pieces([*map(encode, grammar.spell(REMARK_TAG, "\0").split("\0"))])
        needs = {"max_tokens": self._actions.lengths.max()}
        if dialogue.trial.reflects:
            action = jax.eval_shape(dialogue.prompt.new_memory).actions.tokens.shape[-1]
            needs["reflection_tokens"] = self._tags.lengths.sum() + action
        for key, needed in needs.items():
            if needed > getattr(limits, key):
                raise LamerError(
                    f"reply.{key} is {getattr(limits, key)}, but a reply of the warm start's "
                    f"player can take {needed} tokens. Raise it to at least that."
                )

    def __call__(self, start: Any, key: jax.Array) -> Examples:
        """[steps], of one trial."""
        dialogue = self._dialogue

        def one_step(carry: tuple[Progress, Any], key: jax.Array) -> tuple[tuple, Examples]:
            now, memory = carry
            keys = jax.random.split(key, self._moves)
            action, learned = scripted.turn(self._player, memory, now.state, keys)
            spelled = self._actions.join(action[None], dialogue.max_reply)
            reply = select(now.reflection, self._remark(now), spelled)
            states = self._states(now, reply)
            after, _ = progress.advance(dialogue, now, reply, states, action)
            prompt, _ = progress.prompt(dialogue, now)
            lengths = jnp.stack([prompt.length, reply.length]) * ~now.done
            pool, starts = jnp.append(prompt.tokens, reply.tokens), [0, len(prompt.tokens)]
            context = join(pool, jnp.array(starts), lengths, dialogue.max_context)
            carry = select(now.done, now, after), select(now.reflection, memory, learned)
            return carry, Examples(context.tokens, *lengths)

        first = progress.begin(dialogue, start), self._player.begin(start)
        return jax.lax.scan(one_step, first, jax.random.split(key, dialogue.trial.max_steps))[1]

    def _remark(self, now: Progress) -> Ids:
        attempt, tags = now.attempt - 1, self._tags
        last = jax.tree.map(
            lambda x: x[attempt, now.history.turns[attempt] - 1], now.history.actions
        )
        return join(
            jnp.append(tags.pool, last.tokens),
            jnp.array([tags.starts[0], len(tags.pool), tags.starts[1]]),
            jnp.array([tags.lengths[0], last.length, tags.lengths[1]]),
            self._dialogue.max_reply,
        )

    def _states(self, now: Progress, reply: Ids) -> jax.Array:
        """The grammar's, before each token."""
        grammar = self._dialogue.grammar
        return jax.lax.scan(
            lambda state, token: (grammar.advance(state, token), state),
            grammar.start(now.reflection),
            reply.tokens,
        )[1]
