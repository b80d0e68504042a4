"""Sokoban, on generated levels or on those of a file."""

import hashlib
import warnings
from typing import Any

from envs_jax import SokobanLevels
from lamer_jax import console
from lamer_jax.tasks.jax_game import JaxEnvironment
from lamer_jax.text.sokoban import SokobanText


class SokobanEnvironment(JaxEnvironment):
    def rules(self) -> Any:
        config = self.config
        if config.levels is None:
            return super().rules()
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as raised:
            game = SokobanLevels(config.levels, config.reward, config.max_moves, config.size)
        for warning in raised:
            console.say(f"Warning: {warning.message}")
        return game

    def worded(self, game: Any, turns: int, reasoning: bool, symbolic: bool) -> SokobanText:
        self.game, self.moves_per_turn = game, self.config.moves_per_turn
        return SokobanText(game, self.moves_per_turn, turns, reasoning, symbolic)

    def digests(self) -> dict[str, str]:
        if self.config.levels is None:
            return {}
        return {"levels": hashlib.sha256(self.game.boards.data).hexdigest()}

    def notes(self) -> list[str]:
        config, game, split, lines = self.config, self.game, self.style.split, []
        moves = min(config.max_moves, self.style.trial.turns * self.moves_per_turn)
        if config.levels is not None:
            counts = (f"{len(game.indices(s)):,} {s}" for s in ("train", "validation", "test"))
            lines.append(
                f"{config.levels}: {len(game):,} level(s) on {game.shape[0]}x{game.shape[1]} "
                f"cells; {', '.join(counts)}. An attempt has at most {moves} moves (trial.turns, "
                "env.moves_per_turn, env.max_moves)."
            )
            if borrowed := game._borrowed(split):
                lines.append(
                    f"So few levels leave the {split} split empty, so it has {borrowed} that any "
                    "larger collection would train on. They are held out from this file alone."
                )
        elif moves < config.max_solution:
            lines.append(
                f"An attempt has at most {moves} moves, so levels that need up to "
                f"{config.max_solution} (env.max_solution) cannot all be won."
            )
        if not game.exact:
            lines.append(
                "These levels are too large for the exact dead-end test. An attempt ends at a "
                "cornered or frozen box, and goes on at other dead ends."
            )
        return lines
