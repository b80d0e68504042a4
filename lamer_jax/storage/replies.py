"""What a policy has answered, and the folder in which its evaluation is kept."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from lamer_jax.config import Config
from lamer_jax.errors import LamerError
from lamer_jax.storage.workdir import Workdir
from lamer_jax.view.transcript import Transcript

POLICY, _REPLIES = "policy.json", "replies.jsonl"


class Replies:
    """By what was asked. With a workdir, each is on the disk before it is played."""

    def __init__(self, workdir: Workdir | None) -> None:
        self._workdir, self._lock = workdir, threading.Lock()
        self._known: dict[str, str] = {}
        if workdir and (path := workdir.path / _REPLIES).exists():
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError, TypeError):  # A kill may have cut one short.
                    self._known.update([json.loads(line)])

    def __len__(self) -> int:
        return len(self._known)

    def get(self, asked: Any) -> str | None:
        return self._known.get(_digest(asked))

    def keep(self, asked: Any, reply: str) -> None:
        with self._lock:
            self._known[key := _digest(asked)] = reply
            if self._workdir:
                self._workdir.append(_REPLIES, f"\n{json.dumps([key, reply])}".encode())


@contextlib.contextmanager
def claimed(workdir: Workdir, config: Config, policy: dict[str, Any]) -> Iterator[None]:
    """`policy` describes it. The folder must be new, or hold that very evaluation."""
    path, description = workdir.path / POLICY, json.dumps(policy, sort_keys=True) + "\n"
    if workdir.config_file.exists() and not (path.exists() and path.read_text() == description):
        raise LamerError(f"{workdir.path} holds a run, or another policy. Choose another --log.")
    with workdir.claim(config, {}):
        workdir.write(path, description)
        yield


def finish(
    workdir: Workdir, row: dict[str, Any], outcomes: dict[str, Any], trials: Sequence[Transcript]
) -> None:
    """Once no trial is missing the replies go, as the policy may be another the next time."""
    workdir.rewind(-1)
    workdir.write_trials(row["step"], "eval", trials)
    workdir.write_outcomes(row["step"], outcomes)
    workdir.log(row)
    if not any(count for name, count in row.items() if name.endswith("/failed_trials")):
        (workdir.path / _REPLIES).unlink(missing_ok=True)


def _digest(asked: Any) -> str:
    return hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:32]
