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
from lamer_jax.evaluation.exploration import Scores
from lamer_jax.evaluation.policy import Messages, PolicyPlayer
from lamer_jax.evaluation.suites import evaluate_all
from lamer_jax.experiment import startup
from lamer_jax.experiment.environments import environment_notes
from lamer_jax.experiment.mix import Mix
from lamer_jax.storage import base_model, replies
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
) -> tuple[int, Scores]:
    """A policy that is scored with a `run` is taken for that run's latest model."""
    if isinstance(policy, Endpoint):
        ask, described = policy.ask, {"served_model": policy.model, "request": policy.request}
    elif callable(policy):
        ask, described = lambda question: policy(question.messages), {}  # type: ignore[misc]
    else:
        raise LamerError("A policy is a function from chat messages to a reply, or an Endpoint.")
    config = _unmasked(config)
    step = max((row["step"] for row in run.rows()), default=0) if run else 0
    with contextlib.ExitStack() as stack:
        stack.enter_context(startup.running(config))
        files = stack.enter_context(base_model.kept(run, config.model))
        mix = stack.enter_context(contextlib.closing(Mix(config, files=files)))
        if log:
            stack.enter_context(replies.claimed(log, mix.config, described))
        known = replies.Replies(log)
        notes = [*environment_notes(mix.first.members), *mix.first.limit_notes] * progress
        notes += (
            [f"Using the {len(known)} replies that are in {log.path}."] if log and known else []
        )
        for note in notes:
            console.say(note)
        player, trained = (
            PolicyPlayer(ask, known, failures.show),
            overlap.training_tasks(mix.first, run),
        )
        found, trials = evaluate_all(
            mix, player, step, progress, failures.show, trained, keeper.keep
        )
        row: dict[str, Any] = {
            name: None if _OF_OUR_SAMPLER.search(name) else x for name, x in found.metrics.items()
        }
        keeper.finish(mix, row)
        if log:
            replies.finish(log, {"step": step} | row, found.outcomes.as_json(), trials)
        return step, found._replace(metrics=row)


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
