"""The settings of an experiment. The defaults are the paper's."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

Count = Annotated[int, Field(ge=1, le=2**24)]
CountOrZero = Annotated[int, Field(ge=0, le=2**24)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Temperature = Annotated[float, Field(ge=1e-3)]
Mass = Annotated[float, Field(gt=0, le=1)]
Text = Annotated[str, Field(min_length=1)]

_MOVES = ("size", "reward", "max_moves", "moves_per_turn")
_HOST = ("workers", "timeout", "max_failures")
_ENV_KEYS = {
    "minesweeper": ("size", "reward", "mines"),
    "sokoban": (*_MOVES, "boxes", "min_solution", "max_solution"),
    "the levels of a file": (*_MOVES, "levels"),
    "webshop": (*_HOST, "reward", "data", "goals", "nouns", "split_by", "products"),
    "alfworld": (*_HOST, "data", "train_on"),
    "custom": (*_HOST, "entry", "args"),
}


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


def applies(key: str, game: str | None) -> bool:
    """Whether a key of `env` can matter to the game of that `env.name`."""
    return key in ("name", *_ENV_KEYS.get(game or "", ()), *["levels"] * (game == "sokoban"))


class Section(pydantic.BaseModel):
    """Frozen and strict: `true` is no number, and an unknown key is an error."""

    model_config = pydantic.ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False
    )


class EnvConfig(Section):
    name: Literal["minesweeper", "sokoban", "webshop", "alfworld", "custom"] = "minesweeper"
    size: Annotated[int, Field(ge=2, le=32)] = 6
    reward: Literal["sparse", "shaped"] = "sparse"
    mines: Count = 3
    boxes: Count = 2
    min_solution: Count = 5
    max_solution: Count = 21
    max_moves: Count = 30
    moves_per_turn: Annotated[int, Field(ge=1, le=3)] = 3
    levels: Text | None = None

    data: Text | None = None
    goals: Literal["synthetic", "human"] = "synthetic"
    nouns: Literal["spacy", "rule"] | None = None
    split_by: Literal["goal", "product"] = "goal"
    products: Annotated[int, Field(ge=1, le=2**21)] | None = None
    train_on: Literal["train", "valid_seen"] = "train"
    entry: Text | None = None
    args: Text = "{}"  # a JSON object
    workers: Annotated[int, Field(ge=0, le=1024)] = 0
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 60.0
    max_failures: Count = 8

    @property
    def on_host(self) -> bool:
        return self.name not in ("minesweeper", "sokoban")

    @pydantic.model_validator(mode="after")
    def _keys_apply(self) -> Self:
        """A setting that would change nothing is a mistake, and must not pass for a result."""
        game = "the levels of a file" if self.name == "sokoban" and self.levels else self.name
        for key, field in type(self).model_fields.items():
            if key not in ("name", *_ENV_KEYS[game]) and getattr(self, key) != field.default:
                raise ValueError(f"{key} has no effect on {game}: remove it, or use another preset")
        if self.name == "custom" and self.entry is None:
            raise ValueError("custom needs its class: set env.entry to module:Class")
        if self.name == "webshop" and self.nouns is None:
            raise ValueError("webshop needs a noun tagger: set env.nouns to spacy or rule")
        if self.data and self.products:
            raise ValueError("products makes up a catalogue: set it to null to use env.data")
        return self


class TrialConfig(Section):
    attempts: Annotated[int, Field(ge=1, le=64)] = 3
    turns: Annotated[int, Field(ge=1, le=1024)] = 7
    memory: Literal["both", "trajectories", "reflections", "none"] = "both"

    @property
    def reflects(self) -> bool:
        return self.memory in ("both", "reflections") and self.attempts > 1

    @property
    def max_steps(self) -> int:
        """The most turns and reflections that one trial can have."""
        return self.attempts * self.turns + self.reflects * (self.attempts - 1)


class PromptConfig(Section):
    max_tokens: Count = 2048
    history_window: Count = 2
    memory_window: CountOrZero = 2
    reflect_window: CountOrZero | None = None
    remark_tokens: Count = 512
    observation_tokens: Count = 512
    summary_tokens: Count = 256
    menu_tokens: CountOrZero = 512
    action_tokens: Count = 64


class ReplyConfig(Section):
    max_tokens: Count = 1024
    reflection_tokens: Count = 1024
    reasoning: bool = True
    mask: Literal["none", "grammar", "legal"] = "none"
    trie_tokens: Annotated[int, Field(ge=4, le=2**16)] = 1024

    @property
    def longest(self) -> int:
        return max(self.max_tokens, self.reflection_tokens)


class ScratchConfig(Section):
    layers: Count = 1
    width: Count = 64
    heads: Count = 4
    mlp: Count = 64

    @pydantic.model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width ({self.width}) must be a multiple of 2 x heads ({self.heads})")
        return self


class LoraConfig(Section):
    rank: Annotated[int, Field(ge=0, le=4096)] = 0
    alpha: Positive = 32.0

    @pydantic.model_validator(mode="after")
    def _alpha_applies(self) -> Self:
        if not self.rank and self.alpha != type(self).model_fields["alpha"].default:
            raise ValueError("alpha has no effect without a rank: set model.lora.rank")
        return self


class ModelConfig(Section):
    name: Text = "Qwen/Qwen3-4B"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    scratch: ScratchConfig = ScratchConfig()
    lora: LoraConfig = LoraConfig()

    @property
    def from_scratch(self) -> bool:
        return self.name == "scratch"

    @pydantic.model_validator(mode="after")
    def _lora_has_a_base(self) -> Self:
        if self.from_scratch and self.lora.rank:
            raise ValueError("LoRA needs a pretrained model: set model.name, or remove lora.rank")
        return self


class SamplingConfig(Section):
    temperature: Temperature = 1.0
    top_k: Count | None = None
    top_p: Mass = 1.0


class RolloutConfig(Section):
    lanes: Count = 32
    prefill_lanes: Count = 4
    prefill_tokens: Count = 256


class CreditConfig(Section):
    rule: Literal["paper", "release"] = "paper"
    estimator: Literal["gigpo", "grpo", "rloo", "ppo"] = "gigpo"
    attempt_reward: Literal["own", "improvement"] = "own"
    gamma_step: Fraction = 0.95
    gamma_traj: Fraction = 0.6
    invalid_penalty: NonNegative = 0.5
    step_weight: NonNegative = 1.0
    divide_by_std: bool = False
    gae_lambda: Fraction = 1.0


class LossConfig(Section):
    clip_low: Fraction = 0.2
    clip_high: NonNegative = 0.2
    dual_clip: Annotated[float, Field(gt=1)] = 3.0
    entropy_bonus: NonNegative = 0.001
    kl_weight: NonNegative = 0.0
    value_weight: NonNegative = 0.1
    value_clip: Positive = 0.5


class OptimConfig(Section):
    learning_rate: NonNegative = 1e-6
    decay_steps: Count | None = None
    final_fraction: Fraction = 0.1
    weight_decay: NonNegative = 0.01
    max_grad_norm: Positive = 1.0


class TrainConfig(Section):
    steps: CountOrZero = 300
    tasks: Count = 16
    trials_per_task: Count = 8
    minibatch_trials: Count = 4
    microbatch_tokens: Count = 8192
    remat: bool = True
    attention: Literal["auto", "blockwise", "fused"] = "auto"

    @property
    def trials(self) -> int:
        return self.tasks * self.trials_per_task

    @pydantic.model_validator(mode="after")
    def _minibatches_fit(self) -> Self:
        if self.trials % self.minibatch_trials:
            sizes = [n for n in range(1, min(self.trials, 4096) + 1) if self.trials % n == 0]
            raise ValueError(
                f"minibatch_trials ({self.minibatch_trials}) must divide tasks x trials_per_task "
                f"({self.trials}): use one of {', '.join(map(str, sizes))}"
            )
        return self


class EvalConfig(Section):
    every: Count = 10
    tasks: Count = 128
    trials_per_task: Count = 1
    memory: Literal["own", "blank", "swapped"] = "own"
    split: Literal["test", "validation", "all"] = "test"
    task_seed: Seed = 0
    temperature: Temperature = 0.7
    top_k: Count | None = 20
    top_p: Mass = 0.8

    @property
    def trials(self) -> int:
        return self.tasks * self.trials_per_task

    @pydantic.model_validator(mode="after")
    def _trials_fit(self) -> Self:
        if self.trials > 2**24:
            raise ValueError(f"tasks x trials_per_task is over {2**24:,}: lower one of them")
        return self

    @property
    def sampling(self) -> SamplingConfig:
        return SamplingConfig(temperature=self.temperature, top_k=self.top_k, top_p=self.top_p)


class CheckpointConfig(Section):
    every: Count = 10
    keep: Count = 2


class LogConfig(Section):
    trials_every: Count = 10
    trials: CountOrZero = 2
    profile_step: Count | None = None


class MeshConfig(Section):
    data: Count | None = None
    fsdp: Count | None = None
    tensor: Count | None = None


class ClusterConfig(Section):
    auto_detect: bool = False
    timeout: Annotated[int, Field(ge=5, le=86_400)] = 100
    compilation_cache: Text | None = "~/.cache/lamer-jax"


class Config(Section):
    """A whole experiment. `docs/configuration.md` describes every key."""

    seed: Seed = 0
    method: Literal[
        "lamer", "gigpo", "grpo", "rloo", "ppo", "memory_rl", "zero_shot", "react", "reflexion"
    ] = "lamer"
    env: EnvConfig = EnvConfig()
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

    @property
    def last_step(self) -> int:
        return 0 if self.method in PROMPTING_METHODS else self.train.steps

    def for_training(self) -> Self:
        """An RL baseline spends each trial's attempts as that many trials of one attempt."""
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
        if not isinstance(given, dict):
            return given
        given = dict(given)
        for key, value in METHODS.get(str(given.get("method")), {}).items():
            name, field = key.split(".")
            if isinstance(section := given.get(name, {}), Section):
                section = {set_: getattr(section, set_) for set_ in section.model_fields_set}
            given[name] = {field: value} | section if isinstance(section, dict) else section
        return given

    @pydantic.model_validator(mode="after")
    def _the_method_holds(self) -> Self:
        for key, value in METHODS[self.method].items():
            name, field = key.split(".")
            if (found := getattr(getattr(self, name), field)) != value:
                raise ValueError(
                    f"method {self.method} has {key} {value}, not {found}: remove that key, or "
                    "set method to lamer, which leaves every key free"
                )
        if self.eval.memory != "own" and (self.trial.memory == "none" or self.trial.attempts == 1):
            raise ValueError(
                f"eval.memory is {self.eval.memory}, but this agent has no memory: remove that "
                "key, or use a method that has one, with several attempts"
            )
        return self
