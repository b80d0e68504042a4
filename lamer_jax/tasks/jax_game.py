"""A game in JAX, which is played inside the compiled trial."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import Split, players
from envs_jax.entries import find
from envs_jax.splits import mix
from lamer_jax.config import EnvConfig, PromptConfig, ReplyConfig
from lamer_jax.errors import LamerError
from lamer_jax.rollout import scripted
from lamer_jax.rollout.attempts import Attempts, path
from lamer_jax.tasks import game_checks
from lamer_jax.tasks.environment import CannotPlay, Environment, Style
from lamer_jax.text import game_dialogue
from lamer_jax.text.game import TextGame
from lamer_jax.text.vocabulary import Vocabulary

_PLAYED_AT_ONCE = 64  # A player's tables can take megabytes for each trial.
_SALTS = np.array([[0x9E3779B9], [0x7F4A7C15]], np.uint32)


class JaxEnvironment(Environment):
    text: TextGame
    _largest_win: float | None = None

    def __init__(self, config: EnvConfig, style: Style) -> None:
        super().__init__(config, style)
        self._layout_hashes = jax.jit(self._hash_layouts, static_argnums=1)
        self.splits_are_apart = self.row.rules is not None
        if self.row.wording is None and self.row.environment is None:
            checked = game_checks.checked_text(self.entry, self.arguments(), config, style)
            self.text, self._largest_win = checked
            self.has_splits = getattr(self.text.game, "has_splits", True)
            return
        try:
            game = self.rules()
            for split in ("train", style.split):  # Tracing finds a split with no tasks.
                jax.eval_shape(functools.partial(game.reset, split=split), jax.random.key(0))
        except ValueError as error:
            raise LamerError(f"In {'env.levels' if config.levels else 'env'}: {error}") from None
        self.text = self.worded(game, style.trial.turns, style.reasoning, style.symbolic)

    def largest_win(self) -> float | None:
        return self._largest_win

    def rules(self) -> Any:
        return find(self.entry)(**self.arguments())

    def worded(self, game: Any, turns: int, reasoning: bool, symbolic: bool) -> TextGame:
        return find(str(self.row.wording))(game, turns, reasoning, symbolic)

    def symbols(self) -> Sequence[str]:
        return game_dialogue.symbols(self.text)

    def dialogue(
        self, words: Vocabulary, prompt: PromptConfig, reply: ReplyConfig, eval_tasks: int
    ) -> game_dialogue.GameDialogue:
        return game_dialogue.GameDialogue(self.text, words, self.style.trial, prompt, reply)

    def task_keys(self, key: jax.Array, numbers: np.ndarray) -> jax.Array:
        return game_dialogue.task_keys(key, numbers)

    def task_ids(self, keys: jax.Array, split: Split) -> np.ndarray:
        return np.ascontiguousarray(self._layout_hashes(keys, split)).view(np.uint64)[:, 0]

    def _hash_layouts(self, keys: jax.Array, split: Split) -> jax.Array:
        """uint32[tasks, 2]"""
        text = self.text
        codes = jax.vmap(lambda key: text.layout(text.game.reset(key, split)))(keys)[:, None]
        return jnp.where(codes != 0, mix(codes + _SALTS), 0).sum(-1)

    def written(self, start: Any) -> Any:
        """A state of the game or, if the game can read one, a board as text or as its rows."""
        game = self.text.game
        if isinstance(start, list) and all(isinstance(row, str) for row in start):
            start = "\n".join(start)
        if isinstance(start, str) and self.row.board:
            try:
                start = find(self.row.board)(game, start)
            except ValueError as error:
                raise LamerError(f"This board cannot be played. {error}") from None
        like = jax.eval_shape(lambda: game.reset(jax.random.key(0), "train"))
        forms = (jax.tree.flatten(jax.tree.map(np.shape, each)) for each in (start, like))
        if next(forms) != next(forms):
            board = "a board as text (docs/trials.md), or " * bool(self.row.board)
            raise LamerError(
                f"This {type(start).__name__} is no start of {self.config.name}. Give {board}one "
                "state of the run's game, of its size, as its reset returns it."
            )
        if start.done:
            raise LamerError("This game is over before its first action. Give another start.")
        return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), start, like)

    def player(self, name: str) -> players.Player:
        self.check_player(name)
        with _refusal(name):
            return getattr(players, name)(self.text.game)

    def play(self, name: str, keys: jax.Array, seed: int, batch: int) -> Attempts:
        text, rules, player = self.text, self.style.trial, self.player(name)

        @jax.jit
        @jax.vmap
        def some_trials(task_key: jax.Array, number: jax.Array) -> tuple:
            key = jax.random.fold_in(jax.random.key(np.uint32(seed)), number)
            moves = jax.random.split(key, (rules.attempts, rules.turns, self.moves_per_turn))
            start = text.game.reset(task_key, self.style.split)
            end, actions, live = scripted.trial(text, rules, player, start, moves)
            mistakes = jax.vmap(functools.partial(game_dialogue.mistake, text))(end)
            return end.won, mistakes * live[:, 0], actions, live

        numbers = np.arange(len(keys) + -len(keys) % _PLAYED_AT_ONCE).reshape(-1, _PLAYED_AT_ONCE)
        with _refusal(name):
            parts = jax.device_get([some_trials(keys[row % len(keys)], row) for row in numbers])
        won, mistake, actions, live = (
            np.concatenate(x)[: len(keys)] for x in zip(*parts, strict=True)
        )
        return Attempts(won, path(actions, live), mistake)


@contextlib.contextmanager
def _refusal(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CannotPlay(f"{name} cannot play this game. {error}") from None
