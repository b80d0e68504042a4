"""One trial on an evaluation's task, played by a model or by a person."""

import contextlib
import numbers
from typing import Any

import jax
import numpy as np

from lamer_jax.config import Config
from lamer_jax.config.files import with_chosen
from lamer_jax.distributed import hosts
from lamer_jax.errors import LamerError
from lamer_jax.experiment import limits, out_of_memory, transcripts
from lamer_jax.experiment.environments import open_dialogue, open_members, playable
from lamer_jax.experiment.mix import choose
from lamer_jax.experiment.models import find_model
from lamer_jax.experiment.programs import Experiment
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.progress import Progress
from lamer_jax.rollout.stepwise import Stepper, Trial
from lamer_jax.tasks import failures
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG
from lamer_jax.view.step import Step
from lamer_jax.view.transcript import Transcript


def check_task(config: Config, task: Any, start: Any = None) -> None:
    if not isinstance(task, numbers.Integral) or not 1 <= int(task) <= config.eval.tasks:
        raise LamerError(
            f"There is no task {task!r:.60}. Choose from 1 to {config.eval.tasks} (eval.tasks), "
            "or give a board or a task of your own as start."
        )
    if start is not None and task != 1:
        raise LamerError("A trial has one task. Give its number or a start.")
    if config.eval.memory != "own":
        raise LamerError("A single trial has only its own memory. Set eval.memory to own.")


def by_model(
    experiment: Experiment, model: Decoder, step: int, task: Any, start: Any = None
) -> Transcript:
    """A `task` that is no number is taken for a `start`."""
    config = experiment.config
    if getattr(task, "shape", None) == ():
        task = task.item()
    if start is None and not isinstance(task, numbers.Number | None):
        task, start = 1, task
    check_task(config, task, start)
    if start is not None:
        written = experiment.environment.written(start)
        with out_of_memory.explained(config, "rollout"):
            trials = hosts.fetch(experiment.written_rollout(model, step, written))
        experiment.review(jax.tree.map(lambda x: x[:1], trials), failures.show)
        steps = transcripts.steps_of(experiment, trials, (0, 0))
        return Transcript(config.env.name, "own", step, 0, 1, steps, experiment.name)
    first, size = (int(task) - 1) * config.eval.trials_per_task, experiment.hardware.replicas
    with out_of_memory.explained(config, "rollout"):
        trials = hosts.fetch(experiment.eval_rollout(model, step, first, size=size))
    experiment.review(jax.tree.map(lambda x: x[:1], trials), failures.show)
    return transcripts.of_evaluation(experiment, trials, step, 1, first)[0]


class Unplayable(Exception):
    """What was typed is no reply. The turn is not spent."""


class ByHand(contextlib.AbstractContextManager):
    """A trial that goes by the rollout's own rules and prompts. It needs no weights."""

    def __init__(
        self, config: Config, task: int, name: str | None = None, start: Any = None
    ) -> None:
        """`name` is that of one of the config's environments."""
        members = open_members(config)
        self._name = choose([member.name for member in members], name)
        member = next(m for m in members if m.name == self._name)
        check_task(member.config, task, start)
        member = playable(member)
        source = find_model(config, members)
        self._config = with_chosen(member.config, {"": limits.measure(member, source)})
        self._task, words = task * (start is None), source.vocabulary
        self._dialogue = dialogue = open_dialogue(self._config, member.environment, words)
        split = self._config.eval.split
        if start is None:
            key = member.tasks.eval_keys(np.array([task - 1]))[0]
            start = dialogue.open_one(key, split)
        else:
            start = dialogue.given_starts().open_one(member.environment.written(start), split)
        self._check_failures()
        self._stepper = Stepper(dialogue)
        self._trial = Trial(self._stepper, start)

    def __exit__(self, *_: object) -> None:
        self._dialogue.close()

    @property
    def _now(self) -> Progress:
        return self._trial.now

    @property
    def _state(self) -> Any:
        return jax.device_put(self._now.state)

    @property
    def done(self) -> bool:
        return bool(self._now.done)

    @property
    def reflecting(self) -> bool:
        return bool(self._now.reflection)

    @property
    def place(self) -> tuple[int, int | None]:
        """The next step's attempt and turn, as `Step` counts them."""
        attempt = int(self._now.attempt)
        return (
            (attempt, None)
            if self.reflecting
            else (attempt + 1, int(self._now.history.turns[attempt]) + 1)
        )

    @property
    def prompt(self) -> str:
        return self._dialogue.vocabulary.decode(self._trial.prompt)

    @property
    def board(self) -> str:
        return self._dialogue.spell_board(np.asarray(self._dialogue.board(self._state)))

    @property
    def actions(self) -> list[str]:
        """The legal ones."""
        return self._dialogue.legal_texts(self._state, bool(self._trial.first_turn))

    @property
    def transcript(self) -> Transcript:
        where = self._config.env.name, self._config.eval.split, 0, self._task, 1
        steps = transcripts.in_words(self._dialogue, self._config, self._trial.record())
        return Transcript(*where, steps, self._name)

    def reply(self, typed: str) -> Step:
        """Plays an action or a remark, with or without its tags."""
        dialogue, reflecting = self._dialogue, self.reflecting
        tag = REMARK_TAG if reflecting else ACTION_TAG
        body = typed.rpartition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
        body = body.rstrip("\r\n") if reflecting else dialogue.canonical(body.strip()) or ""
        if not reflecting and not body:
            raise Unplayable("That is no action.")
        self._trial.reply(self._encoded(tag, body))
        served = self._trial.serve()
        self._check_failures()
        self._trial.advance(served)
        return self.transcript.steps[-1]

    def _encoded(self, tag: str, body: str) -> list[int]:
        limit = self._trial.context.limit
        try:
            ids = self._stepper.spelled(tag, body)
        except ValueError:
            raise Unplayable("This model has no symbols for that.") from None
        if len(ids) > limit:
            raise Unplayable(f"That takes {len(ids)} tokens, and the model's limit is {limit}.")
        return ids

    def _check_failures(self) -> None:
        for key, tokens in self._dialogue.take_needs():
            self.__exit__()
            raise LamerError(f"A text has {tokens} tokens. Set {key} to at least that.")
        for cause in map(failures.gist, self._dialogue.take_failures()):
            self.__exit__()
            raise LamerError(f"The environment failed with: {cause} Mend it, or try another task.")
