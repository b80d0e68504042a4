"""Plans the runs and evaluations of a study's arms. Studies in one folder share their runs."""

import dataclasses
import hashlib
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lamer_jax.algorithm.environments import open_environment
from lamer_jax.config import Config
from lamer_jax.config.files import read_config
from lamer_jax.config.mix import MIX
from lamer_jax.config.overrides import environments, flatten
from lamer_jax.errors import LamerError
from lamer_jax.studies.arms import Arm
from lamer_jax.studies.jobs import Source, Test, Training

_LONGEST_NAME = 255  # characters in a folder's name


class Cell(NamedTuple):
    """One arm at one seed, with the run or the evaluation that gives its scores."""

    arm: Arm
    seed: int
    source: Source


@dataclasses.dataclass(frozen=True)
class Setup:
    """What all arms start from. An arm's settings override `overrides`, which override `tuned`."""

    source: str  # a preset or a file
    overrides: Mapping[str, Any]
    tuned: Mapping[str, Mapping[str, Any]]  # by method
    out: str

    def config(self, method: str = "lamer", **settings: Any) -> Config:
        """Returns the config of a method, with `settings` applied last."""
        chosen = {**self.tuned.get(method, {}), **self.overrides, "method": method, **settings}
        return read_config(self.source, chosen)

    def cells(self, arms: Sequence[Arm], seeds: Sequence[int]) -> list[Cell]:
        """Returns a cell for each arm and each of its seeds. A scripted player gets one seed.

        This checks every config before anything runs, and every game, even one that is only tested
        on.
        """
        self._check_mix(arms)
        cells = []
        for arm in arms:
            most_seeds = 1 if arm.scripted else arm.most_seeds
            for seed in seeds[:most_seeds]:
                cells.append(Cell(arm, seed, self._source(arm, seed)))
        config_by_env = {}
        for cell in cells:
            for config in environments(cell.source.config).values():
                config_by_env[config.env] = config
        for config in config_by_env.values():
            open_environment(config)
        return cells

    def _check_mix(self, arms: Sequence[Arm]) -> None:
        """Raises if an entry of `train.mix` sets a key that an arm also sets."""
        for name, _, entry_settings in self.config().train.mix:
            for arm in arms:
                for key in arm.train | arm.test:
                    if key in entry_settings:
                        raise LamerError(
                            f"This study sets {key} itself. Remove it from {name} in {MIX}."
                        )

    def _source(self, arm: Arm, seed: int) -> Source:
        """Returns the run or the evaluation that gives an arm its scores at one seed."""
        method = "lamer" if arm.scripted else arm.agent
        evaluations = f"{self.out}/evaluations"
        test_settings = arm.train | arm.test
        trained = self.config(method, seed=seed, **arm.train)
        tested = self.config(method, seed=seed, **test_settings)
        if arm.scripted:
            return Test(tested, evaluations, player=arm.agent)
        if arm.untrained or (
            tested != trained and not (trained.last_step or trained.starts_trained)
        ):
            cold = {"train.warm_start.steps": 0, "train.init_from": None, "train.init_step": None}
            return Test(self.config(method, seed=seed, **(test_settings | cold)), evaluations)
        run = Training(trained, f"{self.out}/runs/{self._name(trained)}/seed-{seed}")
        return run if tested == trained else Test(tested, evaluations, run)

    def _name(self, config: Config) -> str:
        """Returns the name of the folder that holds a config's runs, one for each seed.

        It lists the method, and the settings that the study or the tuning has changed. A name that
        is too long is cut, and ends in a digest.
        """
        untuned = dataclasses.replace(self, tuned={})
        base = flatten(untuned.config(config.method, seed=config.seed))
        changed = [f"{key}={value}" for key, value in flatten(config).items() if value != base[key]]
        name = urllib.parse.quote(",".join([config.method, *changed]), safe=",=")
        if len(name) <= _LONGEST_NAME:
            return name
        suffix = "-" + hashlib.sha256(name.encode()).hexdigest()[:16]
        return name[: _LONGEST_NAME - len(suffix)] + suffix
