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
        "The number of layers, up to 256.",
    )
    width: Count = setting(
        64,
        "The hidden size of the model. The width must be a multiple of 2 × `heads`, or of 8 × "
        "`heads` for the family `qwen3_5`.",
    )
    heads: Count = setting(4, "The number of attention heads.")
    mlp: Count = setting(64, "The hidden size of the MLP.")
    family: Literal["llama", "qwen3_5"] = setting(
        "llama",
        "The architecture, which is `llama` or `qwen3_5`. With `qwen3_5`, every fourth layer has "
        "full attention and the others have linear attention. With 2 or 3 layers, the last one "
        "has full attention.",
    )

    @pydantic.model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width ({self.width}) must be a multiple of 2 x heads ({self.heads})")
        if self.family == "qwen3_5" and self.width % (8 * self.heads):
            raise ValueError(
                f"width ({self.width}) must be a multiple of 8 x heads ({self.heads}), because the "
                "RoPE of qwen3_5 rotates a quarter of each head"
            )
        if self.family == "qwen3_5" and self.layers < 2:
            raise ValueError(
                "layers is 1, but qwen3_5 has two kinds of layer. Set model.scratch.layers to 2 or "
                "more"
            )
        return self


class LoraConfig(Section):
    """The settings of low-rank adaptation (LoRA), which is off at rank 0."""

    rank: Annotated[int, Field(ge=0, le=4096)] = setting(
        0,
        "The rank of the factors, or 0 to train all weights without LoRA.",
    )
    alpha: Positive = setting(
        32.0, "The scale of the factors: a matrix W becomes W + (alpha / rank) B A."
    )

    @pydantic.model_validator(mode="after")
    def _alpha_applies(self) -> Self:
        if not self.rank and self.alpha != type(self).model_fields["alpha"].default:
            raise ValueError(
                "alpha has no effect without a rank. Set model.lora.rank above 0, or remove "
                "model.lora.alpha"
            )
        return self


class ModelConfig(Section):
    """The settings that choose the model, and how it is computed."""

    name: Text = setting(
        "Qwen/Qwen3-4B",
        "A model's name on the Hugging Face hub, a folder, or `scratch`. The [supported "
        "families](models.md) are Llama, Qwen2, Qwen3 and Qwen3.5. The model needs weights in "
        "safetensors, a byte-level BPE tokenizer and a chat template. `scratch` makes a small "
        "model with random weights.",
    )
    revision: Text | None = setting(
        None,
        "The branch, tag or commit of a model on the hub. `null` means the main branch. A run "
        "keeps using the commit that it started with.",
    )
    dtype: Literal["auto", "float32", "bfloat16"] = setting(
        "auto",
        "The data type for computation: `float32`, `bfloat16` or `auto`. `auto` chooses float32 "
        "on a CPU and bfloat16 elsewhere. The trained weights are always stored in float32. On a "
        "CPU, a model with more than two layers uses bfloat16 only for the inputs of its matrix "
        "products.",
    )
    attention: Literal["auto", "plain", "blockwise", "blockwise_update"] = setting(
        "auto",
        "The implementation of attention. `auto` chooses the fastest "
        "[kernels](scaling.md#attention) for the device. `plain` makes the same call that cuDNN "
        "gets, but XLA computes it on any device, with the layers unrolled as on a GPU. "
        "`blockwise` needs the least memory, and is what `auto` chooses on a CPU. "
        "`blockwise_update` uses blockwise attention only in the update.",
        adjustable=True,
    )
    thinking: bool = setting(
        False, "Whether each reply begins with a [thinking block](#thinking), as Qwen3's can."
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
            raise ValueError(
                "LoRA needs a pretrained model, but model.name is scratch. Set model.name to a "
                "pretrained model, or remove model.lora.rank"
            )
        for key in ("revision", "thinking"):
            if self.from_scratch and getattr(self, key):
                raise ValueError(f"{key} has no effect on a model from scratch. Remove model.{key}")
        return self


class SamplingConfig(Section):
    """The settings of the distribution from which tokens are sampled."""

    temperature: Temperature = setting(
        1.0, "The sampling temperature, which must be at least 0.001."
    )
    top_k: Count | None = setting(
        None,
        "How many of the most likely tokens can be sampled. `null` allows all tokens, and 1 is "
        "greedy decoding.",
    )
    top_p: Mass = setting(1.0, "The probability mass that nucleus sampling keeps, after top-k.")


class CreditConfig(Section):
    """The settings that turn rewards into returns and advantages."""

    rule: Literal["paper", "release"] = setting(
        "paper",
        "The rule for credit across attempts. `paper` follows the paper, and `release` follows "
        "the code that its authors released.",
    )
    estimator: Literal["gigpo", "grpo", "rloo", "ppo"] = setting(
        "gigpo",
        "The advantage estimator: `gigpo`, `grpo`, `rloo` or `ppo`. The method `lamer` works with "
        "any of them.",
    )
    attempt_reward: Literal["own", "improvement"] = setting(
        "own",
        "Whether an attempt earns its `own` reward or its `improvement`. With `improvement`, an "
        "attempt earns its reward minus the reward of the previous attempt, as in the method "
        "MAGE. This needs an environment that also rewards failed attempts.",
    )
    gamma_step: Fraction = setting(0.95, "The discount factor between the turns of an attempt.")
    gamma_traj: Fraction = setting(0.6, "The discount factor between the attempts of a trial.")
    invalid_penalty: NonNegative = setting(
        0.5,
        "The penalty for a reply that has no well-formed action or remark. The default of 0.5 "
        "suits a win that pays 10. For a dataset, GEM and TextArena, the default is 0.05. For "
        "your own environment, it is a twentieth of the reward for a win.",
    )
    step_weight: NonNegative = setting(1.0, "The weight of GiGPO's step-level term.")
    divide_by_std: bool = setting(
        False, "Whether each of GiGPO's terms is divided by its standard deviation."
    )
    gae_lambda: Fraction = setting(1.0, "The λ of generalized advantage estimation (GAE) in PPO.")
    signalling_bonus: NonNegative | None = setting(
        None,
        "The weight of a bonus for reflections that tell attempts apart. The [signalling "
        "bonus](method.md#the-signalling-bonus) is not part of the paper's method. `null` turns "
        "it off.",
    )
    signalling_entropy: NonNegative = setting(
        0.5, "The entropy, in nats, towards which the signalling bonus pulls each reflection."
    )
    advantage_function: Text | None = setting(
        None, "Your own function to use instead of the estimator, as `module:function`."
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
        "The policy loss. `clip` is PPO's clipped loss. The other values are `gspo`, `cispo`, and "
        "your own function as `module:function`. `gspo` and `cispo` have [their own "
        "defaults](method.md#loss) for `aggregation`, `clip_low`, `clip_high` and `dual_clip`.",
    )
    aggregation: Literal["token", "reply", "constant"] = setting(
        "token",
        "How the losses of the tokens are averaged. `token` gives every token the same weight, "
        "and `reply` gives every reply the same weight. `constant` divides each reply's loss by a "
        "fixed length.",
    )
    clip_low: Fraction = setting(
        0.2, "The probability ratio is clipped from below at 1 − `clip_low`."
    )
    clip_high: NonNegative = setting(
        0.2, "The probability ratio is clipped from above at 1 + `clip_high`."
    )
    dual_clip: Annotated[float, Field(gt=1)] | None = setting(
        3.0, "The upper bound on the ratio where the advantage is negative, or `null` for none."
    )
    entropy_bonus: NonNegative = setting(0.001, "The weight of the bonus for the policy's entropy.")
    reflection_entropy_bonus: NonNegative | None = setting(
        None,
        "The weight of the entropy bonus on the tokens of reflections. With `null`, reflections "
        "use `loss.entropy_bonus`. A bonus that is large enough to keep the agent trying several "
        "actions turns free text into noise, so reflections may need a smaller one.",
    )
    kl_weight: NonNegative = setting(
        0.0,
        "The weight of the KL divergence from the policy of step 0. With a weight above 0, the "
        "run keeps an extra float32 copy of the weights that it trains.",
    )
    value_weight: NonNegative = setting(0.1, "The weight of PPO's value loss.")
    value_clip: Positive = setting(
        0.5, "How far PPO's value may move from its value at the time of sampling."
    )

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
            raise ValueError("dual_clip has no effect on cispo. Set loss.dual_clip to null")
        return self


class OptimConfig(Section):
    """The settings of the optimizer and of its learning-rate schedule."""

    function: Annotated[str, one_of(*HOOKS["optim.function"].built_in)] = setting(
        "adamw",
        "The optimizer. Give `adamw`, or a function that returns an optax transformation, such as "
        "`optax.contrib:muon`.",
    )
    learning_rate: NonNegative = setting(1e-6, "The peak learning rate.")
    warmup_steps: CountOrZero = setting(
        0, "The number of steps over which the learning rate rises linearly to its peak."
    )
    decay_steps: Count | None = setting(
        None,
        "The number of steps of cosine decay after the warm-up. With `null`, the learning rate "
        "stays constant. The schedule does not depend on `train.steps`, so you can extend a run "
        "without changing its learning rates.",
    )
    final_fraction: Fraction = setting(
        0.1, "The fraction of the peak learning rate that remains after the decay."
    )
    weight_decay: NonNegative = setting(
        0.01, "The weight decay, which applies to every trained weight."
    )
    beta1: Annotated[float, Field(ge=0, lt=1)] = setting(
        0.9, "The decay rate of Adam's first moment."
    )
    beta2: Annotated[float, Field(ge=0, lt=1)] = setting(
        0.999, "The decay rate of Adam's second moment."
    )
    max_grad_norm: Positive = setting(
        1.0, "The norm to which the gradient is clipped before any optimizer sees it."
    )


class WarmStartConfig(Section):
    """The settings of the warm start, which imitates a player or saved trials before step 0."""

    steps: CountOrZero = setting(
        0, "The number of imitation batches, each as large as a training batch."
    )
    player: Text | None = setting(None, "The scripted player to imitate, such as `MineAvoider`.")
    trials: Text | None = setting(
        None,
        "Saved trials to imitate instead of a player. Give a workdir, a `.jsonl` file, or a "
        "folder of such files.",
    )
    later_turns: bool = setting(
        True,
        "Whether the turns after the first attempt are imitated too. Set this key to `false` for "
        "a player that ignores its memory. Otherwise the model learns to ignore its own memory.",
    )
    won_only: bool = setting(False, "Whether only the saved trials that were won are imitated.")
    learning_rate: Positive | None = setting(
        None,
        "The initial learning rate of the warm start. `null` means `optim.learning_rate`. Over "
        "the steps of the warm start, the rate decays towards `optim.final_fraction` of this "
        "value.",
    )

    @pydantic.model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.steps and (self.player is None) == (self.trials is None):
            raise ValueError(
                "there must be exactly one source to imitate, so set one of player and trials, and "
                "set the other to null"
            )
        if self.won_only and self.trials is None:
            raise ValueError(
                "won_only is for saved trials, but none are given. Set train.warm_start.trials, or "
                "remove won_only"
            )
        if self.won_only and not self.later_turns:
            raise ValueError(
                "won_only is true and later_turns is false, so the model would imitate the lost "
                "first attempts of trials that were won later. Change one of the two keys"
            )
        return self


class TrainConfig(Section):
    """The settings of the training loop: its length, its batches and its initial weights."""

    steps: CountOrZero = setting(
        300, "The number of training steps, each on one new batch.", adjustable=True
    )
    tasks: Count = setting(16, "The number of tasks in a batch.")
    trials_per_task: Count = setting(
        8,
        "The number of trials on each task of a batch. The baselines `gigpo`, `grpo`, `rloo` and "
        "`ppo` train on single attempts, and play `trial.attempts` times as many. For example, 8 "
        "trials of 3 attempts become 24 single attempts.",
    )
    minibatch_trials: Count = setting(
        4,
        "The number of trials in one optimizer update. The number must divide the size of the "
        "batch, which is `train.tasks` × `train.trials_per_task`.",
    )
    epochs: Annotated[int, Field(ge=1, le=64)] = setting(
        1, "The number of passes over each batch, up to 64."
    )
    filter: Annotated[str, one_of(*HOOKS["train.filter"].built_in)] | None = setting(
        None,
        "The rule that chooses which groups of a batch are trained on. A group is the trials of "
        "one task. `null` keeps every group, `varied` keeps the groups whose rewards are not all "
        "equal, and `top_variance` keeps the groups whose rewards vary most. You can also give "
        "your own `module:function`.",
    )
    filter_share: Mass = setting(
        0.25, "The fraction of a batch's groups that `top_variance` keeps, rounded up."
    )
    mix: tuple[Entry, ...] = setting(
        (),
        "A list of environments to train on in turn. Each entry has a `name`, a `weight` that "
        "sets its share of the steps, and the keys in which it differs from the rest of the "
        "config. An example is `[{name: small, env.size: 5}, {name: large, weight: 2, env.size: "
        "7}]`.",
    )
    init_from: Text | None = setting(
        None, "The workdir of an earlier run whose weights this run starts from."
    )
    init_step: Text | None = setting(
        None,
        "The checkpoint of `train.init_from` to start from. Give the number of a step, or `best`. "
        "`null` means the latest checkpoint.",
    )
    callback: Code | None = setting(
        None,
        "A function to call after each step, as `module:function`. The function can log metrics "
        "and stop the run.",
        adjustable=True,
    )
    microbatch_tokens: CountOrAuto = setting(
        "auto",
        "The number of tokens in one forward and backward pass of a replica. The run uses more "
        "tokens if a prompt with its reply is longer, and fewer if a whole minibatch is shorter.",
        adjustable=True,
    )
    remat: BoolOrAuto = setting(
        "auto",
        "Whether the backward pass recomputes each layer to save memory. `auto` recomputes the "
        "layers only if a microbatch would not fit otherwise.",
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
            raise ValueError(
                "filter_share has no effect unless filter is top_variance. Set train.filter to "
                "top_variance, or remove train.filter_share"
            )
        if self.init_step and not self.init_from:
            raise ValueError(
                "init_step has no effect without init_from. Set train.init_from to a workdir, or "
                "remove train.init_step"
            )
        if self.init_step and not re.fullmatch("[0-9]{1,9}|best", self.init_step):
            raise ValueError(
                f"init_step is {self.init_step!r}, but it should be the number of a step or the "
                "word best"
            )
        return self

    @pydantic.model_validator(mode="after")
    def _minibatches_fit(self) -> Self:
        if self.trials % self.minibatch_trials:
            sizes = [n for n in range(1, min(self.trials, 4096) + 1) if self.trials % n == 0]
            raise ValueError(
                f"minibatch_trials ({self.minibatch_trials}) must divide tasks x trials_per_task "
                f"({self.trials}). Use one of {', '.join(map(str, sizes))}"
            )
        return self
