"""The notes, warnings and checks that a run applies to its settings before it starts."""

from collections.abc import Iterator

from lamer_jax.config import PROMPTING_METHODS, RL_METHODS, Config
from lamer_jax.config.overrides import environments
from lamer_jax.errors import LamerError


def method_notes(config: Config) -> Iterator[str]:
    """Yields notes on how the run uses its settings, where that is not obvious from them."""
    if config.method in PROMPTING_METHODS:
        yield f"{config.method} does not train: the model is evaluated as it is."
    elif config.method in RL_METHODS:
        yield (
            f"{config.method} trains on {config.for_training().train.trials_per_task} single "
            f"attempts per task, and is evaluated as {config.trial.attempts} independent tries."
        )
    warm = config.train.warm_start
    if (warm.player or warm.trials) and not warm.steps:
        yield "There is no warm start, because train.warm_start.steps is 0."
    custom = config.env.name == "custom"
    remembers = config.trial.memory in ("both", "trajectories") and config.trial.attempts > 1
    if custom and remembers and not config.prompt.memory_window:
        yield (
            "prompt.memory_window is 0, so later attempts see the earlier actions, but none of the "
            "observations that followed. Raise prompt.memory_window if those observations contain "
            "hints."
        )


def obstacles(config: Config) -> Iterator[str]:
    """Yields a warning for each setting under which the rewards can teach the model nothing."""
    training = config.for_training()
    credit = config.credit
    if not config.last_step:
        return
    if not config.optim.learning_rate:
        yield "optim.learning_rate is 0, so the weights will not change."
    if config.sampling.top_k == 1:
        yield (
            "sampling.top_k is 1, so the model always picks the same token and has no choice to "
            "learn from. Raise sampling.top_k, or remove it."
        )
    compares_trials = credit.estimator != "ppo" and not credit.advantage_function
    if compares_trials and training.train.trials_per_task == 1:
        yield (
            f"train.trials_per_task is 1, so {credit.estimator} has no other trial of the same "
            "task to compare a trial with. Raise train.trials_per_task, or set credit.estimator to "
            "ppo."
        )
    if compares_trials and training.trial.branches and training.train.tasks == 1:
        yield (
            "train.tasks is 1, so a shared first attempt has no other first attempt to be compared "
            "with. Raise train.tasks."
        )


def check_best(config: Config) -> None:
    """Raises an error unless `checkpoint.best`, if set, is evaluated on the validation split.

    The check is only for training. Once a checkpoint is chosen, it may be scored on any split.
    """
    metric = config.checkpoint.best
    if metric is None:
        return
    if not config.eval.every:
        raise LamerError(
            "checkpoint.best needs evaluations, but they are turned off. Set eval.every above 0, "
            "or remove checkpoint.best."
        )
    configs = environments(config)
    prefix, _, _ = metric.removeprefix("eval/").rpartition("/")
    name, _, _ = prefix.partition("/")  # A kind of task may follow the environment's name.
    if name and name in configs:
        scored_names = [name]
    else:  # The metric pools the environments that train.
        scored_names = [entry.name for entry in config.trained_entries]
    for scored_name in scored_names:
        split = configs[scored_name].eval.split
        if split != "validation":
            raise LamerError(
                f"checkpoint.best would choose a checkpoint by {metric} on the split {split}, "
                "which would inflate the score on that split. Set eval.split to validation, or "
                "name a metric of an entry in eval.suites that uses the validation split."
            )
