"""Trials that a run has logged, read back as examples to imitate."""

import hashlib
import itertools
import os
from pathlib import Path

import numpy as np

from lamer_jax.config import TrainConfig
from lamer_jax.errors import LamerError
from lamer_jax.rollout.scripted import Examples
from lamer_jax.storage.workdir import read_transcripts
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG
from lamer_jax.view.step import Step

_MAX_BYTES = 2**28


class SavedTrials:
    """The valid replies of logged trials, as batches for a warm start.

    Only trials on training tasks are used, as any others would give a held-out task away.
    """

    def __init__(
        self,
        path: str,
        dialogue: Dialogue,
        env: str,
        config: TrainConfig,
        seed: int,
        name: str = "",
    ) -> None:
        """Reads the trials in `path`, which is a workdir, a folder or a .jsonl file.

        `env` is the game's name, and `dialogue` is that of training. If the trials are from a mix,
        an environment with a `name` takes only the trials of that name.
        """
        self._dialogue = dialogue
        self._config = config
        self._seed = seed
        # Each step of a trial has the ids of its prompt and reply, and the prompt's length.
        self._trials: list[list[tuple[np.ndarray, int]]] = []
        won_only = config.warm_start.won_only
        max_steps = dialogue.trial.max_steps
        for file in _files(Path(os.path.expanduser(path))):
            for trial in read_transcripts(file):
                if trial.environment and (
                    trial.split != "train" or name not in ("", trial.environment)
                ):
                    continue
                if trial.env != env:
                    raise LamerError(f"{file} holds trials of {trial.env}. Give trials of {env}.")
                if trial.split == "train" and (trial.won_in or not won_only):
                    steps = [
                        self._encoded(step, file) for step in trial.steps if self._is_used(step)
                    ]
                    for start in range(0, len(steps), max_steps):
                        self._trials.append(steps[start : start + max_steps])
        if not self._trials:
            wanted = "trial that was won" if won_only else "trial"
            raise LamerError(
                f"{path} holds no {wanted} of the split train with a "
                "valid reply. Give a run's workdir, or a file of its trials/ that ends in "
                "-train.jsonl."
            )

    def digest(self) -> str:
        """Returns a short hash of the ids of all prompts and replies."""
        hasher = hashlib.sha256()
        for ids, _ in itertools.chain.from_iterable(self._trials):
            hasher.update(ids.tobytes())
        return hasher.hexdigest()[:12]

    def batch(self, step: int) -> Examples:
        """Returns the examples for a step, [tasks, trials, steps].

        Trials are drawn without replacement, and repeated only if there are too few to fill the
        batch.
        """
        config = self._config
        count = len(self._trials)
        shape = config.tasks, config.trials_per_task, self._dialogue.trial.max_steps
        tokens = np.zeros((*shape, self._dialogue.max_context), np.int32)
        batch = Examples(tokens, *np.zeros((2, *shape), np.int32))
        rng = np.random.default_rng([self._seed, step])
        chosen = rng.choice(count, min(count, config.trials), replace=False)
        for trial, number in zip(np.ndindex(shape[:2]), itertools.cycle(chosen)):
            for i, (ids, prompt_length) in enumerate(self._trials[number]):
                tokens[trial][i, : len(ids)] = ids
                batch.prompt_length[trial][i] = prompt_length
                batch.reply_length[trial][i] = len(ids) - prompt_length
        return batch

    def _is_used(self, step: Step) -> bool:
        """Returns whether a step is imitated."""
        is_later_turn = step.turn is not None and step.attempt > 1
        return step.valid and (self._config.warm_start.later_turns or not is_later_turn)

    def _encoded(self, step: Step, file: Path) -> tuple[np.ndarray, int]:
        """Returns the ids of a step's prompt and reply, and the prompt's length.

        The chat template gets its own tokens back, and all else is taken as plain text.
        """
        words = self._dialogue.vocabulary
        room = self._dialogue.max_context
        tag = self._dialogue.grammar.forced(REMARK_TAG if step.turn is None else ACTION_TAG)
        before = words.decode(words.before)
        after = words.decode(words.after) + tag
        message = step.prompt.removeprefix(before).removesuffix(after)
        try:
            if before + message + after != step.prompt:
                raise ValueError("another chat template")
            prompt = [*words.before, *words.encode(message), *words.after, *words.encode(tag)]
            reply = words.encode(step.reply)
        except ValueError:
            raise LamerError(
                f"{file} has other symbols or another chat template than this model. Give trials "
                "that a model of the same family has played. For a model from scratch, they must "
                "be of the same game and wording."
            ) from None
        if not prompt or not reply:
            raise LamerError(f"{file} has a step without a prompt or a reply. Fix or delete it.")
        if len(prompt) + len(reply) > room:
            raise LamerError(
                f"{file} has a prompt and reply of {len(prompt) + len(reply)} tokens, and this run "
                f"has room for {room}. Use the trial, prompt and reply settings of the run that "
                "played these trials."
            )
        return np.array(prompt + reply, np.int32), len(prompt)


def _files(path: Path) -> list[Path]:
    """Returns the files of trials at `path`, or raises an error if it is missing or too large."""
    if not path.exists():
        raise LamerError(
            f"train.warm_start.trials: there is no {path}. Give a workdir or a .jsonl file."
        )
    if path.is_dir():
        folder = path / "trials" if (path / "trials").is_dir() else path
        files = [file for file in sorted(folder.glob("*.jsonl")) if file.name != "metrics.jsonl"]
    else:
        files = [path]
    size = sum(file.stat().st_size for file in files)
    if size > _MAX_BYTES:
        raise LamerError(
            f"{path} holds {size / 2**20:.0f} MiB of trials, and the limit is {_MAX_BYTES >> 20} "
            "MiB. Give a folder with fewer trials."
        )
    return files
