"""One run with its evaluations. What is done already is not done again."""

import dataclasses
import hashlib
import json
import sys
from typing import Any

import jax
from etils import epath

from lamer_jax.config import Config
from lamer_jax.errors import LamerError
from lamer_jax.run import hosts
from lamer_jax.run.evaluation import evaluate
from lamer_jax.run.scripted import CannotPlay, evaluate_player
from lamer_jax.run.trainer import train
from lamer_jax.run.workdir import Workdir, essentials


@dataclasses.dataclass(frozen=True)
class Training:
    config: Config
    folder: str

    def scores(self) -> list[dict[str, Any]] | None:
        """The evaluated rows of its metrics, or None while it is not finished."""
        workdir = Workdir(self.folder)
        workdir.check(self.config)
        rows = [row for row in workdir.rows() if "eval/pass@1" in row]
        reached = rows[-1]["step"] if rows else -1
        if reached > self.config.last_step:
            raise LamerError(
                f"{self.folder} has reached step {reached}. Raise train.steps to that, or choose "
                "another --out."
            )
        untrained = not reached and not self.config.warm_steps
        saved = untrained or (workdir.checkpoints / str(reached)).exists()
        return rows if reached == self.config.last_step and saved else None


@dataclasses.dataclass(frozen=True)
class Test:
    """An evaluation that no run logs: of a checkpoint, an untrained model or a scripted player."""

    config: Config
    folder: str  # where results are kept
    run: Training | None = None
    player: str | None = None

    @property
    def _file(self) -> epath.Path:
        trained = self.run and (essentials(self.run.config), self.run.config.last_step)
        content = json.dumps([essentials(self.config), trained, self.player], sort_keys=True)
        return epath.Path(self.folder) / f"{hashlib.sha256(content.encode()).hexdigest()[:16]}.json"

    def scores(self) -> list[dict[str, Any]] | None:
        try:
            return [json.loads(self._file.read_bytes())["metrics"]]
        except (FileNotFoundError, ValueError, LookupError):  # A kill may have cut it short.
            return None

    def measure(self) -> None:
        if self.player is None:
            row = evaluate(self.config, self.run.folder if self.run else None)
        else:
            try:
                row = evaluate_player(self.config, self.player)
            except CannotPlay as error:
                row = {"left_out": str(error)}
        hosts.by_leader(self._keep, row)

    def _keep(self, row: dict[str, Any]) -> None:
        subject = {"run": self.run and self.run.folder, "player": self.player}
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.write_text(
            json.dumps(subject | {"settings": essentials(self.config), "metrics": row}) + "\n"
        )


Source = Training | Test


def perform(source: Source) -> None:
    """With several processes, each calls this alike."""
    if isinstance(source, Training):
        train(source.config, source.folder)
    else:
        source.measure()
    jax.clear_caches()  # or a long study would keep every program that it has compiled


def describe(source: Source) -> str:
    if isinstance(source, Training):
        return source.folder
    return f"an evaluation of {source.player or (source.run.folder if source.run else 'the model')}"


def say(text: str) -> None:
    if hosts.leads():
        print(text, file=sys.stderr, flush=True)
