"""A run's folder, on a disk or in a bucket. It can be resumed whenever the process is killed."""

import codecs
import contextlib
import dataclasses
import errno
import fcntl
import hashlib
import itertools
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
from lamer_jax.config.files import (
    bucket_path,
    entries,
    environments,
    flatten,
    read_config,
    to_yaml,
    unmeasured,
    with_chosen,
    with_overrides,
)
from lamer_jax.config.keys import ADJUSTABLE, KEYS
from lamer_jax.config.loading import check_trust, refuse_idle
from lamer_jax.config.mix import LISTS
from lamer_jax.config.reading import PLACES
from lamer_jax.config.task import LIMITS
from lamer_jax.errors import LamerError, first_line
from lamer_jax.storage import digests as digests_of
from lamer_jax.view.transcript import Transcript

FORMAT_VERSION = 1
_DEEPEST = 4  # folders above a workdir, as in studies/NAME/runs/METHOD/seed-0

# What a run that was killed before it wrote its config can have left.
_LEFTOVERS = {".lock", ".partial", "format.json", "digests.json"}


def essentials(config: Config) -> dict[str, Any]:
    """What makes an experiment what it is. Without defaults, so that a new key changes nothing."""
    settings, left_out = flatten(config).items(), (*ADJUSTABLE, *_growing(config))
    return {k: value for k, value in settings if k not in left_out and value != KEYS[k].default}


def _growing(config: Config) -> list[str]:
    """Returns the limits that never cut, and whose values therefore decide nothing."""
    return [key for key in LIMITS if config.is_unset(key)]


def arm_of(config: Config) -> tuple[dict[str, Any], int]:
    """Equal for runs that differ only in their seed."""
    return essentials(config.model_copy(update={"seed": 0})), config.last_step


def differences(
    old: Config, new: Config, only: tuple[str, ...] = ("",), but: tuple[str, ...] = ()
) -> str:
    """Lists the changed settings among the keys that start with `only` and not with `but`."""
    before, after, changed = _by_environment(old), _by_environment(new), []
    for where, key in before | after:
        was, now = (settings.get((where, key), "unset") for settings in (before, after))
        if key.startswith(only) and not key.startswith(but) and not _moved(key, was, now):
            changed += [f"{where}{key} is {was} there, not {now}"] * (was != now)
    return "; ".join(changed[:4]) + (f"; and {len(changed) - 4} more" if len(changed) > 4 else "")


def _by_environment(config: Config) -> dict[tuple[str, str], Any]:
    """Each setting, under the prefix of its entry in any list of environments, and its key."""
    found = {("", key): value for key, value in flatten(config).items()}
    for listed in LISTS:
        found["", listed] = [entry.name for entry in entries(config, listed)]
        for name, weight, settings in entries(config, listed):
            own = settings | {"weight": weight}
            found |= {(f"{listed}.{name}.", key): value for key, value in own.items()}
    return found


def _moved(key: str, old: Any, new: Any) -> bool:
    """Whether a file or folder has gone from one place to another. Digests judge what it holds."""
    if key not in PLACES or not (old and new and os.path.isabs(old) and os.path.isabs(new)):
        return False
    return os.path.basename(old) == os.path.basename(new) and not os.path.exists(old)


def _chosen_before(config: Config, stored: Config, known: dict[str, Any]) -> dict[str, Any]:
    """Returns the `known` settings of a `stored` run that take the place of unset ones."""
    ours, chosen = flatten(config), {}
    for key in config.unset.split():
        if known.get(key) is None:
            continue
        if ours[key] is None or key == "env.version":
            chosen[key] = known[key]
        elif stored.is_unset(key):  # A limit may have grown since.
            chosen[key] = max(ours[key], flatten(stored)[key]) if key in LIMITS else known[key]
    return chosen


def read_transcripts(path: os.PathLike) -> Iterator[Transcript]:
    adapter = pydantic.TypeAdapter(Transcript)
    lines = epath.Path(path).read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n")
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield adapter.validate_python(json.loads(line))
        except ValueError:
            raise LamerError(
                f"{path} is damaged: line {number} is no trial. Mend or delete that line."
            ) from None


class Workdir:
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
        """The config of the run that is here."""
        try:
            version = int(json.loads(self._format.read_bytes())["version"])
        except (OSError, ValueError, LookupError, TypeError):
            raise LamerError(
                f"{self.path} is not a run's workdir: it has no readable format.json. Give the "
                "folder of an earlier run or, to train, a new or empty one."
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
        chosen = {f"mesh.{axis}": None for axis in MeshConfig.model_fields}
        config = with_overrides(self.config(), {**chosen, **overrides})
        refuse_idle(config, overrides)
        check_trust(config, self.absolute, overrides, trust_remote_code, code)
        return config

    def completed(self, config: Config) -> Config:
        """Returns `config` with the values that this run has chosen for keys that are unset."""
        if not self.config_file.exists():
            return config
        stored = self.config()
        theirs, chosen = {"": stored} | environments(stored), {}
        of_entries = {e.name: e.settings for key in LISTS for e in entries(stored, key)}
        for name, own in ({"": config} | environments(config)).items():
            ignored = (*ADJUSTABLE, "env.version")
            if name in theirs and not differences(theirs[name], own, ("env.",), ignored):
                known = of_entries[name] if name else flatten(stored)
                chosen[name] = _chosen_before(own, theirs[name], known)
        return with_chosen(config, chosen)

    def check(self, config: Config, digests: dict[str, str] | None = None) -> None:
        """Refuses a folder that holds anything but this experiment, or that is in use."""
        if self.path.is_dir() and (self.path / ".lock").exists():
            with self._lock():
                pass
        self.check_content(config, digests or {})

    def check_content(self, config: Config, digests: dict[str, str]) -> None:
        """Refuses a folder that holds anything but this experiment."""
        if self.path.exists() and not self.path.is_dir():
            raise LamerError(f"The workdir {self.path} is a file. Give a new or empty folder.")
        # An empty folder in a bucket is an object, which is listed under the folder's own name.
        harmless = _LEFTOVERS | ({self.path.name} if self.in_bucket else set())
        if not self.path.exists() or {p.name for p in self.path.iterdir()} <= harmless:
            return
        stored, config = self.config(), self.completed(config)
        growing = [key for own in environments(stored).values() for key in _growing(own)]
        ignored = (*ADJUSTABLE, *growing, *unmeasured(config))
        if different := differences(self.pinned(stored), self.pinned(config), but=ignored):
            raise LamerError(
                f"{self.path} holds a different experiment ({different}). Choose another "
                f"--workdir, or resume that run with --config={self.config_file} "
                f"--workdir={self.path}"
            )
        changed = self.changed(digests)
        digests_of.check_resumable(changed, config.env, config.model, self.path, self._digests)

    def digests(self) -> dict[str, str]:
        """Those that the run began with."""
        try:
            return dict(json.loads(self._digests.read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError):
            raise LamerError(
                f"{self._digests} is damaged. Mend it, or delete it to go on without its checks."
            ) from None

    def pinned(self, config: Config) -> Config:
        """With the run's commit in place of no `model.revision`, to compare two configs."""
        revision = config.model.revision or self.digests().get("revision")
        model = config.model.model_copy(update={"revision": revision})
        return config.model_copy(update={"model": model})

    def changed(self, digests: dict[str, str]) -> set[str]:
        """The names of the digests that differ from those of the run that is here."""
        return digests_of.changed(self.digests(), digests)

    def base_model(self) -> dict[str, bytes]:
        """The run's copy of its model's config and tokenizer, if it has one."""
        files = self._base_model.iterdir() if self.has_base_model else ()
        return {path.name: path.read_bytes() for path in files if path.is_file()}

    @property
    def has_base_model(self) -> bool:
        return (self._base_model / "config.json").exists()

    def keep_base_model(self, files: dict[str, bytes]) -> None:
        self._base_model.mkdir(exist_ok=True)
        for name in sorted(files, key="config.json".__eq__):  # That one says all are there.
            self.write(self._base_model / name, files[name])

    def outcomes(self, step: int) -> dict[str, Any] | None:
        """The evaluation of that step by task, if it was the latest."""
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            if (stored := json.loads(self._outcomes.read_bytes()))["step"] == step:
                return stored
        return None

    def write_outcomes(self, step: int, outcomes: dict[str, Any]) -> None:
        self.write(self._outcomes, json.dumps({"step": step} | outcomes) + "\n")

    def check_shared(self, patience: float) -> None:
        """Waits to see the config that another process has written."""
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
            elif digests.keys() - (stored := self.digests()).keys():  # Guarded from now on.
                self.write(self._digests, json.dumps(digests | stored) + "\n")
            yield

    def write_config(self, config: Config) -> None:
        self.write(self.config_file, to_yaml(config))

    def rows(self) -> list[dict[str, Any]]:
        """The metrics, without a last line that a kill cut short."""
        lines = self._metrics.read_bytes().split(b"\n") if self._metrics.exists() else []
        rows = []
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
                rows.append(row | {"step": int(row["step"])})
            except (ValueError, LookupError, TypeError):
                if line.strip() and number < len(lines):
                    raise LamerError(
                        f"{self._metrics}, line {number}, is damaged. Mend or delete that line."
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
        """Adds to the last row."""
        *rows, last = self.rows()
        self.write(self._metrics, "".join(map(_line, [*rows, last | figures])))

    def set_aside(self, names: Sequence[str]) -> None:
        """Moves those files and folders to a new folder `earlier-N`, beside a copy of the rest."""
        folder = new_earlier_folder(self.path)
        for path in self.path.iterdir():
            if path.name in names:
                path.rename(folder / path.name)
            elif path.suffix in (".json", ".yaml"):
                (folder / path.name).write_bytes(path.read_bytes())

    def log(self, row: dict[str, Any]) -> None:
        self.append(self._metrics.name, _line(row).encode())

    def stamp(self) -> str:
        """Changes whenever a step is logged or saved."""
        tail = b""
        if self._metrics.exists():
            with self._metrics.open("rb") as file:
                # Not by `stat`, with which epath fails for a file whose owner has no name.
                file.seek(max(file.seek(0, os.SEEK_END) - 4096, 0))
                tail = file.read()
        saved = [p.name for p in self.checkpoints.iterdir()] if self.checkpoints.exists() else []
        return f"{hashlib.sha256(tail).hexdigest()} {sorted(filter(str.isdecimal, saved))}"

    def write_trials(self, step: int, kind: str, trials: Sequence[Transcript]) -> None:
        """As text for people, and as JSON for programs."""
        if trials:
            self._trials.mkdir(exist_ok=True)
            name = f"step-{step:06d}-{kind}"
            lines = (json.dumps(dataclasses.asdict(trial)) + "\n" for trial in trials)
            self.write(self._trials / f"{name}.txt", "\n".join(map(str, trials)))
            self.write(self._trials / f"{name}.jsonl", "".join(lines))

    def trial_steps(self) -> list[int]:
        return sorted({step for step, path in self._trial_files() if path.suffix == ".jsonl"})

    def transcripts(self, step: int) -> list[Transcript]:
        """Those of the step's evaluation, and then those of its batch."""
        paths = (self._trials / f"step-{step:06d}-{kind}.jsonl" for kind in ("eval", "train"))
        return [trial for path in paths if path.exists() for trial in read_transcripts(path)]

    def append(self, name: str, content: bytes, durable: bool = True) -> None:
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
        for path in self._trials.glob("step-*"):
            if found := re.fullmatch(r"step-([0-9]+)-(train|eval)\.(txt|jsonl)", path.name):
                yield int(found[1]), path

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """The kernel lets go of the lock when the process dies, so none is ever stale.

        A bucket has no locks, and neither have some network disks.
        """
        if self.in_bucket:
            yield
            return
        with open(self.path / ".lock", "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LamerError(
                    f"{self.path} is in use by another run. Stop it, or choose another --workdir."
                ) from None
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
            yield


def new_earlier_folder(parent: epath.Path) -> epath.Path:
    """Makes and returns the first folder `earlier-N` that `parent` does not have yet."""
    folders = (parent / f"earlier-{n}" for n in itertools.count(1))
    folder = next(each for each in folders if not each.exists())
    folder.mkdir()
    return folder


def find_workdirs(given: str | os.PathLike | Sequence[str | os.PathLike]) -> list[Workdir]:
    """Each once. A folder that is no workdir stands for those in it, as a study's does."""

    def within(folder: Workdir, depth: int) -> list[Workdir]:
        if (folder.path / "format.json").exists():
            return [folder]
        inside = sorted(folder.path.iterdir()) if depth and folder.path.is_dir() else []
        return [run for p in inside if p.is_dir() for run in within(Workdir(str(p)), depth - 1)]

    named = [given] if isinstance(given, str | os.PathLike) else list(given)
    if not named:
        raise LamerError("No workdir is named. Give at least one.")
    found = (run for each in map(Workdir, named) for run in within(each, _DEEPEST) or [each])
    return list({run.absolute: run for run in found}.values())


def _write_local(path: epath.Path, mode: str, content: bytes, durable: bool = True) -> None:
    with open(path, mode) as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def _line(row: dict[str, Any]) -> str:
    """JSON has no NaN, so what is not finite is null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(finite) + "\n"
