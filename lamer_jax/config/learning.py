"""The settings of the model and of how it learns."""

import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from lamer_jax.config.hooks import HOOKS
from lamer_jax.config.mix import Entry
from lamer_jax.config.section import (
    BoolOrAuto,
    Code,
    Count,
    CountOrAuto,
    CountOrZero,
    Fraction,
    Mass,
    NonNegative,
    Positive,
    Section,
    Temperature,
    Text,
    one_of,
    setting,
)

MAX_LAYERS = 256  # On an accelerator, each layer is compiled by itself.


class ScratchConfig(Section):
    """The shape of a model that is trained from scratch."""

    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS)] = setting(
        1,
        "At most 256. This section is the shape of a model from scratch. Its vocabulary is tied to "
        "the game, and to MineSweeper's size; Sokoban boards up to 10×10 share one.",
    )
    width: Count = setting(64, "A multiple of 2 × heads.")
    heads: Count = setting(4, "Attention heads.")
    mlp: Count = setting(64, "The MLP's hidden size.")
    family: Literal["llama", "qwen3_5"] = setting(
        "llama",
        "The architecture. With `qwen3_5`, every fourth layer has full attention and the others "
        "have linear attention. With 2 or 3 layers, the last one has full attention.",
    )

    @pydantic.model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width ({self.width}) must be a multiple of 2 x heads ({self.heads})")
        if self.family == "qwen3_5" and self.width % (8 * self.heads):
            raise ValueError(
                f"width ({self.width}) must be a multiple of 8 x heads ({self.heads}), because "
                "the RoPE of qwen3_5 turns a quarter of each head"
            )
        if self.family == "qwen3_5" and self.layers < 2:
            raise ValueError("qwen3_5 has two kinds of layer: set layers to 2 or more")
        return self


class LoraConfig(Section):
    """The settings of low-rank adaptation (LoRA), which is off at rank 0."""

    rank: Annotated[int, Field(ge=0, le=4096)] = setting(
        0,
        "Above 0, trains only factors of this rank, on all matrices of each layer. For a "
        "pretrained model.",
    )
    alpha: Positive = setting(32.0, "A matrix becomes W + (alpha / rank) B A.")

    @pydantic.model_validator(mode="after")
    def _alpha_applies(self) -> Self:
        if not self.rank and self.alpha != type(self).model_fields["alpha"].default:
            raise ValueError("alpha has no effect without a rank: set model.lora.rank")
        return self


class ModelConfig(Section):
    """The settings that choose the model, and how it is computed."""

    name: Text = setting(
        "Qwen/Qwen3-4B",
        "A hub name, a folder, or `scratch`. Llama, Qwen2, Qwen3 and Qwen3.5 in safetensors, with "
        "a byte-level BPE tokenizer and a chat template.",
    )
    revision: Text | None = setting(
        None,
        "A hub model's branch, tag or commit; `null` is its main branch. A run stays with the "
        "commit that it began with.",
    )
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto",
        "For compute: `float32`, `bfloat16`, or `auto`, which is float32 on a CPU only. Trained "
        "weights are float32 in any case. On a CPU, a model of more than two layers uses bfloat16 "
        "only for the factors of its matrix products.",
    )
    attention: Literal["auto", "plain", "blockwise", "blockwise_update"] = setting(
        "auto",
        "`auto` takes the device's fastest kernels. `plain` is the call that cuDNN gets, computed "
        "by XLA on any device, with the layers unrolled as on a GPU. "
        "`blockwise` is what a CPU takes, and needs the least memory. "
        "`blockwise_update` takes that for the update alone.",
        adjustable=True,
    )
    thinking: bool = setting(
        False, "Begin each reply with a block of [thinking](#thinking), as Qwen3 can."
    )
    scratch: ScratchConfig = ScratchConfig()
    lora: LoraConfig = LoraConfig()

    @property
    def from_scratch(self) -> bool:
        """Whether the model is made from scratch, and not loaded from pretrained weights."""
        return self.name == "scratch"

    @pydantic.model_validator(mode="after")
    def _lora_has_a_base(self) -> Self:
        if self.from_scratch and self.lora.rank:
            raise ValueError("LoRA needs a pretrained model: set model.name, or remove lora.rank")
        for key in ("revision", "thinking"):
            if self.from_scratch and getattr(self, key):
                raise ValueError(f"{key} has no effect on a model from scratch: remove it")
        return self


class SamplingConfig(Section):
    """The settings of the distribution from which tokens are sampled."""

    temperature: Temperature = setting(
        1.0, "For training; the loss uses the same distribution. At least 0.001."
    )
    top_k: Count | None = setting(None, "1 is greedy.")
    top_p: Mass = setting(1.0, "Applied after top-k.")


class CreditConfig(Section):
    """The settings that turn rewards into returns and advantages."""

    rule: Literal["paper", "release"] = setting("paper", "`paper` or `release`.")
    estimator: Literal["gigpo", "grpo", "rloo", "ppo"] = setting(
        "gigpo", "`gigpo`, `grpo`, `rloo` or `ppo`. Method `lamer` takes any."
    )
    attempt_reward: Literal["own", "improvement"] = setting(
        "own",
        "`improvement` is MAGE's: an attempt earns its reward less the previous attempt's. It "
        "needs a reward for failed attempts.",
    )
    gamma_step: Fraction = setting(0.95, "The discount within an attempt.")
    gamma_traj: Fraction = setting(0.6, "The discount across attempts.")
    invalid_penalty: NonNegative = setting(
        0.5,
        "For a reply with no well-formed action or remark. The default is for wins of 10. For "
        "datasets and suites it is 0.05, and for your own environment a twentieth of a win.",
    )
    step_weight: NonNegative = setting(1.0, "The weight of GiGPO's step term.")
    divide_by_std: bool = setting(False, "Divide each GiGPO term by its standard deviation.")
    gae_lambda: Fraction = setting(1.0, "PPO: GAE's λ.")
    signalling_bonus: NonNegative | None = setting(
        None,
        "The weight of a [bonus](method.md#the-signalling-bonus) for reflections that tell "
        "attempts apart. It is not part of the paper's method.",
    )
    signalling_entropy: NonNegative = setting(
        0.5, "The entropy, in nats, towards which that bonus pulls each reflection."
    )
    advantage_function: Text | None = setting(
        None, "A function of your own in place of the estimator, as `module:function`."
    )


# The settings of the built-in losses in their papers, where those are not the defaults.
LOSSES: dict[str, dict[str, Any]] = {
    "gspo": {"aggregation": "reply", "clip_low": 3e-4, "clip_high": 4e-4, "dual_clip": None},
    "cispo": {"clip_low": 1.0, "dual_clip": None},
}


def usual_loss(function: str) -> dict[str, Any]:
    """Returns the defaults, under a loss `function`, of the keys that depend on the loss."""
    defaults = {key: LossConfig.model_fields[key].default for key in LOSSES["gspo"]}
    return defaults | LOSSES.get(function, {})


class LossConfig(Section):
    """The settings of the policy loss, and of its entropy, KL and value terms."""

    function: Annotated[str, one_of(*HOOKS["loss.function"].built_in)] = setting(
        "clip",
        "`clip` (PPO's), `gspo`, `cispo`, or a function of your own as `module:function`. `gspo` "
        "and `cispo` bring their own defaults for the next four keys.",
    )
    aggregation: Literal["token", "reply", "constant"] = setting(
        "token",
        "The tokens' losses are averaged by `token`, by `reply`, or with a `constant` length.",
    )
    clip_low: Fraction = setting(0.2, "The ratio is clipped to [1 − low, 1 + high].")
    clip_high: NonNegative = setting(0.2, "The other bound.")
    dual_clip: Annotated[float, Field(gt=1)] | None = setting(
        3.0, "The ratio's bound where the advantage is negative; `null` for none."
    )
    entropy_bonus: NonNegative = setting(0.001, "The weight of the policy's entropy.")
    reflection_entropy_bonus: NonNegative | None = setting(
        None,
        "The same for the tokens of reflections; `null` takes `loss.entropy_bonus`. A weight that "
        "keeps a few actions in play turns free text into noise.",
    )
    kl_weight: NonNegative = setting(
        0.0,
        "The weight of the KL divergence from the policy of step 0. Above 0, a float32 copy of "
        "the trained weights is kept.",
    )
    value_weight: NonNegative = setting(0.1, "PPO: the weight of the value loss.")
    value_clip: Positive = setting(0.5, "PPO: how far a value may move from the sampler's.")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _fill_in_the_function(cls, given: Any) -> Any:
        """Fills in the chosen loss's own defaults for the keys that are not given."""
        if not isinstance(given, dict):
            return given
        return LOSSES.get(str(given.get("function")), {}) | given

    @pydantic.model_validator(mode="after")
    def _dual_clip_applies(self) -> Self:
        if self.function == "cispo" and self.dual_clip is not None:
            raise ValueError("dual_clip has no effect on cispo: set it to null")
        return self


class OptimConfig(Section):
    """The settings of the optimizer and of its learning-rate schedule."""

    function: Annotated[str, one_of(*HOOKS["optim.function"].built_in)] = setting(
        "adamw",
        "`adamw`, or a function that returns an optax transformation, such as "
        "`optax.contrib:muon`.",
    )
    learning_rate: NonNegative = setting(1e-6, "At its highest.")
    warmup_steps: CountOrZero = setting(0, "Steps over which the rate rises linearly to that.")
    decay_steps: Count | None = setting(
        None,
        "Steps of cosine decay, after any warm-up; `null` is a constant rate. Independent of "
        "`train.steps`, so that a run can be extended.",
    )
    final_fraction: Fraction = setting(0.1, "The share of the rate that is left after the decay.")
    weight_decay: NonNegative = setting(0.01, "On every trained weight.")
    beta1: Annotated[float, Field(ge=0, lt=1)] = setting(0.9, "The decay of Adam's first moment.")
    beta2: Annotated[float, Field(ge=0, lt=1)] = setting(0.999, "And of its second.")
    max_grad_norm: Positive = setting(
        1.0, "A longer gradient is scaled down to this, before any optimizer sees it."
    )


class WarmStartConfig(Section):
    """The settings of the warm start, which imitates a player or saved trials before step 0."""

    steps: CountOrZero = setting(
        0, "Batches of imitation before step 0, each of the size of a training batch."
    )
    player: Text | None = setting(None, "The scripted player to imitate, such as `MineAvoider`.")
    trials: Text | None = setting(
        None,
        "Or saved trials: a workdir, a `.jsonl` file or a folder of them. Looked for like "
        "`env.levels`.",
    )
    later_turns: bool = setting(
        True,
        "Whether the turns of later attempts are imitated too. Turn this off for a player that "
        "ignores its memory, or the model learns to ignore its own.",
    )
    won_only: bool = setting(False, "Of saved trials, take only those that were won.")
    learning_rate: Positive | None = setting(
        None, "`null` is `optim.learning_rate`. It decays over these steps."
    )

    @pydantic.model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.steps and (self.player is None) == (self.trials is None):
            raise ValueError("set one of player and trials, and the other to null")
        if self.won_only and self.trials is None:
            raise ValueError("won_only is for saved trials: set trials, or remove it")
        if self.won_only and not self.later_turns:
            raise ValueError(
                "won_only without later_turns would imitate the lost first attempts of trials "
                "that were won later: remove one of the two"
            )
        return self


class TrainConfig(Section):
    """The settings of the training loop: its length, its batches and its initial weights."""

    steps: CountOrZero = setting(300, "Batches to train on.", adjustable=True)
    tasks: Count = setting(16, "Tasks in a batch.")
    trials_per_task: Count = setting(
        8, "An RL baseline plays `trial.attempts` times as many single attempts."
    )
    minibatch_trials: Count = setting(
        4, "Whole trials in one optimizer update. Must divide the batch."
    )
    epochs: Annotated[int, Field(ge=1, le=64)] = setting(
        1, "Passes over each batch's minibatches, at most 64."
    )
    filter: Annotated[str, one_of(*HOOKS["train.filter"].built_in)] | None = setting(
        None,
        "Which groups train: `null` for all, `varied` for those whose rewards differ, "
        "`top_variance` for the share in which they differ most, or `module:function`.",
    )
    filter_share: Mass = setting(0.25, "That share of a batch's groups, rounded up.")
    mix: tuple[Entry, ...] = setting(
        (),
        "A list of environments to train on in turn, each with a `name`, a `weight` and the keys "
        "in which it differs from this config.",
    )
    init_from: Text | None = setting(
        None, "A workdir whose weights this run starts from. Looked for like `env.levels`."
    )
    init_step: Text | None = setting(
        None, "Its checkpoint: a step or `best`; `null` is the latest."
    )
    callback: Code | None = setting(
        None,
        "A function that is called after each step, as `module:function`. It can log metrics, "
        "and stop the run.",
        adjustable=True,
    )
    microbatch_tokens: CountOrAuto = setting(
        "auto",
        "Tokens in a replica's forward and backward pass. A batch gets more if one of its steps is "
        "longer, and fewer if its minibatches are shorter.",
        adjustable=True,
    )
    remat: BoolOrAuto = setting(
        "auto",
        "Recompute each layer in the backward pass, to save memory. `auto` does that only where a "
        "microbatch would not fit otherwise.",
        adjustable=True,
    )
    warm_start: WarmStartConfig = WarmStartConfig()

    @property
    def trials(self) -> int:
        """The number of trials in a batch."""
        return self.tasks * self.trials_per_task

    @pydantic.model_validator(mode="after")
    def _keys_apply(self) -> Self:
        default_share = type(self).model_fields["filter_share"].default
        if self.filter in (None, "varied") and self.filter_share != default_share:
            raise ValueError("filter_share has no effect unless filter is top_variance: set that")
        if self.init_step and not self.init_from:
            raise ValueError("init_step has no effect without init_from: set that to a workdir")
        if self.init_step and not re.fullmatch("[0-9]{1,9}|best", self.init_step):
            raise ValueError(f"init_step is {self.init_step!r}: give a step, or best")
        return self

    @pydantic.model_validator(mode="after")
    def _minibatches_fit(self) -> Self:
        if self.trials % self.minibatch_trials:
            sizes = [n for n in range(1, min(self.trials, 4096) + 1) if self.trials % n == 0]
            raise ValueError(
                f"minibatch_trials ({self.minibatch_trials}) must divide tasks x trials_per_task "
                f"({self.trials}): use one of {', '.join(map(str, sizes))}"
            )
        return self
