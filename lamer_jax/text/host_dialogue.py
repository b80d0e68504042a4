"""The device's side of a text environment: two callbacks in the compiled trial."""

import copy
import itertools
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from envs_jax import Split
from envs_jax.host import ANY_TEXT, Observation
from envs_jax.host.serving import checked
from lamer_jax.config import HostConfig, PromptConfig, ReplyConfig
from lamer_jax.errors import LamerError
from lamer_jax.model import sharding
from lamer_jax.text.bridge import Bridge
from lamer_jax.text.dialogue import Dialogue, Info, Turn
from lamer_jax.text.grammar import Grammar
from lamer_jax.text.host_game import HostGame
from lamer_jax.text.ids import Ids, fingerprint
from lamer_jax.text.pages import offered
from lamer_jax.text.prompt import Page, Sizes
from lamer_jax.text.rules import TrialRules
from lamer_jax.text.trie import FreeSyntax, TrieGrammar
from lamer_jax.text.views import View, Viewer
from lamer_jax.text.vocabulary import Vocabulary

# Runs share their compiled programs, and a program finds each run's own bridge here by its number.
_BRIDGES: weakref.WeakValueDictionary[int, Bridge] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class HostDialogue(Dialogue):
    """The dialogue of a text environment that runs on the host.

    Its states are `View`s. Each process serves the lanes of its own devices.
    """

    can_fail = True

    def __init__(
        self,
        text: HostGame,
        vocabulary: Vocabulary,
        rules: TrialRules,
        prompt: PromptConfig,
        reply: ReplyConfig,
        split: Split,
        env: HostConfig,
        eval_tasks: int,
    ) -> None:
        trie_edges = reply.trie_tokens if reply.mask == "legal" else 0
        grammar: Grammar
        if trie_edges:
            grammar = TrieGrammar(vocabulary, reply, trie_edges)
        else:
            grammar = Grammar(FreeSyntax(), 1, vocabulary, reply)
        super().__init__(
            text.wording, sizes(prompt, text), grammar, vocabulary, rules, prompt, split
        )
        self.quorum = max(env.workers, 1)
        self.page_words = 4 * trie_edges + 2 * prompt.observation_tokens
        self._bridge_settings = prompt, env, eval_tasks
        self._connect(text)
        self._call_host: Callable[..., jax.Array] = io_callback

    def _connect(self, text: HostGame) -> None:
        """Gives the dialogue a new bridge to `text`."""
        self.text = text
        prompt, env, eval_tasks = self._bridge_settings
        self.viewer = Viewer(text, self.vocabulary, self.grammar, prompt, self.trial)
        self.bridge = Bridge(text, self.vocabulary, self.grammar, self.viewer, env, eval_tasks)
        self.host = np.int32(next(_NUMBERS))
        _BRIDGES[int(self.host)] = self.bridge

    def twin(self, game: HostGame) -> Self:
        other = copy.copy(self)
        other._connect(game)
        other.viewer.growing = self.viewer.growing
        return other

    def task_keys(self, key: jax.Array, numbers: np.ndarray | jax.Array) -> jax.Array:
        return task_keys(key, numbers)

    def prepare(self, task_keys: jax.Array, split: Split) -> jax.Array:
        return task_keys

    def open(self, prepared: jax.Array, wanted: jax.Array, split: Split) -> View:
        return self._ask(lambda bridge, *args: bridge.open(split, *args), wanted, prepared)

    def reopen(self, starts: View, chosen: jax.Array, wanted: jax.Array) -> View:
        split = self.split
        return self._ask(
            lambda bridge, *args: bridge.reopen(split, *args), wanted, starts.task, chosen
        )

    def serve(self, replies: Ids, first: jax.Array, attempt: jax.Array, wanted: jax.Array) -> View:
        return self._ask(Bridge.step, wanted, replies, first, attempt)

    def for_schedule(self, start: View, state: View) -> tuple[jax.Array, None]:
        return start.task, None

    def _ask(self, function: Callable[..., View], wanted: jax.Array, *args: Any) -> View:
        """Calls `function(bridge, replica, wanted, *args)` on the host. Returns the lanes' views.

        Only the first device of a replica calls, or each action would be played once for every
        device.
        """
        blank = self.viewer.blank(len(wanted))
        answer_shape = jax.eval_shape(lambda: _pack(blank, jnp))
        question = jnp.int32(self.host), jnp.int32(sharding.replica()), wanted, *args
        question_shapes = jax.eval_shape(lambda: question)

        def on_host(words: jax.Array) -> np.ndarray:
            host, *arguments = _unpack(np.asarray(words), question_shapes)
            return _pack(function(_BRIDGES[int(host)], *arguments), np)

        words = jax.lax.cond(
            wanted.any() & sharding.leads_replica(),
            lambda: self._call_host(on_host, answer_shape, _pack(question, jnp)),
            lambda: jnp.zeros_like(answer_shape),
        )
        return _unpack(sharding.from_leader(words), blank)

    def act(self, state: View, outcome: jax.Array, served: View) -> Turn:
        """Returns the turn that the host has played.

        A mistake is a hash of a losing action, the page that it was taken on, and the score.
        """
        score = served.info.score.view(jnp.uint32)
        features = jnp.stack([*state.anchor, fingerprint(served.action.tokens), score])
        mistake = jnp.where(served.done & ~served.won, fingerprint(features), 0)
        return Turn(served, served.reward, served.action, mistake, served.choice)

    def observation(self, state: View) -> Ids:
        return state.summary

    def board(self, state: View) -> jax.Array:
        shown = [state.page.text]
        if state.feedback is not None:
            shown.append(state.feedback)
        padded = [
            jnp.where(jnp.arange(len(tokens)) < length, tokens, -1) for tokens, length in shown
        ]
        return jnp.concatenate(padded)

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
        self.viewer.growing = frozenset(limits)

    def take_needs(self) -> list[tuple[str, int]]:
        return self.viewer.take_needs()

    def metric_names(self) -> list[str]:
        return sorted(self.viewer.metric_names)

    def close(self) -> None:
        self.bridge.close()

    def without_host(self) -> None:
        """Replaces the callback, which lowers only for a GPU that is present.

        XLA can predict the replacement's result no better than the callback's.
        """
        self._call_host = lambda _, answer, question: jnp.resize(question, answer.shape)

    def open_one(self, task_key: jax.Array, split: Split, slot: int = 0) -> View:
        return _single_lane(self.bridge.open(split, slot, np.ones(1, bool), task_key[None]))

    def reopen_one(self, start: View, chosen: jax.Array, slot: int = 0) -> View:
        tasks = _as_one_lane((start.task, chosen))
        return _single_lane(self.bridge.reopen(self.split, slot, np.ones(1, bool), *tasks))

    def serve_one(self, reply: Ids, first: jax.Array, attempt: jax.Array, slot: int = 0) -> View:
        arguments = _as_one_lane((reply, first, attempt))
        return _single_lane(self.bridge.step(slot, np.ones(1, bool), *arguments))

    def unserved(self, state: View) -> View:
        return state

    def told(self, observation: Any, action: str | None) -> View:
        seen = Observation(observation) if isinstance(observation, str) else observation
        try:
            return _single_lane(self.bridge.told(checked(seen), action))
        except (TypeError, ValueError) as error:
            raise LamerError(f"This observation cannot be shown. {error}") from None

    def action_text(self, reply: Sequence[int], outcome: int) -> str:
        return self.bridge.action(reply)

    def legal_texts(self, state: View, first: bool) -> list[str]:
        return offered(self.bridge.listed_actions(0, first))

    def whole_actions(self, observation: Any) -> list[str]:
        return [action for action in getattr(observation, "actions", ()) if ANY_TEXT not in action]

    def canonical(self, typed: str) -> str | None:
        return typed or None


def sizes(prompt: PromptConfig, game: HostGame) -> Sizes:
    """Returns the most tokens of each part of a text environment's prompt."""
    page = prompt.observation_tokens, prompt.menu_tokens
    feedback = prompt.feedback_tokens if game.described.gives_feedback else 0
    return Sizes(prompt.summary_tokens, prompt.action_tokens, prompt.remark_tokens, page, feedback)


def _as_one_lane(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x)[None], tree)


def _single_lane(views: View) -> View:
    """Returns the view of a batch that has one lane, as JAX arrays."""
    return jax.tree.map(lambda x: jnp.asarray(x[0]), views)


def task_keys(key: jax.Array, numbers: np.ndarray | jax.Array) -> jax.Array:
    """Returns uint32[tasks, 3] for `HostGame.task`: a seed's two halves and the task's number."""
    seed = jnp.broadcast_to(jax.random.bits(key, (2,)), (len(numbers), 2))
    return jnp.column_stack([seed, jnp.asarray(numbers, jnp.uint32)])


def _pack(tree: Any, xp: ModuleType) -> Any:
    """Returns a pytree's leaves as one int32 vector. `xp` is `numpy` or `jax.numpy`.

    One vector takes one transfer, and the TPU compiler refuses a mix of ranks.
    """
    leaves = [xp.ravel(leaf) for leaf in jax.tree.leaves(tree)]
    words = [
        leaf.astype(np.int32) if leaf.dtype == bool else leaf.view(np.int32) for leaf in leaves
    ]
    return xp.concatenate(words)


def _unpack(words: Any, like: Any) -> Any:
    """Returns the pytree that `_pack` put into `words`, with the shapes and dtypes of `like`."""
    leaves, structure = jax.tree.flatten(like)
    parts = []
    start = 0
    for leaf in leaves:
        parts.append(words[start : start + leaf.size].reshape(leaf.shape))
        start += leaf.size
    return jax.tree.map(
        lambda part, leaf: part != 0 if leaf.dtype == bool else part.view(leaf.dtype),
        jax.tree.unflatten(structure, parts),
        like,
    )
