"""Checks a batch for texts that were cut and for trials that have failed, before it is used."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from lamer_jax.algorithm import limits
from lamer_jax.algorithm.bound import BoundEnvironment
from lamer_jax.distributed import hosts
from lamer_jax.errors import LamerError
from lamer_jax.rollout.trials import Trials
from lamer_jax.tasks import failures

Report = Callable[[list[str]], Any]  # is told why trials have failed

_FIELDS = ("failed", "raised", "dropped_tokens", "prompt_length", "cut_history", "reflection")


def review(env: BoundEnvironment, trials: Trials, report: Report, alone: bool = True) -> None:
    """Checks a batch. Every process calls this alike.

    It raises `Outgrown` if a limit that nobody has set has cut a text. It has `report` say why
    trials have failed, and raises an error if many have. The batch is not `alone` if others of the
    same evaluation have trials that did not fail, or may yet have.
    """
    if not _can_go_wrong(env):
        return
    causes = env.dialogue.take_failures()
    trials = _on_host(trials.only(*_FIELDS))
    check_limits(env, trials)
    failed = (trials.failed | trials.raised).any(-1)
    if failed.any():
        causes = [cause for each in hosts.gather(causes) for cause in each]
        _check_failures(env, causes, report, everything=alone and bool(failed.all()))


def review_when_run(env: BoundEnvironment, trials: Trials, report: Report) -> None:
    """Adds the checks of `review` to the program that is being traced, as a callback."""

    def on_host(trials: Trials) -> None:
        trials = jax.tree.map(np.asarray, trials)
        causes = env.dialogue.take_failures()
        needed = _needed_limits(env, trials, env.dialogue.take_needs())
        if needed:
            wanted = " and ".join(f"{key} to at least {tokens}" for key, tokens in needed.items())
            raise LamerError(
                f"A text is longer than a token limit that was chosen automatically. Set {wanted}."
            )
        _check_failures(env, causes, report, bool((trials.failed | trials.raised).any(-1).all()))

    if _can_go_wrong(env):
        jax.debug.callback(on_host, trials.only(*_FIELDS))


def check_limits(env: BoundEnvironment, trials: Trials) -> None:
    """Raises `Outgrown` if a limit that nobody has set was too small for trials on the host."""
    needs = []
    if env.dialogue.can_fail:
        needs = [need for each in hosts.gather(env.dialogue.take_needs()) for need in each]
    needed = _needed_limits(env, trials, needs)
    if needed:
        raise limits.outgrown(env.member, env.model.source, needed)


def _can_go_wrong(env: BoundEnvironment) -> bool:
    return env.dialogue.can_fail or _can_drop_history(env) or _can_cut_remarks(env)


def _can_drop_history(env: BoundEnvironment) -> bool:
    is_limited = env.dialogue.prompt.capacity == env.config.prompt.max_tokens
    return is_limited and env.config.is_unset("prompt.max_tokens")


def _can_cut_remarks(env: BoundEnvironment) -> bool:
    is_limited = env.config.trial.reflects and env.dialogue.cut_remark.can_cut
    return is_limited and env.config.is_unset("prompt.remark_tokens")


def _needed_limits(
    env: BoundEnvironment, trials: Trials, needs: list[tuple[str, int]]
) -> dict[str, int]:
    """Returns the tokens that each exceeded limit needs. `needs` are a text environment's."""
    needed: dict[str, int] = {}
    for key, tokens in needs:
        needed[key] = max(tokens, needed.get(key, 0))
    if _can_drop_history(env) and trials.dropped_tokens.any():
        needed["prompt.max_tokens"] = int((trials.dropped_tokens + trials.prompt_length).max())
    if _can_cut_remarks(env) and (trials.cut_history & trials.reflection).any():
        needed["prompt.remark_tokens"] = env.config.prompt.remark_tokens + 1
    return needed


def _check_failures(
    env: BoundEnvironment, causes: list[str], report: Report, everything: bool
) -> None:
    if causes:  # If a trial has failed without one, a policy is to blame.
        report(causes)
        failures.check(causes, env.config.get("env.max_failures"), everything)


def _on_host(trials: Trials) -> Trials:
    is_there = all(isinstance(x, np.ndarray | np.generic) for x in jax.tree.leaves(trials))
    return trials if is_there else hosts.fetch(trials)
