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
from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.algorithm.review import check_limits
from lamer_jax.config import Config, EvalConfig
from lamer_jax.config.overrides import flatten
from lamer_jax.errors import LamerError
from lamer_jax.rollout.progress import MemoryOverride
from lamer_jax.rollout.stepwise import Stepper, Trial, stacked
from lamer_jax.rollout.trials import Trials
from lamer_jax.storage.replies import Answer, Replies
from lamer_jax.tasks import failures

Messages = list[dict[str, str]]


class Question(NamedTuple):
    """What a policy is asked at one step of a trial, and how it should sample its reply."""

    messages: Messages
    max_tokens: int
    prompt_tokens: int  # with the chat template, by the tokenizer of `model.name`
    sampling: EvalConfig
    thinking: bool | None  # None if the chat template has no switch for it
    seed: int = 0  # the same whenever this step of this evaluation is asked for


class RequestFailed(Exception):
    """Raised for a request that has failed, and that the client has already retried."""


class PolicyPlayer:
    """A `Player` that asks a policy. Each of `rollout.lanes` threads plays one trial at a time."""

    def __init__(
        self,
        ask: Callable[[Question], Answer],
        replies: Replies,
        report: Callable[[list[str]], Any],
    ) -> None:
        """`ask` is the policy, `replies` keeps its answers, and `report` is told of failures."""
        self._ask = ask
        self._replies = replies
        self._report = report
        self._stepper = functools.cache(Stepper)
        self._scored: set[str] = set()  # the environments in which a trial has come to its end

    def play(
        self, env: BoundEnvironment, step: int, first: int, overrides: MemoryOverride | None
    ) -> tuple[Trials, Any]:
        config, dialogue = env.config, env.dialogue
        max_failures = flatten(config)["env.max_failures"]  # A game in JAX has the default.
        numbers = np.arange(first, min(first + env.eval_batch, config.eval.trials))
        tasks = numbers // config.eval.trials_per_task
        keys = env.tasks.eval_keys(tasks)
        stepper = self._stepper(dialogue)
        slots = itertools.count()
        lane = threading.local()
        stop = threading.Event()
        causes: list[str] = []  # one for each trial in which the policy has failed

        def take_slot() -> None:
            lane.slot = next(slots)

        def play_trial(row: int) -> tuple[Trials, Any]:
            """Returns the record of one trial of the batch, [steps], and its own attempts."""
            override = jax.tree.map(lambda x: x[row], overrides)
            start = dialogue.open_one(keys[row], config.eval.split, lane.slot)
            trial = Trial(stepper, start, keys[row], override)
            failed = bool(dialogue.info(trial.now.state).failed)
            while not (failed or trial.now.done or stop.is_set()):
                place = env.name, first + row, len(trial.steps)
                if trial.context.dropped and config.is_unset("prompt.max_tokens"):
                    stop.set()  # No request is spent on a prompt that will be made again.
                    check_limits(env, trial.so_far())
                try:
                    reply, was_cut = self._answer(place, _question(config, trial, place))
                except _NoReply as error:
                    causes.append(f"Trial {first + row + 1}:\n{error}")
                    failed = True
                    break
                ids = stepper.encode(reply, bool(trial.now.reflection), bool(was_cut))
                trial.reply(ids, was_cut)
                trial.advance(trial.serve(lane.slot))
                trial.restart(slot=lane.slot)
            if len(causes) >= max_failures:
                stop.set()
            remembered = trial.now.override
            return trial.record(failed), None if remembered is None else remembered.attempts

        with ThreadPoolExecutor(config.rollout.at_once, initializer=take_slot) as pool:
            try:
                played = list(pool.map(play_trial, range(len(numbers))))
            finally:  # After an interrupt, the requests that are under way are still kept.
                stop.set()
        trials, memories = stacked(played)
        if not trials.failed.any(-1).all():
            self._scored.add(env.name)
        if causes:
            self._report(causes)
            if len(causes) >= max_failures or env.name not in self._scored:
                raise LamerError(
                    f"The policy failed in {len(causes)} trial(s) of one batch. The last error "
                    f"was: {failures.gist(causes[-1])} Fix the cause, and run the same command "
                    "again."
                )
        return jax.tree.map(lambda x: x[:, None], trials), memories

    def _answer(self, place: tuple, question: Question) -> Answer:
        """Returns the stored answer to a question, or else asks the policy and stores that."""
        key = *place, question.messages
        stored = self._replies.get(key)
        if stored is not None and not self._replies.wants_proof():
            return stored
        answer = self._ask_with_retries(question)
        self._replies.keep(key, answer)
        return answer

    def _ask_with_retries(self, question: Question) -> Answer:
        """Returns the policy's answer, or raises `_NoReply`."""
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
                raise _NoReply(f"A policy must return its reply as a str, not a {kind}")
            return answer
        raise _NoReply(cause)


class _NoReply(Exception):
    """Raised if the policy gives no reply, which fails the trial."""


def _question(config: Config, trial: Trial, place: tuple) -> Question:
    """Returns the question for a trial's next step.

    `place` is the environment's name, the trial's number and the step's index.
    """
    vocabulary = trial.dialogue.vocabulary
    before, after = vocabulary.before, vocabulary.after  # the chat template around a message
    text = vocabulary.decode(trial.prompt[len(before) : len(trial.prompt) - len(after)])
    system = config.prompt.system
    messages = [{"role": "system", "content": system.strip()}] if system else []
    messages.append({"role": "user", "content": text})
    prompt_tokens = len(before) + len(vocabulary.encode(text)) + len(after)
    has_switch = config.model.thinking or "</think>" in vocabulary.decode(after)
    return Question(
        messages=messages,
        max_tokens=int(trial.context.limit),
        prompt_tokens=prompt_tokens,
        sampling=config.eval,
        thinking=config.model.thinking if has_switch else None,
        seed=zlib.crc32(repr((config.seed, *place)).encode()) >> 1,
    )
