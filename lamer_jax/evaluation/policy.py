"""Plays an evaluation's trials with replies that come from outside the compiled program."""

import functools
import itertools
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from envs_jax.host.pool import TRIES
from lamer_jax.config import Config, EvalConfig
from lamer_jax.errors import LamerError
from lamer_jax.experiment.programs import Experiment
from lamer_jax.rollout.progress import MemoryOverride
from lamer_jax.rollout.stepwise import Stepper, Trial, stacked
from lamer_jax.rollout.trials import Trials
from lamer_jax.storage.replies import Answer, Replies
from lamer_jax.tasks import failures

Messages = list[dict[str, str]]


class Question(NamedTuple):
    messages: Messages
    max_tokens: int
    prompt_tokens: int  # with the chat template, by the tokenizer of `model.name`
    sampling: EvalConfig
    thinking: bool | None  # None if the chat template has no switch for it
    seed: int = 0  # the same whenever this step of this evaluation is asked for


class RequestFailed(Exception):
    """A request has failed, and has been tried again already."""


class PolicyPlayer:
    """A `Play`. Each of `rollout.lanes` threads plays one trial at a time."""

    def __init__(
        self,
        ask: Callable[[Question], Answer],
        replies: Replies,
        report: Callable[[list[str]], Any],
    ) -> None:
        self._ask, self._replies, self._report = ask, replies, report
        self._stepper = functools.cache(Stepper)
        self._scored: set[str] = set()  # the environments in which a trial has come to its end

    def __call__(
        self, experiment: Experiment, step: int, first: int, overrides: MemoryOverride | None
    ) -> tuple[Trials, Any]:
        config, dialogue = experiment.config, experiment.dialogue
        numbers = np.arange(first, min(first + experiment.eval_batch, config.eval.trials))
        tasks = numbers // config.eval.trials_per_task
        keys, stepper = experiment.tasks.eval_keys(tasks), self._stepper(dialogue)
        slots, lane, stop, causes = (
            itertools.count(),
            threading.local(),
            threading.Event(),
            list[str](),
        )

        def take_slot() -> None:
            lane.slot = next(slots)

        def play(row: int) -> tuple[Trials, Any]:
            override = jax.tree.map(lambda x: x[row], overrides)
            trial = Trial(
                stepper, dialogue.open_one(keys[row], config.eval.split, lane.slot), override
            )
            failed = bool(dialogue.info(trial.now.state).failed)
            while not (failed or trial.now.done or stop.is_set()):
                place = experiment.name, first + row, len(trial.steps)
                if trial.context.dropped and config.is_unset("prompt.max_tokens"):
                    stop.set()  # No request is spent on a prompt that will be made again.
                    experiment.check_limits(trial.so_far())
                try:
                    reply, was_cut = self._answer(place, _question(config, trial, place))
                except _NoReply as error:
                    causes.append(f"Trial {first + row + 1}:\n{error}")
                    failed = True
                    break
                trial.reply(stepper.encode(reply, bool(trial.now.reflection)), was_cut)
                trial.advance(trial.serve(lane.slot))
            if len(causes) >= config.env.max_failures:
                stop.set()
            return trial.record(failed), trial.now.history.memory

        with ThreadPoolExecutor(config.rollout.at_once, initializer=take_slot) as pool:
            try:
                played = list(pool.map(play, range(len(numbers))))
            finally:  # After an interrupt, the requests that are under way are still kept.
                stop.set()
        trials, memories = stacked(played)
        if not trials.failed.any(-1).all():
            self._scored.add(experiment.name)
        if causes:
            self._report(causes)
            if len(causes) >= config.env.max_failures or experiment.name not in self._scored:
                raise LamerError(
                    f"The policy failed in {len(causes)} trial(s) of one batch, most recently "
                    f"with: {failures.gist(causes[-1])} Mend that, and run the same command."
                )
        return jax.tree.map(lambda x: x[:, None], trials), memories

    def _answer(self, place: tuple, question: Question) -> Answer:
        key = *place, question.messages
        stored = self._replies.get(key)
        if stored is not None and not self._replies.wants_proof():
            return stored
        answer = self._asked(question)
        self._replies.keep(key, answer)
        return answer

    def _asked(self, question: Question) -> Answer:
        for _ in range(TRIES):
            try:
                answer = self._ask(question)
            except RequestFailed as error:
                raise _NoReply(" ".join(str(error).split())) from error
            except Exception as error:  # A user's function can raise anything.
                cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
                continue
            if not isinstance(answer.text, str):
                kind = type(answer.text).__name__
                raise _NoReply(f"A policy returns its reply as a str, not a {kind}")
            return answer
        raise _NoReply(cause)


class _NoReply(Exception):
    """The trial has failed."""


def _question(config: Config, trial: Trial, place: tuple) -> Question:
    words, system = trial.dialogue.vocabulary, config.prompt.system
    text = words.decode(trial.prompt[len(words.before) : -len(words.after)])
    messages = [{"role": "system", "content": system.strip()}] if system else []
    tokens = len(words.before) + len(words.encode(text)) + len(words.after)
    switched = config.model.thinking or "</think>" in words.decode(words.after)
    return Question(
        [*messages, {"role": "user", "content": text}],
        int(trial.context.limit),
        tokens,
        config.eval,
        config.model.thinking if switched else None,
        zlib.crc32(repr((config.seed, *place)).encode()) >> 1,
    )
