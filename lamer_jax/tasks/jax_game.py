"""A game in JAX, which is played inside the compiled trial."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from envs_jax import Split, players
from envs_jax.entries import find
from envs_jax.splits import mix
from lamer_jax.config import EnvConfig, PromptConfig, ReplyConfig
from lamer_jax.errors import LamerError
from lamer_jax.tasks import game_checks, plugins
from lamer_jax.tasks.environment import CannotPlay, Environment, Style, check_player
from lamer_jax.text import game_dialogue
from lamer_jax.text.game import TextGame
from lamer_jax.text.vocabulary import Vocabulary
from lamer_jax.text.wording import Phrasing

_SALTS = np.array([[0x9E3779B9], [0x7F4A7C15]], np.uint32)  # one for each half of a task's id


class JaxEnvironment(Environment):
    """A game whose rules are pure JAX functions."""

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
            self.has_wins = getattr(self.text.game, "has_wins", True)
            return
        try:
            game = self.rules()
            for split in ("train", style.split):  # Tracing finds a split with no tasks.
                jax.eval_shape(functools.partial(game.reset, split=split), jax.random.key(0))
        except ValueError as error:
            setting = "env.levels" if config.get("levels") else "env"
            raise LamerError(f"In {setting}: {error}") from None
        self.text = self.worded(game, style.trial.turns, style.phrasing)

    def identity(self) -> Hashable:
        """Returns a value that is equal for games which compile to the same programs.

        A user's game may read a global that has changed, which its source does not show. So its
        value includes a digest of what it computes.
        """
        if self.row.rules:
            return super().identity()
        text = self.text

        def use_game(key: jax.Array, action: jax.Array) -> tuple:
            starts = [text.game.reset(key, split) for split in ("train", self.style.split)]
            state, reward = text.act(starts[0], action)
            return starts, state, reward, text.observe(state), text.legal(state), text.layout(state)

        program = plugins.program_digest(use_game, jax.random.key(0), np.int32(0))
        return super().identity(), program, tuple(text.game.marks), tuple(text.spellings)

    def largest_win(self) -> float | None:
        return self._largest_win

    def rules(self) -> Any:
        """Returns a new instance of the game's rules."""
        return find(self.entry)(**self.arguments())

    def worded(self, game: Any, turns: int, phrasing: Phrasing) -> TextGame:
        """Returns `game` with the wording that its row in the table of games names."""
        return find(str(self.row.wording))(game, turns, phrasing)

    def symbols(self) -> Sequence[str]:
        return game_dialogue.symbols(self.text)

    def dialogue(
        self, words: Vocabulary, prompt: PromptConfig, reply: ReplyConfig, eval_tasks: int
    ) -> game_dialogue.GameDialogue:
        return game_dialogue.GameDialogue(
            self.text, words, self.trial_rules, prompt, reply, self.style.split
        )

    def draw(self, key: jax.Array, split: Split) -> Any:
        return self.text.game.reset(key, split)

    def task_keys(self, key: jax.Array, numbers: np.ndarray) -> jax.Array:
        return game_dialogue.task_keys(key, numbers)

    def task_ids(self, keys: jax.Array, split: Split) -> np.ndarray:
        return np.ascontiguousarray(self._layout_hashes(keys, split)).view(np.uint64)[:, 0]

    def _hash_layouts(self, keys: jax.Array, split: Split) -> jax.Array:
        """Returns a hash of each task's layout in two halves, as uint32[tasks, 2]."""
        text = self.text
        codes = jax.vmap(lambda key: text.layout(text.game.reset(key, split)))(keys)[:, None]
        return jnp.where(codes != 0, mix(codes + _SALTS), 0).sum(-1)

    def written(self, start: Any) -> Any:
        """Checks a start that a user has written, and returns it as a state of the game.

        `start` is a state or, if the game can read one, a board as text or as a list of rows.
        """
        game = self.text.game
        if isinstance(start, list) and all(isinstance(row, str) for row in start):
            start = "\n".join(start)
        if isinstance(start, str) and self.row.board:
            try:
                start = find(self.row.board)(game, start)
            except ValueError as error:
                raise LamerError(f"This board cannot be played. {error}") from None
        like = jax.eval_shape(lambda: game.reset(jax.random.key(0), "train"))
        given_shapes = jax.tree.flatten(jax.tree.map(np.shape, start))
        expected_shapes = jax.tree.flatten(jax.tree.map(np.shape, like))
        if given_shapes != expected_shapes:
            board = "a board as text (docs/trials.md), or " if self.row.board else ""
            raise LamerError(
                f"This {type(start).__name__} is no start of {self.config.name}. Give {board}one "
                "state of the run's game. The state must be of its size and unbatched, like those "
                "that the game's reset returns."
            )
        if start.done:
            raise LamerError("This game is over before its first action. Give another start.")
        return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), start, like)

    def player(self, name: str) -> players.Player:
        check_player(self.config.name, name)
        with refusal(name):
            return getattr(players, name)(self.text.game)


@contextlib.contextmanager
def refusal(name: str) -> Iterator[None]:
    """Turns a `ValueError` from building or tracing a scripted player into `CannotPlay`."""
    try:
        yield
    except ValueError as error:
        raise CannotPlay(f"{name} cannot play this game. {error}") from None
