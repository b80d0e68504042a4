"""Which keys can have no effect. A preset may hold those, but a user's own are refused."""

from collections.abc import Iterable, Iterator

from lamer_jax.config import PROMPTING_METHODS, Config
from lamer_jax.config.games import GAMES, HOST_KEYS

_PAGES = tuple(f"prompt.{part}_tokens" for part in ("observation", "summary", "menu", "action"))
_REFLECTIONS = (
    *("reply.reflection_tokens", "prompt.remark_tokens", "prompt.reflect_window"),
    *("prompt.wording.reflect", "prompt.wording.remark", "loss.reflection_entropy_bonus"),
)
# Of `train`, these decide an evaluation's environments and the size of its batches.
_EVALUATED = ("train.mix", "train.tasks", "train.trials_per_task", "train.minibatch_trials")
_OF_STEP_0 = ("train.warm_start.", "train.init_", "optim.")


def why_idle(configs: Iterable[Config], key: str) -> str | None:
    """A reason, if the key has no effect in any of these configs of one environment each."""
    reasons = [
        next((why for idle, keys, why in _rules(config) if idle and key.startswith(keys)), None)
        for config in configs
    ]
    return reasons[0] if all(reasons) else None


def _rules(config: Config) -> Iterator[tuple[bool, tuple[str, ...], str]]:
    trial, credit, method = config.trial, config.credit, config.method
    built_in = not credit.advantage_function
    yield (
        method in PROMPTING_METHODS,
        ("optim.", "loss.", "sampling.", "train.warm_start.", "train.filter", "train.epochs"),
        f"{method} does not train",
    )
    yield (
        not {*HOST_KEYS} & {*GAMES[config.env.name].keys},
        (*_PAGES, "prompt.feedback_tokens", "prompt.wording.feedback", "reply.trie_tokens"),
        f"{config.env.name} is no text environment",
    )
    yield config.reply.mask != "legal", ("reply.trie_tokens",), "reply.mask is not legal"
    yield not trial.reflects, _REFLECTIONS, "this agent writes no reflections"
    yield (
        trial.memory in ("none", "reflections") or trial.attempts == 1,
        ("prompt.memory_window", "prompt.wording.earlier_attempt"),
        "this agent sees no earlier trajectories",
    )
    yield trial.turns == 1, ("prompt.history_window",), "trial.turns is 1"
    yield trial.turns == 1 and built_in, ("credit.gamma_step",), "trial.turns is 1"
    yield (
        config.for_training().trial.attempts == 1 and built_in,
        ("credit.gamma_traj",),
        "it trains on single attempts",
    )
    yield (
        credit.estimator != "gigpo" and built_in,
        ("credit.step_weight", "credit.divide_by_std"),
        "credit.estimator is not gigpo",
    )
    yield (
        credit.estimator != "ppo" and built_in,
        ("credit.gae_lambda", "loss.value_"),
        "credit.estimator is not ppo",
    )
    yield not config.model.from_scratch, ("model.scratch.",), "model.name is not scratch"
    yield (
        config.optim.decay_steps is None and not config.warm_steps,
        ("optim.final_fraction",),
        "optim.decay_steps is null",
    )
    yield not config.model.thinking, ("reply.thinking_tokens",), "model.thinking is false"
    yield (
        not config.train.warm_start.steps,
        tuple(f"train.warm_start.{key}" for key in ("player", "trials", "won_only", "learning")),
        "train.warm_start.steps is 0",
    )
    sparse = config.env.reward == "sparse" and not GAMES[config.env.name].sampled
    yield (
        sparse or config.for_training().trial.attempts == 1,
        ("credit.attempt_reward",),
        "it needs several attempts in training, and a reward for those that fail",
    )
    yield not config.checkpoint.best, ("checkpoint.best_mode",), "checkpoint.best is null"
    yield not config.log.trials, ("log.trials_every",), "log.trials is 0"


def idle_in_evaluation(key: str, restored: bool, credited: bool) -> str | None:
    if key.startswith("log.trials"):
        return "To keep an evaluation's trials, give --out, or in Python out=, a Parquet file."
    if key.startswith(_EVALUATED) or (key.startswith(_OF_STEP_0) and not restored):
        return None
    if key.startswith("credit.") and not credited and key != "credit.estimator":
        return "It changes only the returns and advantages of trials that are kept."
    training = ("log.", "checkpoint.", "optim.", "loss.", "train.", "eval.every")
    return "It is for training." if key.startswith(training) else None
