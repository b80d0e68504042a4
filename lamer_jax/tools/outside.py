"""`lamer eval --endpoint` and `--player`: scores a player that is not our sampler."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from lamer_jax import console
from lamer_jax.algorithm.build import assemble
from lamer_jax.algorithm.core import Algorithm
from lamer_jax.algorithm.environments import environment_notes
from lamer_jax.config import Config
from lamer_jax.config.overrides import environments, with_settings
from lamer_jax.errors import LamerError
from lamer_jax.evaluation import overlap
from lamer_jax.evaluation.intervals import Outcomes
from lamer_jax.evaluation.players import Player, show_failures
from lamer_jax.evaluation.policy import Messages, PolicyPlayer, Question
from lamer_jax.evaluation.scripted import Query, ScriptedPlayer, any_word, config_for_a_script
from lamer_jax.evaluation.suites import evaluate_all
from lamer_jax.runtime import startup
from lamer_jax.runtime.growing import growing
from lamer_jax.storage import base_model, replies
from lamer_jax.storage.replies import Answer
from lamer_jax.storage.workdir import Workdir
from lamer_jax.tasks import failures
from lamer_jax.tasks.environment import check_player
from lamer_jax.tools.endpoint import Endpoint
from lamer_jax.tools.keeping import Keeper

Policy = Callable[[Messages], str] | Endpoint
Row = dict[str, Any]

# The metrics that mean nothing for each kind of player, and are therefore null.
_OF_OUR_SAMPLER = re.compile(r"/(cache_reuse|useful_lanes|entropy@\d+)$")
_OF_A_MODEL = re.compile(rf"{_OF_OUR_SAMPLER.pattern}|/(prompt|reply)_tokens$")


def policy_scores(
    config: Config,
    policy: Policy,
    run: Workdir | None,
    log: Workdir | None,
    progress: bool,
    keeper: Keeper,
    same_policy: bool = False,
) -> Row:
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

    def play(config: Config) -> Row:
        with (
            startup.running(config),
            base_model.kept(run, config.model) as files,
            assemble(config, files=files) as algorithm,
            _claimed(log, algorithm, described),
        ):
            _say_notes(algorithm, algorithm.notes, progress)
            player = PolicyPlayer(ask, known, show_failures)
            trained = overlap.training_tasks(algorithm, run)
            try:
                return _scores(
                    algorithm, player, step, trained, _OF_OUR_SAMPLER, log, progress, keeper
                )[0]
            except failures.NoScore as error:
                console.say(str(error))
                row = {"step": step} | _no_score(config, error)
                if log:
                    replies.finish(log, row, None, [])
                return row

    return growing(_keeping_all_trials(_unmasked(config)), play)


def script_scores(
    config: Config,
    name: str,
    log: Workdir | None = None,
    progress: bool = True,
    keeper: Keeper | None = None,
    query: Query = any_word,
) -> tuple[Row, Outcomes]:
    """Returns the metrics of a scripted player, and its wins by task. It needs no model's files."""
    for own in environments(config).values():
        check_player(own.env.name, name)

    def play(config: Config) -> tuple[Row, Outcomes]:
        with (
            assemble(config, jax.local_devices()[:1], stand_in=True) as algorithm,
            _claimed(log, algorithm, {"player": name}),
        ):
            _say_notes(algorithm, [], progress)
            player = ScriptedPlayer(name, config.seed, query)
            return _scores(algorithm, player, 0, [], _OF_A_MODEL, log, progress, keeper or Keeper())

    config = config_for_a_script(config)
    return growing(_keeping_all_trials(config) if log else config, play)


def _scores(
    algorithm: Algorithm,
    player: Player,
    step: int,
    trained: Sequence[overlap.Trained] | None,
    meaningless: re.Pattern,
    log: Workdir | None,
    progress: bool,
    keeper: Keeper,
) -> tuple[Row, Outcomes]:
    keeper.start()
    (metrics, outcomes), trials = evaluate_all(
        algorithm.environments, player, step, progress, show_failures, trained, keeper.keep
    )
    metrics = {key: None if meaningless.search(key) else x for key, x in metrics.items()}
    keeper.finish(algorithm, metrics)
    row = {"step": step} | metrics
    if log:
        replies.finish(log, row, outcomes.as_json(), trials)
    return row, outcomes


def _claimed(log: Workdir | None, algorithm: Algorithm, player: dict[str, Any]) -> Any:
    if log is None:
        return contextlib.nullcontext()
    return replies.claimed(log, algorithm.config, player)


def _say_notes(algorithm: Algorithm, more: list[str], progress: bool) -> None:
    if progress:
        for note in (*environment_notes(algorithm.environments.members), *more):
            console.say(note)


def _no_score(config: Config, error: failures.NoScore) -> Row:
    scores = dict.fromkeys(f"eval/pass@{k + 1}" for k in range(config.trial.attempts))
    return scores | {"eval/trials": error.trials - error.failed, "eval/failed_trials": error.failed}


def _unmasked(config: Config) -> Config:
    if config.model.from_scratch:
        raise LamerError(
            "A policy gets its prompts in English, and model.name is scratch. Set model.name to a "
            "pretrained model, as the smol presets do. Only its tokenizer is used, to count "
            "tokens, and no weights are read."
        )
    members = environments(config)
    if any(each.reply.force_tags for each in members.values()):
        raise LamerError(
            "reply.force_tags is true, but the start of an outside policy's reply cannot be "
            "forced. Set reply.force_tags to false."
        )
    masked = {name: {"reply.mask": "none"} for name, c in members.items() if c.reply.mask != "none"}
    if masked:
        console.say(
            "No mask applies to a policy: its replies are not constrained by reply.mask. For a "
            "fair comparison, evaluate your own model with reply.mask set to none."
        )
    return with_settings(config, masked)


def _keeping_all_trials(config: Config) -> Config:
    return config.model_copy(update={"log": config.log.model_copy(update={"trials": 2**24})})
