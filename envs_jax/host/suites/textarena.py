"""The one-player games of TextArena (Guertler et al., 2025), without its wrappers."""

import re
import string
from collections.abc import Callable
from typing import Any, ClassVar

from envs_jax.host.suites.base import ARROWS, Game, Step, Suite

_WORDS = ("corpora/words",)


def _state(*keys: str) -> Callable[[Any], Any]:
    """Returns a function that reads the values of `keys` from a game's state."""
    return lambda game: [game.state.game_state[key] for key in keys]


class TextArena(Suite):
    """One of TextArena's one-player games as a text environment.

    `id` names the game, and each task is one random seed. `options` override the arguments that the
    game is registered with. `version=1` also includes tasks that cannot be won, as lamer-jax 0.2.0
    did, for the runs of that release.
    """

    package = "textarena"
    games: ClassVar = {
        "GuessTheNumber": Game(
            "number", lambda g: [range(g.min_number, g.max_number + 1)], _state("game_number")
        ),
        "Mastermind": Game(
            "numbers",
            lambda g: [range(1, g.num_numbers + 1)] * g.code_length,
            _state("secret_code"),
        ),
        "Minesweeper": Game(
            "row col", lambda g: [range(g.rows), range(g.cols)], lambda g: g.grid, first_click=True
        ),
        "Sudoku": Game("row column number", lambda g: [range(1, 10)] * 3, None),
        "FrozenLake": Game("direction", lambda g: [ARROWS], _state("grid", "player_pos")),
        "LightsOut": Game("row col", lambda g: [range(g.size)] * 2, _state("grid")),
        "TowerOfHanoi": Game("source target", lambda g: ["ABC"] * 2, _state("towers")),
        "2048": Game("direction", lambda g: [ARROWS], _state("board")),
        "Sokoban": Game("direction", lambda g: [ARROWS], None),
        # The package lacks the jumps along the bottom row, without which there is no solution.
        "PegJump": Game(
            "from to", lambda g: [range(1, 16)] * 2, _state("board"), winnable=lambda g: False
        ),
        "Secretary": Game(
            "accept or continue", lambda g: [("accept", "continue")], _state("draws")
        ),
        "Crosswords": Game(
            "row column letter", lambda g: [range(8), range(8), string.ascii_uppercase], None
        ),
        "Hangman": Game(
            "letter or word", lambda g: [string.ascii_uppercase], _state("target_word"), _WORDS
        ),
        "Wordle": Game(
            "word",
            lambda g: [g.word_list],
            _state("secret_word"),
            (*_WORDS, "taggers/averaged_perceptron_tagger_eng"),
        ),
    }
    unfit: ClassVar = {
        **dict.fromkeys(("GuessWho", "TwentyQuestions"), "it calls a model on the internet"),
        **dict.fromkeys(("Countdown", "Cryptarithm"), "the package garbles its messages"),
        **dict.fromkeys(("Bandit", "FifteenPuzzle"), "the package never reports its win"),
        **dict.fromkeys(
            ("Blackjack", "UltimateTexasHoldem", "Set-", "Klondike"),
            "it has only a score, and cannot be won",
        ),
    }

    def _registered(self) -> dict[str, tuple[str, dict[str, Any]]]:
        from textarena.envs.registration import ENV_REGISTRY

        return {id: (spec.entry_point, spec.kwargs) for id, spec in ENV_REGISTRY.items()}

    def _start(self, seed: int) -> Step:
        self._game.reset(num_players=1, seed=seed)
        self._board = ""
        return Step(self._read_messages(), self._board)

    def _play(self, action: str) -> Step:
        done, _ = self._game.step(f"[{action}]")
        messages = self._read_messages()
        if not done:
            return Step(messages, self._board)
        # Why the game has ended is not shown: that may name the answer.
        rewards, info = self._game.close()
        cut_short = info[0]["invalid_move"] or "limit" in (info[0].get("reason") or "").lower()
        won = rewards[0] >= 1 and not cut_short
        ending = f"{messages}\nYou have {'won' if won else 'lost'}."
        return Step(ending, self._board, float(rewards[0]), True, won)

    def _read_messages(self) -> str:
        """Returns the messages since the last call. A board among them is stored in `_board`."""
        messages = []
        for _, text, kind in self._game.get_observation()[1]:
            if kind.name == "GAME_BOARD":
                self._board = re.sub("(?m)^Available Actions.*", lambda x: _reworded(x[0]), text)
            elif kind.name != "PLAYER_ACTION":
                messages.append(_reworded(text) if kind.name in ("PROMPT", "GAME_ADMIN") else text)
        return "\n".join(messages)


def _reworded(text: str) -> str:
    """Returns `text` with TextArena's square brackets rewritten as action tags."""
    text = re.sub("squared? brackets?", "action tags", text)
    return re.sub(r"\[([^][\n]+)\]", r"<action>\1</action>", text)
