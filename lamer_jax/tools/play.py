"""One trial on an evaluation's task, played by a model or by a person."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.config import Config
from lamer_jax.distributed import hosts
from lamer_jax.errors import LamerError
from lamer_jax.experiment import memory, transcripts
from lamer_jax.experiment.environments import open_dialogue, open_members
from lamer_jax.experiment.mix import choose
from lamer_jax.experiment.models import find_model
from lamer_jax.experiment.programs import Experiment
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout import progress
from lamer_jax.tasks import failures
from lamer_jax.tasks.seeds import eval_tasks_key
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG
from lamer_jax.text.ids import Ids
from lamer_jax.view.step import Step
from lamer_jax.view.transcript import Transcript


def check_task(config: Config, task: Any) -> None:
    if not hasattr(task, "__index__") or not 1 <= task <= config.eval.tasks:
        raise LamerError(
            f"There is no task {task!r}. Choose from 1 to {config.eval.tasks} (eval.tasks)."
        )
    if config.eval.memory != "own":
        raise LamerError("A single trial has only its own memory. Set eval.memory to own.")


def by_model(experiment: Experiment, model: Decoder, step: int, task: int) -> Transcript:
    config = experiment.config
    check_task(config, task)
    first, size = (int(task) - 1) * config.eval.trials_per_task, experiment.hardware.replicas
    with memory.explained(config, "rollout"):
        trials = hosts.fetch(experiment.eval_rollout(model, step, first, size=size))
    experiment.review_failures(trials.failed[:1], failures.show)
    return transcripts.of_evaluation(experiment, trials, step, 1, first)[0]


class Unplayable(Exception):
    """What was typed is no reply. The turn is not spent."""


class ByHand(contextlib.AbstractContextManager):
    """A trial that goes by the rollout's own rules and prompts. It needs no weights."""

    def __init__(self, config: Config, task: int, name: str | None = None) -> None:
        """`name` is that of one of the config's environments."""
        members = open_members(config)
        self._name = choose([member.name for member in members], name)
        _, config, environment, *_ = next(m for m in members if m.name == self._name)
        check_task(config, task)
        environment.check_data(config.prompt)
        self._config, self._task, self._steps = config, task, list[Step]()
        words = find_model(config, members).vocabulary
        self._dialogue = dialogue = open_dialogue(config, environment, words)
        self._prompt = jax.jit(functools.partial(progress.prompt, dialogue))
        self._advance = jax.jit(functools.partial(progress.advance, dialogue))
        key = dialogue.task_keys(eval_tasks_key(config.eval), np.array([task - 1]))[0]
        start = dialogue.open_one(key, config.eval.split)
        self._check_failures()
        self._now = progress.begin(dialogue, start)

    def __exit__(self, *_: object) -> None:
        self._dialogue.close()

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
        (tokens, length), _ = jax.device_get(self._prompt(self._now))
        return self._dialogue.vocabulary.decode(tokens[:length])

    @property
    def board(self) -> str:
        return self._dialogue.spell_board(np.asarray(self._dialogue.board(self._now.state)))

    @property
    def actions(self) -> list[str]:
        """The legal ones."""
        return self._dialogue.legal_texts(self._now.state, bool(progress.first_turn(self._now)))

    @property
    def transcript(self) -> Transcript:
        where = self._config.env.name, self._config.eval.split, 0, self._task, 1
        return Transcript(*where, tuple(self._steps), self._name)

    def reply(self, typed: str) -> Step:
        """Plays an action or a remark, with or without its tags."""
        dialogue, reflecting = self._dialogue, self.reflecting
        tag = REMARK_TAG if reflecting else ACTION_TAG
        body = typed.rpartition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
        body = body.rstrip("\r\n") if reflecting else dialogue.canonical(body.strip()) or ""
        if not reflecting and not body:
            raise Unplayable("That is no action.")
        reply = self._encoded(dialogue.grammar.spell(tag, body))
        text = dialogue.vocabulary.decode(np.asarray(reply.tokens)[: reply.length])
        states, outcome = self._parsed(reply)
        first = progress.first_turn(self._now)
        served = dialogue.serve_one(self._now.state, reply, first, reflecting)
        self._check_failures()
        place, prompt = self.place, self.prompt
        self._now, result = self._advance(self._now, reply, states, outcome, served)
        before, after = (
            "" if reflecting else dialogue.spell_board(np.asarray(board))
            for board in (result.before, result.after)
        )
        valid = not reflecting or bool(outcome >= 0)
        reward, won = float(result.reward), bool(result.won)
        self._steps.append(Step(*place, prompt, text, valid, reward, won, None, before, after))
        return self._steps[-1]

    def _encoded(self, text: str) -> Ids:
        try:
            ids = self._dialogue.vocabulary.encode(text.encode(errors="replace").decode())
        except ValueError:
            raise Unplayable("This model has no symbols for that.") from None
        ids = self._dialogue.grammar.read(self.reflecting, ids)
        limit = int(self._dialogue.grammar.limit(self._now.reflection))
        if len(ids) > limit:
            raise Unplayable(f"That takes {len(ids)} tokens, and the model's limit is {limit}.")
        tokens = np.pad(np.array(ids, np.int32), (0, self._dialogue.max_reply - len(ids)))
        return Ids(jnp.asarray(tokens), jnp.int32(len(ids)))

    def _parsed(self, reply: Ids) -> tuple[jax.Array, jax.Array]:
        """The grammar's state before each token, and the outcome."""
        grammar, legal = self._dialogue.grammar, self._dialogue.legal(self._now.state)
        states = [grammar.start(self._now.reflection)]
        for token in np.asarray(reply.tokens)[: int(reply.length)]:
            states.append(grammar.advance(states[-1], token, legal))
        padded = np.pad(np.array(states[:-1]), (0, len(reply.tokens) - int(reply.length)))
        return jnp.asarray(padded), jnp.maximum(grammar.outcome(states[-1]), -1)

    def _check_failures(self) -> None:
        for cause in map(failures.gist, self._dialogue.take_failures()):
            self.__exit__()
            raise LamerError(f"The environment failed with: {cause} Mend it, or try another task.")
