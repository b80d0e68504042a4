"""Sokoban, on generated levels or on those of a file."""

import hashlib
from typing import Any

import jax
import numpy as np

from envs_jax import SokobanLevels, Split
from lamer_jax.tasks.jax_game import JaxEnvironment
from lamer_jax.text.sokoban import SokobanText


class SokobanEnvironment(JaxEnvironment):
    def rules(self) -> Any:
        config = self.config
        if config.levels is None:
            return super().rules()
        return SokobanLevels(config.levels, config.reward, config.max_moves, config.size)

    def worded(self, game: Any, turns: int, reasoning: bool, symbolic: bool) -> SokobanText:
        self.game, self.moves_per_turn = game, self.config.moves_per_turn
        return SokobanText(game, self.moves_per_turn, turns, reasoning, symbolic)

    def count_tasks(self, split: Split) -> int | None:
        if self.config.levels is None or self.config.version == 1:
            return None
        return len(self.game.indices(split))

    def eval_numbers(self, key: jax.Array, tasks: int) -> np.ndarray | None:
        """A level is drawn at random, so the draws of a level that has come are passed over."""
        count = self.count_tasks(self.style.split)
        if count is None:
            return None
        levels = self.game.indices(self.style.split)
        draw = jax.jit(jax.vmap(lambda task_key: jax.random.choice(task_key, levels)))
        first_draws: dict[int, int] = {}
        start, size = 0, max(4 * min(count, tasks), 256)
        while len(first_draws) < min(count, tasks):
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
