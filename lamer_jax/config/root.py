"""A whole config, and the methods, which each decide some of its keys."""

from typing import Any, Literal, Self

import pydantic

from lamer_jax.config.env import EnvConfig, MineSweeperConfig
from lamer_jax.config.hooks import HOOKS
from lamer_jax.config.learning import (
    CreditConfig,
    LossConfig,
    ModelConfig,
    OptimConfig,
    SamplingConfig,
    TrainConfig,
)
from lamer_jax.config.mix import SOLE, Entry
from lamer_jax.config.running import (
    CheckpointConfig,
    ClusterConfig,
    EvalConfig,
    LogConfig,
    MeshConfig,
    RolloutConfig,
)
from lamer_jax.config.section import Section, Seed, setting
from lamer_jax.config.task import ADAPTED, PromptConfig, ReplyConfig, TrialConfig

Method = Literal[
    "lamer", "gigpo", "grpo", "rloo", "ppo", "memory_rl", "zero_shot", "react", "reflexion"
]
# The baselines that train on single attempts, and those that do not train.
RL_METHODS = ("gigpo", "grpo", "rloo", "ppo")
PROMPTING_METHODS = ("zero_shot", "react", "reflexion")
# The keys that each method decides.
METHODS: dict[str, dict[str, Any]] = {
    "lamer": {},
    **{name: {"trial.memory": "none", "credit.estimator": name} for name in RL_METHODS},
    "memory_rl": {"trial.memory": "trajectories", "credit.gamma_traj": 0.0},
    "zero_shot": {"trial.memory": "none", "reply.reasoning": False},
    "react": {"trial.memory": "none", "reply.reasoning": True},
    "reflexion": {"trial.memory": "reflections", "reply.reasoning": True},
}


class Config(Section):
    """All settings of a run. Create one with `load_config`.

    The settings are grouped into sections, so the key `train.steps` is `config.train.steps`. The
    command `lamer keys` describes every key.
    """

    seed: Seed = setting(
        0,
        "The random seed of the run. The seed decides the training tasks, all sampling, and the "
        "initial weights of a model from scratch.",
    )
    method: Method = setting(
        "lamer",
        "The method to run, which is LaMer or a baseline. The values are `lamer`, the RL "
        "baselines `gigpo`, `grpo`, `rloo`, `ppo` and `memory_rl`, and the prompting baselines "
        "`zero_shot`, `react` and `reflexion`, which do not train. A baseline [sets the keys that "
        "define it](#methods-and-the-authors-settings).",
    )
    env: EnvConfig = MineSweeperConfig()
    trial: TrialConfig = TrialConfig()
    prompt: PromptConfig = PromptConfig()
    reply: ReplyConfig = ReplyConfig()
    model: ModelConfig = ModelConfig()
    sampling: SamplingConfig = SamplingConfig()
    rollout: RolloutConfig = RolloutConfig()
    credit: CreditConfig = CreditConfig()
    loss: LossConfig = LossConfig()
    optim: OptimConfig = OptimConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    mesh: MeshConfig = MeshConfig()
    cluster: ClusterConfig = ClusterConfig()
    unset: str = setting(
        " ".join(ADAPTED),
        "A record that is filled in for you, and that you need not set. A run can choose the "
        "values of a few keys by itself, and the default of `unset` lists all of those keys. When "
        "you or a preset set one of them, it leaves the list and keeps the given value. For "
        "example, while `prompt.max_tokens` is in the list, the run raises that limit for a long "
        "prompt. Once you set the limit, the run cuts the prompt instead.",
        adjustable=True,
    )

    @property
    def last_step(self) -> int:
        """The number of the last training step.

        It is `train.steps`, or 0 for a method that does not train, such as `zero_shot`.
        """
        return 0 if self.method in PROMPTING_METHODS else self.train.steps

    @property
    def warm_steps(self) -> int:
        """The number of steps of the warm start, which is 0 for a method that does not train."""
        return 0 if self.method in PROMPTING_METHODS else self.train.warm_start.steps

    @property
    def starts_trained(self) -> bool:
        """Whether the run's weights have already been trained before its first RL step.

        This is true if the run has a warm start, or copies its weights from `train.init_from`.
        """
        return bool(self.warm_steps or self.train.init_from)

    @property
    def trained_entries(self) -> tuple[Entry, ...]:
        """The environments that the run trains on.

        These are the entries of `train.mix`. Without a mix, there is one entry, which stands for
        the section `env`.
        """
        return self.train.mix or (SOLE,)

    def is_unset(self, key: str) -> bool:
        """Returns whether `key` is listed in `unset`, so that the run may choose its value.

        For example, `prompt.max_tokens` is unset unless you or a preset have given it a value.
        """
        return key in self.unset.split()

    def for_training(self) -> Self:
        """Returns the config by which training batches are played.

        For a baseline that trains on single attempts, such as GiGPO, 8 trials of 3 attempts become
        24 trials of 1 attempt. `train.minibatch_trials` grows by the same factor. For any other
        method, the result is this config.
        """
        if self.method not in RL_METHODS:
            return self
        sizes = ("trials_per_task", "minibatch_trials")
        train = {key: getattr(self.train, key) * self.trial.attempts for key in sizes}
        return self.model_copy(
            update={
                "trial": self.trial.model_copy(update={"attempts": 1}),
                "train": self.train.model_copy(update=train),
            }
        )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _fill_in_the_method(cls, given: Any) -> Any:
        """Fills in the keys that the method decides, unless they are given."""
        if not isinstance(given, dict):
            return given
        given = dict(given)
        for key, value in METHODS.get(str(given.get("method")), {}).items():
            name, field = key.split(".")
            section = given.get(name, {})
            if isinstance(section, Section):
                section = {attr: getattr(section, attr) for attr in section.model_fields_set}
            if isinstance(section, dict):
                section = {field: value} | section
            given[name] = section
        return given

    @pydantic.model_validator(mode="after")
    def _the_method_holds(self) -> Self:
        """Raises an error for a key that contradicts the method or a key of another section."""
        for key, value in METHODS[self.method].items():
            name, field = key.split(".")
            actual = getattr(getattr(self, name), field)
            if actual != value:
                raise ValueError(
                    f"method {self.method} has {key} {value}, not {actual}. Remove {key}, or set "
                    "method to lamer, which accepts any value of that key"
                )
        if self.reply.force_tags and self.model.from_scratch:
            raise ValueError(
                "reply.force_tags cannot be used with a model from scratch, whose action tokens "
                "already include the tags. Remove reply.force_tags"
            )
        if self.model.thinking and (self.reply.force_tags or self.warm_steps):
            raise ValueError(
                "model.thinking puts a thinking block at the start of a reply, and neither "
                "reply.force_tags nor train.warm_start leaves room for that block. Turn off "
                "model.thinking, or remove the other setting"
            )
        if self.method in PROMPTING_METHODS and not self.eval.every:
            raise ValueError(
                f"method {self.method} does not train and is only evaluated, but evaluation is "
                "turned off. Set eval.every above 0"
            )
        if self.trial.branches and self.train.filter in HOOKS["train.filter"].built_in:
            raise ValueError(
                f"train.filter {self.train.filter} would drop every task whose shared first "
                "attempt wins, so the run would train only on tasks whose first attempt fails. "
                "Remove train.filter or trial.shared_first_attempt"
            )
        if self.prompt.version == 1 and not self.trial.ends_at_a_win:
            raise ValueError(
                "prompt.version 1 cannot tell of an attempt that was won, but trial.schedule may "
                "continue after a win. Set prompt.version to 2, or trial.schedule to until_win"
            )
        if self.eval.memory != "own" and not self.trial.remembers:
            raise ValueError(
                f"eval.memory is {self.eval.memory}, but this agent has no memory. Remove "
                "eval.memory, or use a method with a memory and more than one attempt"
            )
        return self
