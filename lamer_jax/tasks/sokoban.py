"""Sokoban, on generated levels or on those of a file."""

import hashlib
from typing import Any

import jax
import numpy as np

from envs_jax import SokobanLevels, Split
from lamer_jax.config.env import SokobanConfig
from lamer_jax.tasks.jax_game import JaxEnvironment
from lamer_jax.text.sokoban import SokobanText
from lamer_jax.text.wording import Phrasing


class SokobanEnvironment(JaxEnvironment):
    """Sokoban, whose levels come from `env.levels` if that is set, and are generated otherwise."""

    config: SokobanConfig

    def rules(self) -> Any:
        config = self.config
        if config.levels is None:
            return super().rules()
        return SokobanLevels(config.levels, config.reward, config.max_moves, config.size)

    def worded(self, game: Any, turns: int, phrasing: Phrasing) -> SokobanText:
        self.game = game
        self.moves_per_turn = self.config.moves_per_turn
        return SokobanText(game, self.moves_per_turn, turns, phrasing)

    def count_tasks(self, split: Split) -> int | None:
        if self.config.levels is None or self.config.version == 1:
            return None
        return len(self.game.indices(split))

    def eval_numbers(self, key: jax.Array, tasks: int) -> np.ndarray | None:
        """Returns task numbers, int[tasks], that use each level once before any repeats.

        Each number draws a level at random, so a number whose level has already come is skipped.
        The result is None if the levels are not listed.
        """
        count = self.count_tasks(self.style.split)
        if count is None:
            return None
        levels = self.game.indices(self.style.split)
        draw = jax.jit(jax.vmap(lambda task_key: jax.random.choice(task_key, levels)))
        first_draws: dict[int, int] = {}
        distinct_levels = min(count, tasks)
        size = max(4 * distinct_levels, 256)
        start = 0
        while len(first_draws) < distinct_levels:
            drawn = draw(self.task_keys(key, start + np.arange(size)))
            for number, level in enumerate(drawn.tolist(), start):
                first_draws.setdefault(level, number)
            start += size
        return np.resize(list(first_draws.values()), tasks)

    def digests(self) -> dict[str, str]:
        if self.config.levels is None:
            return {}
        return {"levels": hashlib.sha256(self.game.boards.data).hexdigest()}

    def notes(self) -> list[str]:
        config = self.config
        game = self.game
        split = self.style.split
        lines = []
        moves = min(config.max_moves, self.style.trial.turns * self.moves_per_turn)
        if config.levels is not None:
            counts = (f"{len(game.indices(s)):,} {s}" for s in ("train", "validation", "test"))
            lines.append(
                f"{config.levels}: {len(game):,} level(s) on {game.shape[0]}x{game.shape[1]} "
                f"cells; {', '.join(counts)}. An attempt has at most {moves} moves (trial.turns, "
                "env.moves_per_turn, env.max_moves)."
            )
            borrowed = game._borrowed(split)
            if borrowed:
                lines.append(
                    f"The file has so few levels that the {split} split would be empty, so it "
                    f"takes {borrowed} level(s) that any larger collection would train on. These "
                    "levels are held out only in runs on this file."
                )
        elif moves < config.max_solution:
            lines.append(
                f"An attempt has at most {moves} moves, so levels that need up to "
                f"{config.max_solution} (env.max_solution) cannot all be won."
            )
        if not game.exact:
            lines.append(
                "These levels are too large for the exact dead-end test. An attempt ends at a "
                "cornered or frozen box, but continues at other dead ends."
            )
        return lines
