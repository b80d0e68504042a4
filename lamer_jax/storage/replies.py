"""What a policy has answered, and the folder in which its evaluation is kept."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lamer_jax.config import Config, trust
from lamer_jax.config.overrides import environments
from lamer_jax.errors import LamerError
from lamer_jax.storage.workdir import Workdir
from lamer_jax.view.headline import has_score
from lamer_jax.view.transcript import Transcript

POLICY = "policy.json"
_REPLIES = "replies.jsonl"
_PROOFS = 8  # how many stored replies a policy has to repeat


class Answer(NamedTuple):
    """A policy's reply."""

    text: str
    was_cut: bool | None = None  # by a server, at its limit; None if the policy does not say


class Replies:
    """A cache of a policy's replies by request. With a workdir, it is also kept on the disk.

    A name or an address does not tell one model from another. So before the replies of an earlier
    call are used, the policy has to give some of them again, unless it is known to be the `same`.
    """

    def __init__(self, workdir: Workdir | None, same: bool = False) -> None:
        self._workdir = workdir
        self._lock = threading.Lock()
        self._known: dict[str, Answer] = {}
        if workdir and (workdir.path / _REPLIES).exists():
            for line in (workdir.path / _REPLIES).read_bytes().splitlines():
                with contextlib.suppress(ValueError, TypeError):  # A kill may have cut one short.
                    key, *answer = json.loads(line)
                    self._known[key] = Answer(*answer)
        proofs = 0 if same else min(len(self._known), _PROOFS)
        self._to_ask = proofs  # stored replies that are still to be requested again
        self._unproven = proofs  # stored replies that the policy has yet to repeat
        self._waiting: list[str] = []  # new replies, which are not written before the proof

    def __len__(self) -> int:
        return len(self._known)

    def get(self, asked: Any) -> Answer | None:
        """Returns the known reply to a request, or None."""
        return self._known.get(_digest(asked))

    def wants_proof(self) -> bool:
        """Returns whether a known reply should be asked for again, and given to `keep`."""
        with self._lock:
            self._to_ask -= 1
            return self._to_ask >= 0

    def keep(self, asked: Any, answer: Answer) -> None:
        """Stores a new reply, or counts a repeated one as proof that the policy is the same.

        With a workdir, it raises an error if the reply differs from the stored one.
        """
        key = _digest(asked)
        with self._lock:
            if key not in self._known:
                self._known[key] = answer
                self._waiting.append(json.dumps([key, *answer]))
            elif self._known[key].text == answer.text:
                self._unproven -= 1
            elif self._workdir:
                raise LamerError(
                    f"{self._workdir.path} holds the replies of an unfinished evaluation, and this "
                    "policy does not repeat them. If it is another model, choose another --log. If "
                    "it is the same one, give --same-policy, or in Python same_policy=True."
                )
            if self._workdir and self._waiting and self._unproven <= 0:
                lines = "".join(f"\n{line}" for line in self._waiting)
                self._workdir.append(_REPLIES, lines.encode())
                self._waiting.clear()


@contextlib.contextmanager
def claimed(workdir: Workdir, config: Config, policy: dict[str, Any]) -> Iterator[None]:
    """Locks a folder for the evaluation of the policy that `policy` describes.

    The folder must be new, or hold that same evaluation.
    """
    path = workdir.path / POLICY
    description = json.dumps(policy, sort_keys=True) + "\n"
    if workdir.config_file.exists() and not (path.exists() and path.read_text() == description):
        raise LamerError(
            f"{workdir.path} holds a run, or the evaluation of another policy. Choose another "
            "--log."
        )
    with workdir.claim(config, {}):
        workdir.write(path, description)
        workdir.write_config(config)  # Its limits may have grown.
        trust.remember(environments(config).values())
        yield


def finish(
    workdir: Workdir,
    row: dict[str, Any],
    outcomes: dict[str, Any] | None,
    trials: Sequence[Transcript],
) -> None:
    """Writes an evaluation's results. One without a score has no `outcomes`, and keeps its replies.

    The results of an earlier evaluation in this folder move to a folder within it.
    """
    if any(has_score(earlier) for earlier in workdir.rows()):
        workdir.set_aside(["metrics.jsonl", "outcomes.json", "trials"])
    workdir.rewind(-1)
    workdir.log(row)
    if outcomes is not None:
        workdir.write_trials(row["step"], "eval", trials)
        workdir.write_outcomes(row["step"], outcomes)
        (workdir.path / _REPLIES).unlink(missing_ok=True)


def _digest(asked: Any) -> str:
    return hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:32]
