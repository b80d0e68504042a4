"""A run's folder, on a disk or in a bucket. It can be resumed whenever the process is killed."""

import codecs
import contextlib
import dataclasses
import errno
import fcntl
import hashlib
import json
import math
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pydantic
from etils import epath

from lamer_jax.config import Config, MeshConfig, trust
from lamer_jax.config.comparing import differences, growing_limits, with_choices_of
from lamer_jax.config.files import bucket_path, read_config, to_yaml
from lamer_jax.config.keys import ADJUSTABLE
from lamer_jax.config.loading import check_trust, refuse_idle
from lamer_jax.config.overrides import environments, unmeasured, with_overrides
from lamer_jax.errors import LamerError, first_line
from lamer_jax.storage import digests as digests_of
from lamer_jax.view.transcript import Transcript

FORMAT_VERSION = 1
_MAX_DEPTH = 4  # folders above a workdir, as in studies/NAME/runs/METHOD/seed-0
_STAMP_BYTES = 4096  # how much of the end of the metrics a stamp covers

# What a run that was killed before it wrote its config can have left.
_LEFTOVERS = {".lock", ".partial", "format.json", "digests.json"}


def read_transcripts(path: os.PathLike) -> Iterator[Transcript]:
    """Yields the trials in a JSON Lines file, as `Workdir.write_trials` writes it."""
    adapter = pydantic.TypeAdapter(Transcript)
    lines = epath.Path(path).read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n")
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield adapter.validate_python(json.loads(line))
        except ValueError:
            raise LamerError(
                f"{path} is damaged: line {number} is no trial record. Fix or delete that line."
            ) from None


class Workdir:
    """Reads and writes the files in a run's folder, for a single process.

    `storage/store.py` shares it among the processes of a run.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self.in_bucket = bucket_path(path) is not None
        local = os.path.expanduser(path)
        # pathlib turns gs://x into gs:/x, and epath takes /gs/x for gs://x.
        if not self.in_bucket and (":/" in local or "://" in str(epath.Path(local))):
            raise LamerError(
                f"The workdir {path} reads as a URL. Give a folder, or a gs:// path as a string."
            )
        self.path = epath.Path(local)
        self.absolute = str(self.path) if self.in_bucket else os.path.abspath(local)
        self.config_file = self.path / "config.yaml"
        self.checkpoints = self.path / "checkpoints"
        self._format = self.path / "format.json"
        self._digests = self.path / "digests.json"
        self._metrics = self.path / "metrics.jsonl"
        self._trials = self.path / "trials"
        self._outcomes = self.path / "outcomes.json"
        self._base_model = self.path / "base_model"

    def config(self) -> Config:
        """Returns the run's stored config. Raises an error if this release cannot read it."""
        try:
            version = int(json.loads(self._format.read_bytes())["version"])
        except (OSError, ValueError, LookupError, TypeError):
            raise LamerError(
                f"{self.path} is not a run's workdir: it has no readable format.json. Give the "
                "folder of an earlier run. To start a new run, give a new or empty folder."
            ) from None
        if version > FORMAT_VERSION:
            raise LamerError(
                f"{self.path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade lamer-jax."
            )
        return read_config(self.config_file, {})

    def config_here(
        self,
        overrides: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
        code: Sequence[str] = trust.OF_EVALUATION,
    ) -> Config:
        """Returns the run's config with overrides, and without the mesh of the run's devices.

        The user's code under the keys `code` is about to be imported, and so must be trusted.
        """
        overrides = overrides or {}
        unset_mesh = {f"mesh.{axis}": None for axis in MeshConfig.model_fields}
        config = with_overrides(self.config(), {**unset_mesh, **overrides})
        refuse_idle(config, overrides)
        check_trust(config, self.absolute, overrides, trust_remote_code, code)
        return config

    def completed(self, config: Config) -> Config:
        """Returns `config` with the values that this run has chosen for keys that are unset."""
        if not self.config_file.exists():
            return config
        return with_choices_of(self.config(), config)

    def check(self, config: Config, digests: dict[str, str] | None = None) -> None:
        """Raises an error if the folder is in use, or holds anything but this experiment."""
        if self.path.is_dir() and (self.path / ".lock").exists():
            with self._lock():
                pass
        self.check_content(config, digests or {})

    def check_content(self, config: Config, digests: dict[str, str]) -> None:
        """Raises an error if the folder holds anything but this experiment."""
        if self.path.exists() and not self.path.is_dir():
            raise LamerError(f"The workdir {self.path} is a file. Give a new or empty folder.")
        # An empty folder in a bucket is an object, which is listed under the folder's own name.
        harmless = _LEFTOVERS | ({self.path.name} if self.in_bucket else set())
        if not self.path.exists() or {p.name for p in self.path.iterdir()} <= harmless:
            return
        stored = self.config()
        config = self.completed(config)
        growing = [key for env in environments(stored).values() for key in growing_limits(env)]
        ignored = (*ADJUSTABLE, *growing, *unmeasured(config))
        different = differences(self.pinned(stored), self.pinned(config), but=ignored)
        if different:
            raise LamerError(
                f"{self.path} holds a different experiment ({different}). Choose another "
                f"--workdir, or resume that run with --config={self.config_file} "
                f"--workdir={self.path}"
            )
        changed = self.changed(digests)
        digests_of.check_resumable(changed, config.env, config.model, self.path, self._digests)

    def digests(self) -> dict[str, str]:
        """Returns the digests that the run began with, by name."""
        try:
            return dict(json.loads(self._digests.read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError):
            raise LamerError(
                f"{self._digests} is damaged. Restore the file, or delete it to continue without "
                "checking whether the run's data, code or model has changed."
            ) from None

    def pinned(self, config: Config) -> Config:
        """Returns `config` with the run's hub commit as `model.revision`, if that is unset.

        Two configs are compared in this form.
        """
        revision = config.model.revision or self.digests().get("revision")
        model = config.model.model_copy(update={"revision": revision})
        return config.model_copy(update={"model": model})

    def changed(self, digests: dict[str, str]) -> set[str]:
        """Returns the names of the `digests` that differ from the run's stored ones."""
        return digests_of.changed(self.digests(), digests)

    def base_model(self) -> dict[str, bytes]:
        """Returns the run's copy of its model's config and tokenizer by file name, if any."""
        files = self._base_model.iterdir() if self.has_base_model else ()
        return {path.name: path.read_bytes() for path in files if path.is_file()}

    @property
    def has_base_model(self) -> bool:
        """Whether the run has a complete copy of its model's config and tokenizer."""
        return (self._base_model / "config.json").exists()

    def keep_base_model(self, files: dict[str, bytes]) -> None:
        """Stores a copy of the model's config and tokenizer, given by file name."""
        self._base_model.mkdir(exist_ok=True)
        # Write config.json last, because its presence marks the copy as complete.
        for name in sorted(files, key=lambda name: name == "config.json"):
            self.write(self._base_model / name, files[name])

    def outcomes(self, step: int) -> dict[str, Any] | None:
        """Returns the outcomes by task of the evaluation at `step`, if that was the latest."""
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            stored = json.loads(self._outcomes.read_bytes())
            if stored["step"] == step:
                return stored
        return None

    def write_outcomes(self, step: int, outcomes: dict[str, Any]) -> None:
        """Replaces the stored outcomes by those of the evaluation at `step`."""
        self.write(self._outcomes, json.dumps({"step": step} | outcomes) + "\n")

    def check_shared(self, patience: float) -> None:
        """Waits to see the config that process 0 has written, for up to `patience` seconds."""
        deadline = time.monotonic() + patience
        while not self.config_file.exists():
            if time.monotonic() > deadline:
                raise LamerError(
                    f"This host does not see the files that process 0 wrote to {self.path}. "
                    "Give a --workdir in a bucket, or on a disk that all hosts share."
                )
            time.sleep(0.5)

    @contextlib.contextmanager
    def claim(self, config: Config, digests: dict[str, str]) -> Iterator[None]:
        """Creates the folder if need be, and keeps other runs out."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock():
            self.check_content(config, digests)
            if not self.config_file.exists():
                self.write(self._format, json.dumps({"version": FORMAT_VERSION}) + "\n")
                self.write(self._digests, json.dumps(digests) + "\n")
                self.write_config(config)
            else:
                stored = self.digests()
                if digests.keys() - stored.keys():  # New digests are checked from now on.
                    self.write(self._digests, json.dumps(digests | stored) + "\n")
            yield

    def write_config(self, config: Config) -> None:
        """Replaces the run's stored config."""
        self.write(self.config_file, to_yaml(config))

    def rows(self) -> list[dict[str, Any]]:
        """Returns the rows of metrics, without a last line that a kill has cut short."""
        lines = self._metrics.read_bytes().split(b"\n") if self._metrics.exists() else []
        rows = []
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
                rows.append(row | {"step": int(row["step"])})
            except (ValueError, LookupError, TypeError):
                if line.strip() and number < len(lines):
                    raise LamerError(
                        f"{self._metrics}, line {number}, is damaged. Fix or delete that line."
                    ) from None
        return rows

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Forgets what was logged after `step`, which will be done again. Returns what is left."""
        rows = [row for row in self.rows() if row["step"] <= step]
        self.write(self._metrics, "".join(map(_line, rows)))
        for number, path in self._trial_files():
            if number > step:
                path.unlink()
        return rows

    def amend(self, figures: dict[str, Any]) -> None:
        """Adds `figures` to the last row of metrics."""
        *rows, last = self.rows()
        self.write(self._metrics, "".join(map(_line, [*rows, last | figures])))

    def set_aside(self, names: Sequence[str]) -> None:
        """Moves the named files and folders to a new folder `earlier-N`.

        The other JSON and YAML files are copied there.
        """
        folder = new_earlier_folder(self.path)
        for path in self.path.iterdir():
            if path.name in names:
                path.rename(folder / path.name)
            elif path.suffix in (".json", ".yaml"):
                (folder / path.name).write_bytes(path.read_bytes())

    def log(self, row: dict[str, Any]) -> None:
        """Appends a row to the metrics."""
        self.append(self._metrics.name, _line(row).encode())

    def stamp(self) -> str:
        """Returns a string that changes whenever a step is logged or saved."""
        tail = b""
        if self._metrics.exists():
            with self._metrics.open("rb") as file:
                # epath's `stat` fails for a file whose owner has no name, so seek to the end.
                size = file.seek(0, os.SEEK_END)
                file.seek(max(size - _STAMP_BYTES, 0))
                tail = file.read()
        saved = [p.name for p in self.checkpoints.iterdir()] if self.checkpoints.exists() else []
        return f"{hashlib.sha256(tail).hexdigest()} {sorted(filter(str.isdecimal, saved))}"

    def write_trials(self, step: int, kind: str, trials: Sequence[Transcript]) -> None:
        """Writes a step's trials, as text for people and as JSON Lines for programs.

        `kind` is "train" or "eval".
        """
        if trials:
            self._trials.mkdir(exist_ok=True)
            name = f"step-{step:06d}-{kind}"
            lines = (json.dumps(dataclasses.asdict(trial)) + "\n" for trial in trials)
            self.write(self._trials / f"{name}.txt", "\n".join(map(str, trials)))
            self.write(self._trials / f"{name}.jsonl", "".join(lines))

    def trial_steps(self) -> list[int]:
        """Returns the steps that have stored trials, in rising order."""
        return sorted({step for step, path in self._trial_files() if path.suffix == ".jsonl"})

    def transcripts(self, step: int) -> list[Transcript]:
        """Returns the stored trials of a step: those of its evaluation, then of its batch."""
        paths = (self._trials / f"step-{step:06d}-{kind}.jsonl" for kind in ("eval", "train"))
        return [trial for path in paths if path.exists() for trial in read_transcripts(path)]

    def append(self, name: str, content: bytes, durable: bool = True) -> None:
        """Appends to the file `name`. If `durable`, it waits until the bytes are on the disk."""
        path = self.path / name
        if self.in_bucket:  # An object cannot grow.
            self.write(path, (path.read_bytes() if path.exists() else b"") + content)
        else:
            _write_local(path, "ab", content, durable)

    def write(self, path: epath.Path, content: str | bytes) -> None:
        """Replaces a file whole or not at all."""
        content = content.encode() if isinstance(content, str) else content
        if self.in_bucket:
            try:
                path.write_bytes(content)
            except Exception as error:  # A bucket's libraries raise many kinds.
                raise OSError(f"Cannot write {path}: {first_line(error)[:200]}") from error
        else:
            _write_local(self.path / ".partial", "wb", content)
            os.replace(self.path / ".partial", path)

    def _trial_files(self) -> Iterator[tuple[int, epath.Path]]:
        """Yields the step and the path of each file of trials."""
        for path in self._trials.glob("step-*"):
            match = re.fullmatch(r"step-([0-9]+)-(train|eval)\.(txt|jsonl)", path.name)
            if match:
                yield int(match[1]), path

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """Holds the folder's lock, or raises an error if another run has it.

        The kernel releases the lock when the process dies, so no lock is ever stale. A bucket has
        no locks, and neither have some network disks.
        """
        if self.in_bucket:
            yield
            return
        with open(self.path / ".lock", "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LamerError(
                    f"{self.path} is in use by another run. Stop that run, or choose another "
                    "--workdir."
                ) from None
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
            yield


def new_earlier_folder(parent: epath.Path) -> epath.Path:
    """Makes and returns the first folder `earlier-N` that `parent` does not have yet."""
    number = 1
    while (parent / f"earlier-{number}").exists():
        number += 1
    folder = parent / f"earlier-{number}"
    folder.mkdir()
    return folder


def find_workdirs(given: str | os.PathLike | Sequence[str | os.PathLike]) -> list[Workdir]:
    """Returns the workdirs at the `given` paths, each once.

    A folder that is not a workdir, such as a study's, stands for the workdirs in it. A path with no
    workdir in it is returned as it is.
    """
    paths = [given] if isinstance(given, str | os.PathLike) else list(given)
    if not paths:
        raise LamerError("No workdir was given. Give at least one.")
    by_path: dict[str, Workdir] = {}
    for path in paths:
        folder = Workdir(path)
        for workdir in _workdirs_within(folder, _MAX_DEPTH) or [folder]:
            by_path[workdir.absolute] = workdir
    return list(by_path.values())


def _workdirs_within(folder: Workdir, depth: int) -> list[Workdir]:
    """Returns `folder` if it is a workdir, or else the workdirs up to `depth` levels below it."""
    if (folder.path / "format.json").exists():
        return [folder]
    workdirs = []
    if depth and folder.path.is_dir():
        for path in sorted(folder.path.iterdir()):
            if path.is_dir():
                workdirs += _workdirs_within(Workdir(str(path)), depth - 1)
    return workdirs


def _write_local(path: epath.Path, mode: str, content: bytes, durable: bool = True) -> None:
    with open(path, mode) as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def _line(row: dict[str, Any]) -> str:
    """Returns a row as a line of JSON. JSON has no NaN, so what is not finite becomes null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row.items()
    }
    return json.dumps(finite) + "\n"
