"""`lamer eval --endpoint`: scores a policy that is not our sampler."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

from lamer_jax import console
from lamer_jax.config import Config
from lamer_jax.config.files import environments, with_settings
from lamer_jax.errors import LamerError
from lamer_jax.evaluation import overlap
from lamer_jax.evaluation.policy import Messages, PolicyPlayer, Question
from lamer_jax.evaluation.suites import evaluate_all
from lamer_jax.experiment import limits, startup
from lamer_jax.experiment.environments import environment_notes
from lamer_jax.experiment.mix import Mix
from lamer_jax.storage import base_model, replies
from lamer_jax.storage.replies import Answer
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tasks import failures
from lamer_jax.tools.endpoint import Endpoint
from lamer_jax.tools.keeping import Keeper

Policy = Callable[[Messages], str] | Endpoint
_OF_OUR_SAMPLER = re.compile(r"/(cache_reuse|useful_lanes|entropy@\d+)$")


def scores(
    config: Config,
    policy: Policy,
    run: Workdir | None,
    log: Workdir | None,
    progress: bool,
    keeper: Keeper,
    same_policy: bool = False,
) -> tuple[int, dict[str, Any]]:
    """Returns the step and the metrics, whose scores are None if some trial could not be played.

    A policy that is scored with a `run` is taken for that run's latest model.
    """
    ask: Callable[[Question], Answer]
    if isinstance(policy, Endpoint):
        ask, described = policy.ask, {"served_model": policy.model, "request": policy.request}
    elif callable(policy):
        ask, described = lambda question: Answer(policy(question.messages)), {}
    else:
        raise LamerError("A policy is a function from chat messages to a reply, or an Endpoint.")
    step = max((row["step"] for row in run.rows()), default=0) if run else 0
    known = replies.Replies(log, same_policy)  # They outlast limits that grow.
    if log and known:
        console.say(f"Using the {len(known)} replies that are in {log.path}.")

    def play(config: Config) -> dict[str, Any]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(startup.running(config))
            files = stack.enter_context(base_model.kept(run, config.model))
            mix = stack.enter_context(contextlib.closing(Mix(config, files=files)))
            if log:
                stack.enter_context(replies.claimed(log, mix.config, described))
            notes = [*environment_notes(mix.first.members), *mix.first.limit_notes]
            for note in notes if progress else ():
                console.say(note)
            player = PolicyPlayer(ask, known, failures.show)
            trained = overlap.training_tasks(mix.first, run)
            keeper.start()
            try:
                found, trials = evaluate_all(
                    mix, player, step, progress, failures.show, trained, keeper.keep
                )
            except failures.NoScore as error:
                console.say(str(error))
                row, outcomes, trials = _no_score(config, error), None, []
            else:
                row = {
                    k: None if _OF_OUR_SAMPLER.search(k) else x for k, x in found.metrics.items()
                }
                outcomes = found.outcomes.as_json()
                keeper.finish(mix, row)
            if log:
                replies.finish(log, {"step": step} | row, outcomes, trials)
            return row

    return step, limits.growing(_unmasked(config), play)


def _no_score(config: Config, error: failures.NoScore) -> dict[str, Any]:
    scores = dict.fromkeys(f"eval/pass@{k + 1}" for k in range(config.trial.attempts))
    return scores | {"eval/trials": error.trials - error.failed, "eval/failed_trials": error.failed}


def _unmasked(config: Config) -> Config:
    if config.model.from_scratch:
        raise LamerError(
            "A policy gets its prompts in English, and model.name is scratch. Name a pretrained "
            "model, as the smol presets do: its tokenizer counts the tokens, and no weights "
            "are read."
        )
    members = environments(config)
    if any(each.reply.force_tags for each in members.values()):
        raise LamerError("A policy begins its own replies. Set reply.force_tags to false.")
    masked = {name: {"reply.mask": "none"} for name, c in members.items() if c.reply.mask != "none"}
    if masked:
        console.say("No mask applies to a policy. To compare, score ours with reply.mask none.")
    config = with_settings(config, masked)
    return config.model_copy(update={"log": config.log.model_copy(update={"trials": 2**24})})
