"""What a run says about its settings before it starts."""

from collections.abc import Iterator

from lamer_jax.config import PROMPTING_METHODS, RL_METHODS, Config, mix
from lamer_jax.config.files import entries, environments
from lamer_jax.errors import LamerError


def method_notes(config: Config) -> Iterator[str]:
    """What the method makes of the settings, where that is not plain from them."""
    if config.method in PROMPTING_METHODS:
        yield f"{config.method} does not train: the model is evaluated as it is."
    elif config.method in RL_METHODS:
        yield (
            f"{config.method} trains on {config.for_training().train.trials_per_task} single "
            f"attempts a task, and is evaluated as {config.trial.attempts} independent tries."
        )
    warm = config.train.warm_start
    if (warm.player or warm.trials) and not warm.steps:
        yield "There is no warm start, as train.warm_start.steps is 0."
    custom = config.env.name == "custom"
    remembers = config.trial.memory in ("both", "trajectories") and config.trial.attempts > 1
    if custom and remembers and not config.prompt.memory_window:
        yield (
            "prompt.memory_window is 0, so later attempts see the earlier actions, and none of "
            "the observations that followed. Raise it if those hold hints."
        )


def obstacles(config: Config) -> Iterator[str]:
    """Settings under which the rewards can teach nothing."""
    training, credit = config.for_training(), config.credit
    if not config.last_step:
        return
    if not config.optim.learning_rate:
        yield "optim.learning_rate is 0, so the weights will not change."
    if config.sampling.top_k == 1:
        yield "sampling.top_k is 1, so there is no choice to learn from. Raise it, or remove it."
    compares = credit.estimator != "ppo" and not credit.advantage_function
    if compares and training.train.trials_per_task == 1:
        yield (
            f"train.trials_per_task is 1, so {credit.estimator} has no other trial to compare one "
            "with. Raise it, or set credit.estimator to ppo."
        )


def check_best(config: Config) -> None:
    """Only for training: a checkpoint, once chosen, is scored on any split."""
    if (metric := config.checkpoint.best) is None:
        return
    if not config.eval.every:
        raise LamerError("checkpoint.best needs evaluations. Set eval.every, or remove it.")
    found, name = environments(config), metric.removeprefix("eval/").rpartition("/")[0]
    name = name.partition("/")[0]  # A kind of task may follow.
    pooled = [entry.name for entry in entries(config, mix.MIX)] or [""]
    for each in [name] if name and name in found else pooled:
        if (split := found[each].eval.split) != "validation":
            raise LamerError(
                f"checkpoint.best would choose by {metric} on the split {split}, whose score would "
                "then be too high. Set eval.split to validation, or name a metric of a suite on it."
            )
