"""A run's experiments: one for each of its environments, all on the same model and mesh."""

import copy
from typing import Any, Self

from lamer_jax.config import Config, mix
from lamer_jax.config.files import entries, with_chosen
from lamer_jax.errors import LamerError
from lamer_jax.experiment.environments import (
    code_digests,
    environment_digests,
    open_members,
    playable,
)
from lamer_jax.experiment.programs import Experiment


class Mix:
    """A plain run is a mix of one. A step trains on one environment, so no shape ever changes."""

    def __init__(self, config: Config, **options: Any) -> None:
        """`options` are those of `Experiment`."""
        self.first = first = Experiment(config, **options)  # for all that concerns only the model
        self.config = config = first.whole
        others = [Experiment(config, beside=(first, m), **options) for m in first.members[1:]]
        self.experiments = {each.name: each for each in (first, *others)}
        self.trained = [each for each in self.experiments.values() if each.trains]
        self._schedule = mix.Schedule(entries(config, mix.MIX))

    def varied(self, config: Config) -> Self:
        """The same environments and programs, for a config of the same `structure`."""
        other = copy.copy(self)
        other.config = with_chosen(config, self.first.measured)
        members = [playable(m) for m in open_members(other.config, known=self.first.members)]
        other.experiments = {m.name: self.experiments[m.name].varied(m, members) for m in members}
        other.first, other.trained = other.named(None), [other.named(e.name) for e in self.trained]
        return other

    def at(self, step: int) -> Experiment:
        """The one that this step trains on."""
        return self.experiments[self._schedule(step)]

    def shows_trials(self, step: int, every: int) -> bool:
        """At each environment's first step, and its first from each multiple of `every` on."""
        since = range(max(step - step % every, 1), step)
        return all(self._schedule(earlier) != self._schedule(step) for earlier in reversed(since))

    def named(self, name: str | None) -> Experiment:
        return self.experiments[choose(list(self.experiments), name)]

    def describe_sizes(self) -> str:
        """Returns a sentence with the sizes of each environment that trains."""
        return " ".join(
            f"Sizes of {each.name}: {each.sizes}." if each.name else f"Sizes: {each.sizes}."
            for each in self.trained
        )

    def digests(self) -> dict[str, str]:
        """Of what decides a run's meaning but is not in its config."""
        first = self.first
        return (
            environment_digests(first.members) | first.source.digests() | code_digests(self.config)
        )

    def close(self) -> None:
        for experiment in self.experiments.values():
            experiment.close()


def choose(names: list[str], name: str | None) -> str:
    """The environment that a user has asked for; by default the first."""
    if name is not None and name not in names:
        known = ", ".join(filter(None, names))
        mend = f"Choose from {known}" if known else "It has only one: leave that out"
        raise LamerError(f"This run has no environment {name!r}. {mend}.")
    return names[0] if name is None else name
