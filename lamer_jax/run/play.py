"""One trial on an evaluation's task, played by a model or by a person."""

import contextlib
import functools
import itertools
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lamer_jax.config import Config
from lamer_jax.errors import LamerError
from lamer_jax.model.decoder import Decoder
from lamer_jax.rollout import progress
from lamer_jax.run import failures, games, hosts, memory, transcripts
from lamer_jax.run.experiment import Experiment
from lamer_jax.run.models import find_model
from lamer_jax.run.seeds import eval_tasks_key
from lamer_jax.text.game import Syntax
from lamer_jax.text.game_dialogue import GameDialogue
from lamer_jax.text.grammar import ACTION_TAG, REMARK_TAG
from lamer_jax.text.host_dialogue import HostDialogue
from lamer_jax.text.ids import Ids
from lamer_jax.view.transcript import Step, Transcript

_ONE = np.ones(1, bool)  # of one lane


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
    failures.review(experiment, trials.failed[:1], failures.show)
    return transcripts.of_evaluation(experiment, trials, step, 1, first)[0]


class Unplayable(Exception):
    """What was typed is no reply. The turn is not spent."""


class ByHand(contextlib.AbstractContextManager):
    """A trial that goes by the rollout's own rules and prompts. It needs no weights."""

    def __init__(self, config: Config, task: int) -> None:
        check_task(config, task)
        text = games.text_game(config)
        games.check_data(config, text)
        self._config, self._task, self._steps = config, task, list[Step]()
        self._dialogue = dialogue = games.dialogue(
            config, text, find_model(config, text).vocabulary
        )
        self._prompt = jax.jit(functools.partial(progress.prompt, dialogue))
        self._advance = jax.jit(functools.partial(progress.advance, dialogue))
        keys = dialogue.task_keys(eval_tasks_key(config), np.array([task - 1]))
        if isinstance(dialogue, HostDialogue):
            starts = dialogue.bridge.open(config.eval.split, 0, _ONE, keys)
        else:
            starts = dialogue.prepare(keys, config.eval.split)
        self._now = progress.begin(dialogue, self._only(starts))

    def __exit__(self, *_: object) -> None:
        if isinstance(self._dialogue, HostDialogue):
            self._dialogue.bridge.close()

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
        dialogue = self._dialogue
        if isinstance(dialogue, HostDialogue):
            return dialogue.bridge.offered(0, bool(progress.first_turn(self._now)))
        legal = np.asarray(dialogue.legal(self._now.state))
        return list(itertools.compress(dialogue.text.spellings, legal))

    @property
    def transcript(self) -> Transcript:
        config = self._config
        return Transcript(config.env.name, config.eval.split, 0, self._task, 1, tuple(self._steps))

    def reply(self, typed: str) -> Step:
        """Plays an action or a remark, with or without its tags."""
        dialogue, reflecting = self._dialogue, self.reflecting
        tag = REMARK_TAG if reflecting else ACTION_TAG
        body = typed.rpartition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
        body = body.rstrip("\r\n") if reflecting else body.strip()
        if not reflecting and isinstance(dialogue, GameDialogue):
            body = dialogue.text.spellings[_action(dialogue.text.syntax, body)]
        elif not reflecting and not body:
            raise Unplayable("That is no action.")
        reply = self._encoded(text := f"<{tag}>{body}</{tag}>")
        states, outcome = self._parsed(reply)
        served = None
        if isinstance(dialogue, HostDialogue):
            served = self._now.state
            if not reflecting:
                replies = jax.tree.map(lambda x: x[None], reply)
                first = np.asarray(progress.first_turn(self._now))[None]
                served = self._only(dialogue.bridge.step(0, _ONE, replies, first))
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

    def _only(self, states: Any) -> Any:
        if isinstance(self._dialogue, HostDialogue) and states.notes.failed[0]:
            self.__exit__()
            cause = failures.gist(self._dialogue.bridge.take_failures()[-1])
            raise LamerError(f"The environment failed with: {cause} Mend it, or try another task.")
        return jax.tree.map(lambda x: jnp.asarray(x[0]), states)


def _action(syntax: Syntax, typed: str) -> int:
    """A person may leave out brackets, and put spaces for commas."""
    listed = re.sub(r"[\s,]+", ",", typed.strip("() "))
    for text in (typed, listed, f"({listed})"):
        state: Any = syntax.start
        for char in "".join(text.lower().split()):
            if state is not None:
                state = syntax.feed(state, char if char in syntax.alphabet else "\0")
        if state is not None and (action := syntax.action(state)) is not None:
            return action
    raise Unplayable("That is no action.")
