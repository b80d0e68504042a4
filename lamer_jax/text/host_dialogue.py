"""The device's side of a text environment: two callbacks in the compiled trial."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from envs_jax import Split
from envs_jax.host import ANY_TEXT, Observation
from envs_jax.host.serving import checked
from lamer_jax.config import EnvConfig, PromptConfig, ReplyConfig, TrialConfig
from lamer_jax.errors import LamerError
from lamer_jax.model import sharding
from lamer_jax.text.bridge import Bridge, View
from lamer_jax.text.dialogue import Dialogue, Info, Turn
from lamer_jax.text.grammar import Grammar
from lamer_jax.text.host_game import HostGame
from lamer_jax.text.ids import Ids, fingerprint
from lamer_jax.text.prompt import Page, Sizes
from lamer_jax.text.trie import FreeSyntax, TrieGrammar
from lamer_jax.text.vocabulary import Vocabulary


class HostDialogue(Dialogue):
    """Its states are `View`s. Each process serves the lanes of its own devices."""

    can_fail = True

    def __init__(
        self,
        text: HostGame,
        vocabulary: Vocabulary,
        trial: TrialConfig,
        prompt: PromptConfig,
        reply: ReplyConfig,
        env: EnvConfig,
        eval_tasks: int,
    ) -> None:
        trie = reply.trie_tokens * (reply.mask == "legal")
        grammar = (
            TrieGrammar(vocabulary, reply, trie)
            if trie
            else Grammar(FreeSyntax(), 1, vocabulary, reply)
        )
        super().__init__(text.wording, sizes(prompt, text), grammar, vocabulary, trial, prompt)
        self.text = text
        self.quorum = max(env.workers, 1)
        self.page_words = 4 * trie + 2 * prompt.observation_tokens
        self.bridge = Bridge(text, vocabulary, grammar, prompt, env, eval_tasks)
        self.bridge.shows_history = trial.turns > 1 or (
            trial.attempts > 1 and trial.memory != "none"
        )
        self._call_host: Callable[..., jax.Array] = io_callback

    def task_keys(self, key: jax.Array, numbers: np.ndarray | jax.Array) -> jax.Array:
        return task_keys(key, numbers)

    def prepare(self, task_keys: jax.Array, split: Split) -> jax.Array:
        return task_keys

    def open(self, prepared: jax.Array, wanted: jax.Array, split: Split) -> View:
        return self._ask(functools.partial(self.bridge.open, split), wanted, prepared)

    def serve(self, replies: Ids, first: jax.Array, wanted: jax.Array) -> View:
        return self._ask(self.bridge.step, wanted, replies, first)

    def _ask(self, function: Callable[..., View], wanted: jax.Array, *args: Any) -> View:
        """Of a replica's devices only the first asks, or every action would be played again."""
        blank = self.bridge.blank(len(wanted))
        answer = jax.eval_shape(lambda: _pack(blank, jnp))
        question = jnp.int32(sharding.replica()), wanted, *args
        form = jax.eval_shape(lambda: question)

        def on_host(words: jax.Array) -> np.ndarray:
            return _pack(function(*_unpack(np.asarray(words), form)), np)

        words = jax.lax.cond(
            wanted.any() & sharding.leads_replica(),
            lambda: self._call_host(on_host, answer, _pack(question, jnp)),
            lambda: jnp.zeros_like(answer),
        )
        return _unpack(sharding.from_leader(words), blank)

    def act(self, state: View, outcome: jax.Array, served: View) -> Turn:
        """A mistake is a losing action, with the page that it was taken on and the score."""
        score = served.info.score.view(jnp.uint32)
        what = jnp.stack([*state.anchor, fingerprint(served.action.tokens), score])
        mistake = jnp.where(served.done & ~served.won, fingerprint(what), 0)
        return Turn(served, served.reward, served.action, mistake, served.choice)

    def observation(self, state: View) -> Ids:
        return state.summary

    def board(self, state: View) -> jax.Array:
        shown = (ids for ids in (state.page.text, state.feedback) if ids is not None)
        return jnp.concatenate([jnp.where(jnp.arange(len(x)) < n, x, -1) for x, n in shown])

    def spell_board(self, board: np.ndarray) -> str:
        return self.vocabulary.decode(board[board >= 0])

    def page(self, state: View) -> Page:
        return state.page

    def feedback(self, state: View) -> Ids | None:
        return state.feedback

    def legal(self, state: View) -> jax.Array:
        return state.legal

    def anchor(self, state: View) -> jax.Array:
        return state.anchor

    def info(self, state: View) -> Info:
        return state.info

    def take_failures(self) -> list[str]:
        return self.bridge.take_failures()

    def let_grow(self, limits: Sequence[str]) -> None:
        self.bridge.growing = frozenset(limits)

    def take_needs(self) -> list[tuple[str, int]]:
        return self.bridge.take_needs()

    def metric_names(self) -> list[str]:
        return sorted(self.bridge.metric_names)

    def close(self) -> None:
        self.bridge.close()

    def without_host(self) -> None:
        """A callback lowers only for a GPU that is there. XLA can foresee this answer no better."""
        self._call_host = lambda _, answer, question: jnp.resize(question, answer.shape)

    def open_one(self, task_key: jax.Array, split: Split, slot: int = 0) -> View:
        return _only(self.bridge.open(split, slot, np.ones(1, bool), task_key[None]))

    def serve_one(
        self, state: View, reply: Ids, first: jax.Array, reflection: bool, slot: int = 0
    ) -> View:
        if reflection:
            return state
        replies, firsts = jax.tree.map(lambda x: np.asarray(x)[None], (reply, first))
        return _only(self.bridge.step(slot, np.ones(1, bool), replies, firsts))

    def told(self, observation: Any, action: str | None) -> View:
        seen = Observation(observation) if isinstance(observation, str) else observation
        try:
            return _only(self.bridge.told(checked(seen), action))
        except (TypeError, ValueError) as error:
            raise LamerError(f"This observation cannot be shown. {error}") from None

    def action_text(self, reply: Sequence[int], outcome: int) -> str:
        return self.bridge.action(reply)

    def legal_texts(self, state: View, first: bool) -> list[str]:
        return self.bridge.offered(0, first)

    def whole_actions(self, observation: Any) -> list[str]:
        return [each for each in getattr(observation, "actions", ()) if ANY_TEXT not in each]

    def canonical(self, typed: str) -> str | None:
        return typed or None


def sizes(prompt: PromptConfig, game: HostGame) -> Sizes:
    page = prompt.observation_tokens, prompt.menu_tokens
    feedback = prompt.feedback_tokens * game.described.gives_feedback
    return Sizes(prompt.summary_tokens, prompt.action_tokens, prompt.remark_tokens, page, feedback)


def _only(views: View) -> View:
    return jax.tree.map(lambda x: jnp.asarray(x[0]), views)


def task_keys(key: jax.Array, numbers: np.ndarray | jax.Array) -> jax.Array:
    """uint32[tasks, 3], for `HostGame.task`: a seed in two halves, and the number."""
    seed = jnp.broadcast_to(jax.random.bits(key, (2,)), (len(numbers), 2))
    return jnp.column_stack([seed, jnp.asarray(numbers, jnp.uint32)])


def _pack(tree: Any, xp: ModuleType) -> Any:
    """One vector each way is one transfer, and the TPU compiler refuses a mix of ranks."""
    leaves = [xp.ravel(leaf) for leaf in jax.tree.leaves(tree)]
    return xp.concatenate([(x.astype if x.dtype == bool else x.view)(np.int32) for x in leaves])


def _unpack(words: Any, like: Any) -> Any:
    leaves, structure = jax.tree.flatten(like)
    ends = itertools.accumulate(leaf.size for leaf in leaves)
    parts = [
        words[end - x.size : end].reshape(x.shape) for x, end in zip(leaves, ends, strict=True)
    ]
    return jax.tree.map(
        lambda part, x: part != 0 if x.dtype == bool else part.view(x.dtype),
        jax.tree.unflatten(structure, parts),
        like,
    )
