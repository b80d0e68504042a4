"""Trials that a run has logged, read back as examples to imitate."""

import hashlib
import itertools
import os
from pathlib import Path

import numpy as np

from lamer_jax.config import TrainConfig
from lamer_jax.errors import LamerError
from lamer_jax.rollout.demonstration import Examples
from lamer_jax.storage.workdir import read_transcripts
from lamer_jax.text.dialogue import Dialogue
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG
from lamer_jax.view.step import Step

_MAX_BYTES = 2**28


class SavedTrials:
    """The valid replies of trials on training tasks. Any others would give a held-out task away."""

    def __init__(
        self,
        path: str,
        dialogue: Dialogue,
        env: str,
        config: TrainConfig,
        seed: int,
        name: str = "",
    ) -> None:
        """`env` is the game's name, and `dialogue` has the trials of training.

        Of a mix's trials, an environment of a mix takes those of its own `name`.
        """
        self._dialogue, self._config, self._seed = dialogue, config, seed
        self._trials: list[list[tuple[np.ndarray, int]]] = []  # each step's ids, and its prompt's
        won_only, most = config.warm_start.won_only, dialogue.trial.max_steps
        for file in _files(Path(os.path.expanduser(path))):
            for trial in read_transcripts(file):
                if trial.environment and (
                    trial.split != "train" or name not in ("", trial.environment)
                ):
                    continue
                if trial.env != env:
                    raise LamerError(f"{file} holds trials of {trial.env}. Give trials of {env}.")
                if trial.split == "train" and (trial.won_in or not won_only):
                    steps = [self._encoded(step, file) for step in trial.steps if step.valid]
                    self._trials += [steps[i : i + most] for i in range(0, len(steps), most)]
        if not self._trials:
            raise LamerError(
                f"{path} holds no trial{' that was won' * won_only} of the split train with a "
                "valid reply. Give a run's workdir, or a file of its trials/ that ends in "
                "-train.jsonl."
            )

    def digest(self) -> str:
        found = hashlib.sha256()
        for ids, _ in itertools.chain.from_iterable(self._trials):
            found.update(ids.tobytes())
        return found.hexdigest()[:12]

    def batch(self, step: int) -> Examples:
        """Drawn without replacement, as far as the trials go."""
        config, count = self._config, len(self._trials)
        shape = config.tasks, config.trials_per_task, self._dialogue.trial.max_steps
        tokens = np.zeros((*shape, self._dialogue.max_context), np.int32)
        batch = Examples(tokens, *np.zeros((2, *shape), np.int32))
        rng = np.random.default_rng([self._seed, step])
        chosen = rng.choice(count, min(count, config.trials), replace=False)
        for trial, number in zip(np.ndindex(shape[:2]), itertools.cycle(chosen)):
            for i, (ids, prompt) in enumerate(self._trials[number]):
                tokens[trial][i, : len(ids)] = ids
                batch.prompt_length[trial][i] = prompt
                batch.reply_length[trial][i] = len(ids) - prompt
        return batch

    def _encoded(self, step: Step, file: Path) -> tuple[np.ndarray, int]:
        """The chat template gets its own tokens back, and all else is taken as plain text."""
        words, room = self._dialogue.vocabulary, self._dialogue.max_context
        tag = self._dialogue.grammar.forced(REMARK_TAG if step.turn is None else ACTION_TAG)
        before, after = words.decode(words.before), words.decode(words.after) + tag
        message = step.prompt.removeprefix(before).removesuffix(after)
        try:
            if before + message + after != step.prompt:
                raise ValueError("another chat template")
            prompt = [*words.before, *words.encode(message), *words.after, *words.encode(tag)]
            reply = words.encode(step.reply)
        except ValueError:
            raise LamerError(
                f"{file} has other symbols or another chat template than this model. Give trials "
                "of a model of its family, or for one from scratch of the same game and wording."
            ) from None
        if not prompt or not reply:
            raise LamerError(f"{file} has a step without a prompt or a reply. Mend or delete it.")
        if len(prompt) + len(reply) > room:
            raise LamerError(
                f"{file} has a prompt and reply of {len(prompt) + len(reply)} tokens, and this run "
                f"has room for {room}. Use the trial, prompt and reply settings that made them."
            )
        return np.array(prompt + reply, np.int32), len(prompt)


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise LamerError(
            f"train.warm_start.trials: there is no {path}. Give a workdir or a .jsonl file."
        )
    folder = path / "trials" if (path / "trials").is_dir() else path
    files = sorted(folder.glob("*.jsonl")) if path.is_dir() else [path]
    files = [file for file in files if file == path or file.name != "metrics.jsonl"]
    if (size := sum(file.stat().st_size for file in files)) > _MAX_BYTES:
        raise LamerError(
            f"{path} holds {size / 2**20:.0f} MiB of trials, and the limit is {_MAX_BYTES >> 20}. "
            "Give a folder with fewer."
        )
    return files
