"""Finds idle keys, which can have no effect on a run.

A preset may hold idle keys, but those that a user sets are refused.
"""

from collections.abc import Iterable, Iterator

from lamer_jax.config import PROMPTING_METHODS, Config, HostConfig
from lamer_jax.config.games import GAMES
from lamer_jax.config.hooks import is_users

# Each tuple holds prefixes of keys.
_TRAINING_KEYS = (
    "optim.",
    "loss.",
    "sampling.",
    "train.warm_start.",
    "train.filter",
    "train.epochs",
    "trial.shared_first_attempt",
)
_TEXT_ENVIRONMENT_KEYS = (
    "prompt.observation_tokens",
    "prompt.summary_tokens",
    "prompt.menu_tokens",
    "prompt.action_tokens",
    "prompt.feedback_tokens",
    "prompt.wording.feedback",
    "reply.trie_tokens",
)
_REFLECTION_KEYS = (
    "reply.reflection_tokens",
    "prompt.remark_tokens",
    "prompt.reflect_window",
    "prompt.wording.reflect",
    "prompt.wording.review",
    "prompt.wording.no_remark",
    "prompt.wording.remark",
    "loss.reflection_entropy_bonus",
    "credit.signalling_",
)
_TRAJECTORY_KEYS = ("prompt.memory_window", "prompt.wording.earlier_")
_MEMORY_KEYS = (
    "prompt.wording.won",
    "prompt.wording.lost",
    "prompt.wording.attempt_number",
    "prompt.wording.restart",
)
_WARM_START_KEYS = (
    "train.warm_start.player",
    "train.warm_start.trials",
    "train.warm_start.later_turns",
    "train.warm_start.won_only",
    "train.warm_start.learning",
)
# These keys of `train` decide an evaluation's environments and the size of its batches.
_EVALUATION_KEYS = ("train.mix", "train.tasks", "train.trials_per_task", "train.minibatch_trials")
# These keys decide the weights of step 0.
_STEP_0_KEYS = ("train.warm_start.", "train.init_", "optim.")


def why_idle(configs: Iterable[Config], key: str) -> str | None:
    """Returns why `key` has no effect, or None if it has an effect in one of the configs.

    Each config describes one environment, and the reason is that of the first.
    """
    reasons = [_reason(config, key) for config in configs]
    return reasons[0] if all(reasons) else None


def _reason(config: Config, key: str) -> str | None:
    """Returns the first reason why `key` has no effect in `config`, or None if there is none."""
    for prefixes, reason in _idle_keys(config):
        if key.startswith(prefixes):
            return reason
    return None


def _idle_keys(config: Config) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields the prefixes of each group of keys that have no effect in `config`, and the reason."""
    trial = config.trial
    credit = config.credit
    built_in_advantages = not credit.advantage_function  # A user's function may read any key.

    if config.method in PROMPTING_METHODS:
        yield _TRAINING_KEYS, f"{config.method} does not train"
    if not isinstance(config.env, HostConfig):
        yield _TEXT_ENVIRONMENT_KEYS, f"{config.env.name} is not a text environment"
    if config.reply.mask != "legal":
        yield ("reply.trie_tokens",), "reply.mask is not legal"
    if not trial.reflects:
        yield _REFLECTION_KEYS, "this agent writes no reflections"
    if not trial.remembers or trial.memory in ("reflections", "note"):
        yield _TRAJECTORY_KEYS, "this agent sees no earlier trajectories"
    if not trial.remembers:
        yield _MEMORY_KEYS, "this agent has no memory"
    if trial.memory == "both":
        yield ("prompt.wording.no_remark",), "trial.memory is both"
    if trial.ends_at_a_win:
        yield ("prompt.wording.won", "prompt.wording.earlier_start"), "trial.schedule is until_win"
    if not is_users("trial.memory", trial.memory):
        yield ("trial.reflections",), "a built-in trial.memory decides whether the agent reflects"
    if trial.attempts == 1:
        yield ("trial.schedule",), "trial.attempts is 1"
    if config.env.name != "sokoban" or config.model.from_scratch:
        yield (
            ("prompt.wording.dead_end",),
            "that text appears only when a pretrained model plays Sokoban",
        )
    if trial.turns == 1:
        yield ("prompt.history_window",), "trial.turns is 1"
    if trial.turns == 1 and built_in_advantages:
        yield ("credit.gamma_step",), "trial.turns is 1"

    trains_single_attempts = config.for_training().trial.attempts == 1
    if trains_single_attempts:
        yield ("trial.shared_first_attempt",), "it trains on single attempts"
    if trains_single_attempts and built_in_advantages:
        yield ("credit.gamma_traj",), "it trains on single attempts"
    if credit.estimator != "gigpo" and built_in_advantages:
        yield ("credit.step_weight", "credit.divide_by_std"), "credit.estimator is not gigpo"
    if credit.estimator != "ppo" and built_in_advantages:
        yield ("credit.gae_lambda", "loss.value_"), "credit.estimator is not ppo"
    if credit.signalling_bonus is None and built_in_advantages:
        yield ("credit.signalling_entropy",), "credit.signalling_bonus is null"
    if not config.model.from_scratch:
        yield ("model.scratch.",), "model.name is not scratch"
    if config.optim.decay_steps is None and not config.warm_steps:
        yield ("optim.final_fraction",), "optim.decay_steps is null"
    if not config.model.thinking:
        yield ("reply.thinking_tokens",), "model.thinking is false"
    if not config.train.warm_start.steps:
        yield _WARM_START_KEYS, "train.warm_start.steps is 0"

    sparse = config.get("env.reward") != "shaped" and not GAMES[config.env.name].sampled
    if (sparse and trial.ends_at_a_win) or trains_single_attempts:
        reason = "it needs several attempts in training, and a reward for those that fail"
        yield ("credit.attempt_reward",), reason
    if not config.checkpoint.best:
        yield ("checkpoint.best_mode",), "checkpoint.best is null"
    if not config.log.trials:
        yield ("log.trials_every",), "log.trials is 0"


def idle_in_evaluation(key: str, restored: bool, credited: bool) -> str | None:
    """Returns a sentence on why `key` has no effect on an evaluation, or None if it may have one.

    `restored` says whether the weights come from a checkpoint. `credited` says whether the trials
    are kept with their returns and advantages.
    """
    if key.startswith("log.trials"):
        return (
            "To save an evaluation's trials, name a Parquet file with --out, or with out= in "
            "Python."
        )
    if key.startswith(_EVALUATION_KEYS) or (key.startswith(_STEP_0_KEYS) and not restored):
        return None
    if key == "eval.table_prompts" and not credited:
        return "The key changes only the table of trials that --out writes."
    if key.startswith("credit.") and not credited and key != "credit.estimator":
        return "The key changes only the returns and advantages of trials that are saved."
    training = ("log.", "checkpoint.", "optim.", "loss.", "train.", "eval.every", "trial.shared")
    return "The key applies only to training." if key.startswith(training) else None
