"""From a study's arms to runs and evaluations. Studies with one folder share their runs."""

import dataclasses
import hashlib
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lamer_jax.config import Config
from lamer_jax.config.files import entries, environments, flatten, read_config
from lamer_jax.config.mix import MIX
from lamer_jax.errors import LamerError
from lamer_jax.experiment.environments import open_environment
from lamer_jax.studies.arms import Arm
from lamer_jax.studies.jobs import Source, Test, Training

_LONGEST_NAME = 255  # of a folder


class Cell(NamedTuple):
    """One arm at one seed."""

    arm: Arm
    seed: int
    source: Source


@dataclasses.dataclass(frozen=True)
class Setup:
    """What all arms start from. An arm's settings win over `overrides`, and those over `tuned`."""

    source: str  # a preset or a file
    overrides: Mapping[str, Any]
    tuned: Mapping[str, Mapping[str, Any]]  # by method
    out: str

    def config(self, method: str = "lamer", **settings: Any) -> Config:
        chosen = {**self.tuned.get(method, {}), **self.overrides, "method": method, **settings}
        return read_config(self.source, chosen)

    def cells(self, arms: Sequence[Arm], seeds: Sequence[int]) -> list[Cell]:
        """Checks every config, and every game that is only tested on, before anything runs."""
        for name, _, own in entries(self.config(), MIX):
            for key in (key for arm in arms for key in arm.train | arm.test if key in own):
                raise LamerError(f"This study sets {key} itself. Remove it from {name} in {MIX}.")
        cells = [
            Cell(arm, seed, self._source(arm, seed))
            for arm in arms
            for seed in seeds[: 1 if arm.scripted else arm.most_seeds]
        ]
        configs = (own for cell in cells for own in environments(cell.source.config).values())
        for config in {config.env: config for config in configs}.values():
            open_environment(config)
        return cells

    def _source(self, arm: Arm, seed: int) -> Source:
        method, kept = "lamer" if arm.scripted else arm.agent, f"{self.out}/evaluations"
        trained = self.config(method, seed=seed, **arm.train)
        tested = self.config(method, seed=seed, **arm.train | arm.test)
        if arm.scripted:
            return Test(tested, kept, player=arm.agent)
        if arm.untrained or (
            tested != trained and not (trained.last_step or trained.starts_trained)
        ):
            cold = {"train.warm_start.steps": 0, "train.init_from": None, "train.init_step": None}
            return Test(self.config(method, seed=seed, **arm.train | arm.test | cold), kept)
        run = Training(trained, f"{self.out}/runs/{self._name(trained)}/seed-{seed}")
        return run if tested == trained else Test(tested, kept, run)

    def _name(self, config: Config) -> str:
        """The method, and the settings that the study or the tuning has changed."""
        plain = dataclasses.replace(self, tuned={}).config(config.method, seed=config.seed)
        before = flatten(plain)
        changed = [f"{k}={v}" for k, v in flatten(config).items() if v != before[k]]
        name = urllib.parse.quote(",".join([config.method, *changed]), safe=",=")
        digest = hashlib.sha256(name.encode()).hexdigest()[:16]
        return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 17]}-{digest}"
