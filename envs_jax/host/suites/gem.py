"""The games of GEM (Liu et al., 2025), from the package `gem-llm`."""

import re
import string
from typing import Any, ClassVar

from envs_jax.host.suites import sliding
from envs_jax.host.suites.base import ARROWS, Game, Step, Suite

_WORDS = ("corpora/words",)


class Gem(Suite):
    """One of GEM's games as a text environment.

    `id` names the game, and each task is one random seed. `options` override the arguments that the
    game is registered with. `version=1` also includes tasks that cannot be won, as lamer-jax 0.2.0
    did, for the runs of that release.
    """

    package = "gem"
    games: ClassVar = {
        "GuessTheNumber": Game(
            "number",
            lambda g: [range(g.min_number, g.max_number + 1)],
            lambda g: [g.min_number, g.max_number, g.game_number],
        ),
        "Mastermind": Game(
            "numbers",
            lambda g: [range(1, g.num_numbers + 1)] * g.code_length,
            lambda g: [g.num_numbers, g.game_code],
        ),
        "Minesweeper": Game(
            "command row column",
            lambda g: [["reveal"], range(g.rows), range(g.cols)],
            lambda g: g.grid,
            first_click=True,
        ),
        "FifteenPuzzle": Game(
            "direction",
            lambda g: [ARROWS],
            lambda g: g.board,
            winnable=lambda g: sliding.solvable(g.board, g.max_turns),
        ),
        "Sudoku": Game("row column number", lambda g: [range(1, g.scale + 1)] * 3, None),
        "TowerofHanoi": Game("source target", lambda g: ["ABC"] * 2, lambda g: g.board),
        "Game2048": Game("direction", lambda g: [ARROWS], lambda g: [g.target_tile, g.board]),
        "Sokoban": Game("direction", lambda g: [ARROWS], None),
        "Crosswords": Game(
            "row column letter", lambda g: [range(8), range(8), string.ascii_uppercase], None
        ),
        "Wordle": Game("word", lambda g: [g.available_words], lambda g: g.secret_word, _WORDS),
        "Hangman": Game(
            "letter or word", lambda g: [string.ascii_uppercase], lambda g: g.secret_word, _WORDS
        ),
        "WordSearch": Game(
            "start_row start_col end_row end_col", lambda g: [range(8)] * 4, None, _WORDS
        ),
    }
    unfit: ClassVar = {
        **dict.fromkeys(
            ("math:", "code:", "qa:", "logic:", "eval:"), "it would download a data set"
        ),
        "rg:": ("after many resets, the same seed gives a different question"),
    }

    def _registered(self) -> dict[str, tuple[str, dict[str, Any]]]:
        from gem.envs.registration import ENV_REGISTRY

        games = {id: (spec.entry_point, spec.kwargs) for id, spec in ENV_REGISTRY.items()}
        # Without a level, an id stands for the game with its class's defaults.
        defaults: dict[str, tuple[str, dict[str, Any]]] = {
            id.removesuffix("-easy"): (entry, {}) for id, (entry, _) in games.items()
        }
        return defaults | games

    def _start(self, seed: int) -> Step:
        text, info = self._game.reset(seed)
        return Step(_reworded(text), _reworded(info.get("suffix", "")))

    def _play(self, action: str) -> Step:
        text, reward, ended, truncated, info = self._game.step(f"\\boxed{{{action}}}")
        # The reward does not show a win: a timeout pays for a near miss, and a last move pays only
        # for itself.
        won = ended and text.startswith("Congratulations")
        board = _reworded(info.get("suffix", ""))
        return Step(_reworded(text), board, float(reward), ended or truncated, won)


def _reworded(text: str) -> str:
    """Returns `text` with GEM's boxed answers rewritten as action tags."""
    return re.sub(
        r"\\boxed\{([^{}]*)\}", lambda match: f"<action>{match[1] or '...'}</action>", text
    )
