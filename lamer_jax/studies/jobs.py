"""One run with its evaluations. What is done already is not done again."""

import dataclasses
import functools
import hashlib
import json
from typing import Any

from etils import epath

from lamer_jax import console
from lamer_jax.config import Config
from lamer_jax.errors import LamerError
from lamer_jax.evaluation.intervals import Outcomes
from lamer_jax.experiment.environments import code_digests, environment_digests, open_members
from lamer_jax.experiment.models import find_model
from lamer_jax.experiment.startup import Reuse
from lamer_jax.storage import digests, results, store
from lamer_jax.storage.workdir import Workdir, essentials
from lamer_jax.tasks.environment import CannotPlay
from lamer_jax.tools import scripted
from lamer_jax.tools.evaluate import evaluated
from lamer_jax.training.callback import STOP
from lamer_jax.training.trainer import trained


@dataclasses.dataclass(frozen=True)
class Training:
    config: Config
    folder: str

    def scores(self) -> list[dict[str, Any]] | None:
        """The evaluated rows of its metrics, or None while it is not finished."""
        workdir = Workdir(self.folder)
        store.check(workdir, self.config, {})
        run, config = results.of_run(workdir), workdir.completed(self.config)
        if run["digests"] and (changed := digests.changed(run["digests"], _digests(config))):
            commit = run["digests"].get("revision") if "revision" in changed else None
            undo = f"Give --config.model.revision={commit}" if commit else "Put that back"
            raise LamerError(
                f"Since the run in {self.folder} began, this has changed: "
                f"{digests.describe(changed)}. It cannot stand in one table with new runs. "
                f"{undo}, delete the run, or choose another --out."
            )
        rows = run["rows"]
        reached = rows[-1]["step"] if rows else -1
        if reached > self.config.last_step:
            raise LamerError(
                f"{self.folder} has reached step {reached}. Raise train.steps to that, or choose "
                "another --out."
            )
        untrained = not reached and not self.config.starts_trained
        stopped = rows and rows[-1].get(STOP) and run["callback"] == self.config.train.callback
        ended = stopped or reached == self.config.last_step
        return rows if ended and (untrained or run["saved"]) else None

    def outcomes(self) -> Outcomes | None:
        """Of its last evaluation. Runs of version 0.1.0 have none."""
        stored = results.of_run(Workdir(self.folder))["outcomes"]
        return Outcomes.from_json(stored) if stored else None


@dataclasses.dataclass(frozen=True)
class Test:
    """An evaluation that no run logs: of a checkpoint, an untrained model or a scripted player."""

    config: Config
    folder: str  # where results are kept
    run: Training | None = None
    player: str | None = None

    @property
    def _file(self) -> epath.Path:
        origin = self.run and (essentials(self.run.config), self.run.config.last_step)
        content = json.dumps([essentials(self.config), origin, self.player], sort_keys=True)
        return epath.Path(self.folder) / f"{hashlib.sha256(content.encode()).hexdigest()[:16]}.json"

    def scores(self) -> list[dict[str, Any]] | None:
        """None if there is no result yet for the data, code and model as they are now."""
        stored = results.read(self._file)
        return [stored["metrics"]] if stored and stored.get("digests") == self._digests() else None

    def outcomes(self) -> Outcomes | None:
        stored = results.read(self._file)["outcomes"]
        return Outcomes.from_json(stored) if stored else None

    def measure(self, reuse: Reuse) -> None:
        row: dict[str, Any]
        if self.player is None:
            workdir = self.run.folder if self.run else None
            step, (row, outcomes) = evaluated(self.config, workdir, None, True, reuse=reuse)
            self._keep({"step": step} | row, outcomes)
            return
        try:
            self._keep(*scripted.scores(self.config, self.player))
        except CannotPlay as error:
            self._keep({"left_out": str(error)}, None)

    def _digests(self) -> list[dict[str, str]]:
        """Also the run's, which may have been deleted and made again."""
        run = [results.of_run(Workdir(self.run.folder))["digests"]] if self.run else []
        return [_digests(self.config, with_model=self.player is None), *run]

    def _keep(self, row: dict[str, Any], outcomes: Outcomes | None) -> None:
        content = {
            "run": self.run and self.run.folder,
            "player": self.player,
            "settings": essentials(self.config),
            "digests": self._digests(),
            "metrics": row,
            "outcomes": outcomes and outcomes.as_json(),
        }
        results.write(self.folder, {self._file.name: f"{json.dumps(content)}\n".encode()})


def _digests(config: Config, with_model: bool = True) -> dict[str, str]:
    """Those that a new run of this config would have."""
    return _digests_at_any_seed(config.model_copy(update={"seed": 0}), with_model)


@functools.cache
def _digests_at_any_seed(config: Config, with_model: bool) -> dict[str, str]:
    members = open_members(config)
    model = find_model(config, members).digests() if with_model else {}
    return environment_digests(members) | model | code_digests(config)


def forget_digests() -> None:
    """They hold for one study. Files may change before the next."""
    _digests_at_any_seed.cache_clear()


Source = Training | Test


def perform(source: Source, reuse: Reuse) -> None:
    """With several processes, each calls this alike."""
    with console.output_diverted():
        if isinstance(source, Training):
            trained(source.config, source.folder, True, reuse=reuse)
        else:
            source.measure(reuse)


def describe(source: Source) -> str:
    if isinstance(source, Training):
        return source.folder
    return f"an evaluation of {source.player or (source.run.folder if source.run else 'the model')}"
