"""The jobs of a study: training runs and evaluations. A finished job is not done again."""

import dataclasses
import functools
import hashlib
import json
from typing import Any

from etils import epath

from lamer_jax import console
from lamer_jax.algorithm.environments import code_digests, environment_digests, open_members
from lamer_jax.algorithm.models import find_model
from lamer_jax.config import Config
from lamer_jax.config.comparing import essentials
from lamer_jax.config.overrides import environments
from lamer_jax.errors import LamerError
from lamer_jax.evaluation.intervals import Outcomes
from lamer_jax.storage import digests, results, store
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tasks.environment import CannotPlay
from lamer_jax.tools import outside
from lamer_jax.tools.evaluate import evaluated, with_caveats
from lamer_jax.training.callback import STOP
from lamer_jax.training.trainer import train


@dataclasses.dataclass(frozen=True)
class Training:
    """A training run, whose workdir is `folder`."""

    config: Config
    folder: str

    def scores(self) -> list[dict[str, Any]] | None:
        """Returns the metrics of the run's evaluated steps, or None while it is not finished.

        Raises a `LamerError` if the folder holds a run that does not match this one.
        """
        workdir = Workdir(self.folder)
        store.check(workdir, self.config, {})
        run = results.of_run(workdir)
        stored = workdir.completed(self.config)
        self._check_wording(stored)
        self._check_digests(run["digests"], stored)
        rows = run["rows"]
        reached = rows[-1]["step"] if rows else -1
        if reached > self.config.last_step:
            raise LamerError(
                f"The run in {self.folder} has reached step {reached}, but the study ends at step "
                f"{self.config.last_step}. Raise train.steps to {reached}, or choose another "
                "--out."
            )
        if not rows:
            return None
        same_callback = run["callback"] == self.config.train.callback
        stopped = bool(rows[-1].get(STOP)) and same_callback
        ended = stopped or reached == self.config.last_step
        untrained = reached == 0 and not self.config.starts_trained
        return rows if ended and (untrained or run["saved"]) else None

    def outcomes(self) -> Outcomes | None:
        """Returns the last evaluation's outcomes by task. Runs of version 0.1.0 have none."""
        stored = results.of_run(Workdir(self.folder))["outcomes"]
        return Outcomes.from_json(stored) if stored else None

    def _check_wording(self, stored: Config) -> None:
        """Raises if the run has other prompts than a new run of this study would get."""
        version = stored.prompt.version
        # From scratch, the versions differ only where an empty remark is all that is remembered.
        has_other_prompts = not stored.model.from_scratch or any(
            own.trial.memory == "reflections" for own in environments(stored).values()
        )
        if version != self.config.prompt.version and has_other_prompts:
            raise LamerError(
                f"The run in {self.folder} has the prompts of an earlier release, so it cannot "
                f"stand in one table with new runs. Give --config.prompt.version={version}, or "
                "choose another --out."
            )

    def _check_digests(self, stored: dict[str, str], config: Config) -> None:
        """Raises if the data, the code or the model has changed since the run began."""
        if not stored:
            return
        changed = digests.changed(stored, _digests(config))
        if changed:
            commit = stored.get("revision") if "revision" in changed else None
            undo = f"Give --config.model.revision={commit}" if commit else "Undo the change"
            raise LamerError(
                f"Since the run in {self.folder} began, this has changed: "
                f"{digests.describe(changed)}. The run therefore cannot stand in one table with "
                "new runs."
                f"{undo}, delete the run, or choose another --out."
            )


@dataclasses.dataclass(frozen=True)
class Test:
    """An evaluation that no run logs: of a checkpoint, an untrained model or a scripted player."""

    config: Config
    folder: str  # where results are kept
    run: Training | None = None
    player: str | None = None

    @property
    def _file(self) -> epath.Path:
        """The result's file, which is named by a digest of what is evaluated."""
        origin = (essentials(self.run.config), self.run.config.last_step) if self.run else None
        content = json.dumps([essentials(self.config), origin, self.player], sort_keys=True)
        digest = hashlib.sha256(content.encode()).hexdigest()[:16]
        return epath.Path(self.folder) / f"{digest}.json"

    def scores(self) -> list[dict[str, Any]] | None:
        """Returns the stored metrics as a list of one row.

        Returns None if there is no result yet for the data, code and model as they are now.
        """
        stored = results.read(self._file)
        if stored and stored.get("digests") == self._digests():
            return [stored["metrics"]]
        return None

    def outcomes(self) -> Outcomes | None:
        """Returns the stored outcomes by task, or None if the result has none."""
        stored = results.read(self._file)["outcomes"]
        return Outcomes.from_json(stored) if stored else None

    def measure(self) -> None:
        """Runs the evaluation and stores its result.

        If a scripted player cannot play, the result holds the reason under `left_out`.
        """
        row: dict[str, Any]
        if self.player is None:
            workdir = self.run.folder if self.run else None
            step, (row, outcomes) = evaluated(self.config, workdir, step=None, progress=True)
            self._keep({"step": step} | row, outcomes)
            return
        try:
            row, outcomes = outside.script_scores(self.config, self.player)
            self._keep(with_caveats(row), outcomes)
        except CannotPlay as error:
            self._keep({"left_out": str(error)}, None)

    def _digests(self) -> list[dict[str, str]]:
        """Returns the digests that the result depends on.

        They include the run's, because the run may have been deleted and made again.
        """
        run = [results.of_run(Workdir(self.run.folder))["digests"]] if self.run else []
        wording = [] if self.player else [{"prompt.version": str(self.config.prompt.version)}]
        return [_digests(self.config, with_model=self.player is None), *run, *wording]

    def _keep(self, row: dict[str, Any], outcomes: Outcomes | None) -> None:
        """Writes the result's file."""
        content = {
            "run": self.run.folder if self.run else None,
            "player": self.player,
            "settings": essentials(self.config),
            "digests": self._digests(),
            "metrics": row,
            "outcomes": outcomes.as_json() if outcomes else None,
        }
        results.write(self.folder, {self._file.name: f"{json.dumps(content)}\n".encode()})


def _digests(config: Config, with_model: bool = True) -> dict[str, str]:
    """Returns the digests that a new run of this config would have."""
    return _digests_at_any_seed(config.model_copy(update={"seed": 0}), with_model)


@functools.cache
def _digests_at_any_seed(config: Config, with_model: bool) -> dict[str, str]:
    members = open_members(config)
    model = find_model(config, members).digests() if with_model else {}
    return environment_digests(members) | model | code_digests(config)


def forget_digests() -> None:
    """Clears the cached digests, because files may change between one study and the next."""
    _digests_at_any_seed.cache_clear()


Source = Training | Test


def perform(source: Source) -> None:
    """Trains a run or runs an evaluation. With several processes, all must make the same call."""
    with console.output_diverted():
        if isinstance(source, Training):
            train(source.config, source.folder)
        else:
            source.measure()


def describe(source: Source, arm: str) -> str:
    """Returns the name of a job for progress messages. `arm` is the label of its arm, if any."""
    if isinstance(source, Training):
        return source.folder
    subject = source.player or (source.run.folder if source.run else "the model")
    if arm == subject:
        return f"an evaluation of {subject}"
    return f'an evaluation of {subject}, for the arm "{arm}"'
