"""The environment for probes, which are games whose optimal policies are known."""

from typing import Any

from envs_jax import probes
from envs_jax.entries import find
from lamer_jax.config import EnvConfig
from lamer_jax.config.games import GAMES
from lamer_jax.errors import LamerError
from lamer_jax.tasks.jax_game import JaxEnvironment
from lamer_jax.text.probes import ProbeText
from lamer_jax.text.wording import Phrasing


def probe_of(config: EnvConfig) -> probes.Probe:
    """Returns the probe that a config's section `env` describes."""
    row = GAMES[config.name]
    return find(str(row.rules))(**row.arguments_from(config))


def optima_in_words(game: probes.Probe, attempts: int) -> str:
    """Returns a sentence with the last pass@k of the best and of the myopic policy."""
    best = probes.best(game, attempts)[-1]
    myopic = probes.myopic(game, attempts)[-1]
    return (
        f"The best pass@{attempts} is {best:.3f}, and {myopic:.3f} for a policy that makes the "
        "most of each attempt alone."
    )


class ProbeEnvironment(JaxEnvironment):
    """A probe, whose notes give the best score that a policy can reach."""

    def worded(self, game: Any, turns: int, phrasing: Phrasing) -> ProbeText:
        if turns < game.turns:
            raise LamerError(
                f"{self.config.name} cannot be won in {turns} turn(s). Set trial.turns to "
                f"{game.turns}."
            )
        self.game: probes.Probe = game
        return ProbeText(game, turns, phrasing)

    def notes(self) -> list[str]:
        if self.trial_rules.chooses_starts:  # The optima are for attempts at one task.
            return []
        return [optima_in_words(self.game, self.style.trial.attempts)]
