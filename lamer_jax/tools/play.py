"""One trial on an evaluation's task, played by a model or by a person."""

import contextlib
import numbers
from typing import Any

import jax
import numpy as np

from lamer_jax.algorithm import limits
from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.algorithm.environments import open_dialogue, open_members, playable
from lamer_jax.algorithm.models import find_model
from lamer_jax.algorithm.review import review
from lamer_jax.config import Config, mix
from lamer_jax.config.overrides import with_chosen
from lamer_jax.distributed import hosts
from lamer_jax.errors import LamerError, printable
from lamer_jax.evaluation import transcripts
from lamer_jax.evaluation.players import show_failures
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout.progress import Progress
from lamer_jax.rollout.stepwise import Stepper, Trial
from lamer_jax.runtime import out_of_memory
from lamer_jax.tasks import failures, seeds
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG
from lamer_jax.view.step import Step
from lamer_jax.view.transcript import Transcript


def check_task(config: Config, task: Any, start: Any = None) -> None:
    """Raises an error unless a single trial can be played on that task number, or on `start`."""
    if not isinstance(task, numbers.Integral) or not 1 <= int(task) <= config.eval.tasks:
        raise LamerError(
            f"There is no task {task!r:.60}. Choose from 1 to {config.eval.tasks} (eval.tasks), "
            "or give a board or a task of your own as start."
        )
    if start is not None and task != 1:
        raise LamerError(
            "A trial has one task. Give either a task number or a start, but not both."
        )
    if config.eval.memory != "own":
        raise LamerError(
            f"eval.memory is {config.eval.memory}, but a single trial can see only its own memory. "
            "Set eval.memory to own."
        )


def by_model(
    env: BoundEnvironment, params: Decoder, step: int, task: Any, start: Any = None
) -> Transcript:
    """Returns the model's trial on a task. A `task` that is not a number is taken as `start`."""
    config = env.config
    key = seeds.root(config.seed)
    if getattr(task, "shape", None) == ():
        task = task.item()
    if start is None and not isinstance(task, numbers.Number | None):
        task, start = 1, task
    check_task(config, task, start)
    first = (int(task) - 1) * config.eval.trials_per_task
    with out_of_memory.explained(config, "rollout"):
        if start is None:
            replicas = env.model.hardware.replicas
            trials, _ = env.play_evaluation(params, key, step, first, count=replicas)
        else:
            call = env.rollouts.from_start.call(
                mix.named("the evaluation", env.name),
                *(params, key, np.int32(step), env.game.written(start), env.dialogue.host),
                sizes=env.sizes.evaluation,
            )
            trials = env.runner.run(call)
        trials = jax.tree.map(lambda x: x[:1], hosts.fetch(trials))
    review(env, trials, show_failures)
    if start is None:
        return transcripts.of_evaluation(env, trials, step, 1, first)[0]
    steps = transcripts.steps_of(env, trials, (0, 0))
    return Transcript(
        config.env.name, "own", step, 0, 1, steps, env.name, has_wins=env.game.has_wins
    )


class Unplayable(Exception):
    """Raised if the typed text is not a reply that can be played. The turn is not spent."""


class ByHand(contextlib.AbstractContextManager):
    """A trial that a person plays, with the rollout's own rules and prompts and no weights."""

    def __init__(
        self, config: Config, task: int, name: str | None = None, start: Any = None
    ) -> None:
        """Opens the evaluation's `task`, counted from 1, or `start`, in the environment `name`."""
        members = open_members(config)
        names = [member.name for member in members]
        self._name = mix.choose(names, name)
        member = members[names.index(self._name)]
        check_task(member.config, task, start)
        member = playable(member)
        source = find_model(config, members)
        self._config = with_chosen(member.config, {"": limits.measure(member, source)})
        self._task = task if start is None else 0  # A transcript has 0 for a user's own task.
        self._has_wins = member.game.has_wins
        self._dialogue = open_dialogue(self._config, member.game, source.vocabulary)
        split = self._config.eval.split
        if start is None:
            key = member.tasks.eval_keys(np.array([task - 1]))[0]
            state = self._dialogue.open_one(key, split)
        else:
            key = member.game.written(start)
            state = self._dialogue.given_starts().open_one(key, split)
        self._check_failures()
        self._stepper = Stepper(self._dialogue)
        self._trial = Trial(self._stepper, state, key)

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
        """Whether the trial is over."""
        return bool(self._now.done)

    @property
    def reflecting(self) -> bool:
        """Whether the next step is a reflection."""
        return bool(self._now.reflection)

    @property
    def place(self) -> tuple[int, int | None]:
        """The next step's attempt and turn, as `Step` counts them."""
        attempt = int(self._now.attempt)
        if self.reflecting:
            return attempt, None
        return attempt + 1, int(self._now.history.current.turns) + 1

    @property
    def prompt(self) -> str:
        """The prompt that a model would get for the next step."""
        return self._dialogue.vocabulary.decode(self._trial.prompt)

    @property
    def board(self) -> str:
        """The current board, as text."""
        return self._dialogue.spell_board(np.asarray(self._dialogue.board(self._state)))

    @property
    def actions(self) -> list[str]:
        """The actions that are legal now."""
        return self._dialogue.legal_texts(self._state, bool(self._trial.first_turn))

    @property
    def transcript(self) -> Transcript:
        """The trial so far."""
        heading = self._config.env.name, self._config.eval.split, 0, self._task, 1
        steps = transcripts.in_words(self._dialogue, self._config, self._trial.record())
        return Transcript(*heading, steps, self._name, has_wins=self._has_wins)

    def reply(self, typed: str) -> Step:
        """Plays an action or a remark, with or without its tags, and returns the step.

        It raises `Unplayable` for a text that cannot be played.
        """
        tag = REMARK_TAG if self.reflecting else ACTION_TAG
        _, _, after_opening = typed.rpartition(f"<{tag}>")
        body, _, _ = after_opening.partition(f"</{tag}>")
        if self.reflecting:
            body = body.rstrip("\r\n")
        else:
            body = self._dialogue.canonical(body.strip()) or ""
            if not body:
                raise Unplayable("That is no action.")
        self._trial.reply(self._encoded(tag, body))
        served = self._trial.serve()
        self._check_failures()
        self._trial.advance(served)
        self._trial.restart()
        self._check_failures()
        return self.transcript.steps[-1]

    def _encoded(self, tag: str, body: str) -> list[int]:
        """Returns the ids of the reply with that tag and body, or raises `Unplayable`."""
        limit = self._trial.context.limit
        try:
            ids = self._stepper.spelled(tag, body)
        except ValueError:
            ids = self._encoded_by_word(tag, body)
        if len(ids) > limit:
            raise Unplayable(f"That takes {len(ids)} tokens, and the model's limit is {limit}.")
        return ids

    def _encoded_by_word(self, tag: str, body: str) -> list[int]:
        """Returns the ids of a reply in which each word names a symbol, or raises `Unplayable`.

        Many symbols of a model from scratch begin with a space or a newline, as " orange" does.
        A person leaves that character out.
        """
        vocabulary = self._dialogue.vocabulary
        symbols = [vocabulary.decode([token]) for token in range(len(vocabulary.spellings))]
        by_word = {symbol.strip(): symbol for symbol in symbols}
        for unusable in ("", f"<{tag}>", f"</{tag}>"):
            by_word.pop(unusable, None)
        words = [body.strip()] if body.strip() in by_word else body.split()
        try:
            return self._stepper.spelled(tag, "".join(by_word[word] for word in words))
        except (KeyError, ValueError):
            listed = printable("  ".join(by_word))
            raise Unplayable(
                f"This model has no symbols for that text. You can use these symbols:\n{listed}\n"
                "Please type another text."
            ) from None

    def _check_failures(self) -> None:
        """Closes the environment and raises an error if it has failed, or a text is too long."""
        needs = self._dialogue.take_needs()
        if needs:
            key, tokens = needs[0]
            self.__exit__()
            raise LamerError(
                f"A text has {tokens} tokens, which is more than {key} allows. Set {key} to at "
                f"least {tokens}."
            )
        causes = self._dialogue.take_failures()
        if causes:
            cause = failures.gist(causes[0])
            self.__exit__()
            raise LamerError(
                f"The environment failed with: {cause} Fix the environment, or try another task."
            )
