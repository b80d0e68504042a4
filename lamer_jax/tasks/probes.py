"""A probe: a game whose optima are known."""

from typing import Any

from envs_jax import probes
from lamer_jax.errors import LamerError
from lamer_jax.tasks.jax_game import JaxEnvironment
from lamer_jax.text.probes import ProbeText


class ProbeEnvironment(JaxEnvironment):
    def worded(self, game: Any, turns: int, reasoning: bool, symbolic: bool) -> ProbeText:
        if turns < game.turns:
            raise LamerError(
                f"{self.config.name} cannot be won in {turns} turn(s). Set trial.turns to "
                f"{game.turns}."
            )
        self.game: probes.Probe = game
        return ProbeText(game, turns, reasoning, symbolic)

    def notes(self) -> list[str]:
        attempts = self.style.trial.attempts
        best, myopic = (solve(self.game, attempts)[-1] for solve in (probes.best, probes.myopic))
        return [
            f"The best pass@{attempts} is {best:.3f}, and {myopic:.3f} for a policy that makes the "
            "most of each attempt alone."
        ]
