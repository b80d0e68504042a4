"""The settings of a run around the learning: devices, evaluation and output."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field

from lamer_jax.config.learning import SamplingConfig
from lamer_jax.config.mix import Entry
from lamer_jax.config.section import (
    Count,
    CountOrAuto,
    CountOrZero,
    Mass,
    NonNegative,
    Section,
    Seed,
    Text,
    setting,
)


class RolloutConfig(Section):
    """The sizes of the sampler: its lanes and its prefill passes."""

    lanes: CountOrAuto = setting(
        "auto",
        "Sequences that each replica decodes at once. The KV cache grows with it. See "
        "[sizes](#speed-and-memory).",
        adjustable=True,
    )
    prefill_lanes: CountOrAuto = setting(
        "auto",
        "Rows in one prefill pass. A lane that lacks many tokens takes several.",
        adjustable=True,
    )
    prefill_tokens: CountOrAuto = setting("auto", "Tokens in each row.", adjustable=True)

    @property
    def at_once(self) -> int:
        """The number of trials to play at once where no device decides it, as with a server."""
        return 32 if self.lanes == "auto" else self.lanes


class EvalConfig(Section):
    """The settings of evaluation: when it runs, on which tasks, and how it samples."""

    every: CountOrZero | None = setting(
        10,
        "Step 0 and the last step are evaluated too. With `null` or 0, no step is.",
        adjustable=True,
    )
    tasks: Count = setting(
        128,
        "How many tasks to evaluate. A generated game draws them at random. If the split is a list "
        "of fewer tasks, the number is rounded down to a multiple of those, so all count alike.",
    )
    trials_per_task: Count = setting(1, "Above 1, `eval/diversity` is reported.")
    memory: Literal["own", "blank", "swapped"] = setting(
        "own",
        "What is shown of earlier attempts: the trial's `own`, nothing (`blank`), or another "
        "task's (`swapped`).",
    )
    split: Literal["test", "validation", "all"] = setting(
        "test",
        "Tune on `validation`, and report `test`. `all` includes training tasks: use it for a "
        "level file that was not trained on.",
    )
    table_prompts: bool = setting(
        False, "Add each step's prompt to the table of trials that `--out` writes.", adjustable=True
    )
    task_seed: Seed = setting(
        0, "Picks the tasks, so that every `seed` and step meets the same ones."
    )
    temperature: NonNegative = setting(0.7, "In place of `sampling.temperature`; 0 is greedy.")
    top_k: Count | None = setting(20, "In place of `sampling.top_k`.")
    top_p: Mass = setting(0.8, "In place of `sampling.top_p`.")
    suites: tuple[Entry, ...] = setting(
        (),
        "A list of more environments to score on, each with a `name` and the keys in which it "
        "differs from this config.",
    )

    @pydantic.field_validator("temperature")
    @classmethod
    def _not_nearly_greedy(cls, temperature: float) -> float:
        if 0 < temperature < 1e-3:
            raise ValueError("should be 0, or at least 0.001")
        return temperature

    @property
    def trials(self) -> int:
        """The number of trials that `tasks` and `trials_per_task` ask for."""
        return self.tasks * self.trials_per_task

    @pydantic.model_validator(mode="after")
    def _trials_fit(self) -> Self:
        if self.trials > 2**24:
            raise ValueError(f"tasks x trials_per_task is over {2**24:,}: lower one of them")
        return self

    @property
    def sampling(self) -> SamplingConfig:
        """The sampling settings of an evaluation. A temperature of 0 becomes a top-k of 1."""
        if not self.temperature:
            return SamplingConfig(top_k=1)
        return SamplingConfig(temperature=self.temperature, top_k=self.top_k, top_p=self.top_p)


class CheckpointConfig(Section):
    """The settings that decide when checkpoints are saved, and which ones are kept."""

    every: Count = setting(10, "The last step is saved too.", adjustable=True)
    keep: Count = setting(2, "How many of the latest are kept.", adjustable=True)
    keep_every: Count | None = setting(
        None, "Also keep step 0 and every multiple of this, for good.", adjustable=True
    )
    best: Annotated[str, Field(pattern="^eval/.")] | None = setting(
        None,
        "Also keep the checkpoint that is best in this metric, such as `eval/pass@3`. It must be "
        "one of the validation split.",
        adjustable=True,
    )
    best_mode: Literal["max", "min"] = setting(
        "max", "Whether the highest value is best, or the lowest.", adjustable=True
    )
    timeout: Annotated[int, Field(ge=1, le=86_400)] = setting(
        7_200,
        "Seconds that a save may take, and that hosts wait for each other's part of it. The "
        "default lets 96 GB be written at 14 MB/s.",
        adjustable=True,
    )

    def keeps(self, step: int) -> bool:
        """Returns whether `keep_every` keeps the checkpoint of a step permanently."""
        return self.keep_every is not None and step % self.keep_every == 0


class LogConfig(Section):
    """The settings that decide what a run logs, and where."""

    trials_every: Count = setting(10, "How often training trials are written out.", adjustable=True)
    trials: CountOrZero = setting(8, "How many, then and at each evaluation.", adjustable=True)
    profile_step: Count | None = setting(
        None,
        "A step to record with JAX's profiler, for XProf or Perfetto. Step 1 includes compilation.",
        adjustable=True,
    )
    report: bool = setting(True, "Keep `report.html` current.", adjustable=True)
    tensorboard: bool = setting(True, "Write TensorBoard events.", adjustable=True)
    wandb_project: Text | None = setting(
        None, "Log to this project of Weights & Biases (extra `wandb`).", adjustable=True
    )


class MeshConfig(Section):
    """The sizes of the three axes of the device mesh."""

    data: Count | None = setting(
        None,
        "Replicas that each hold all weights. A size that is `null` is chosen.",
        adjustable=True,
    )
    fsdp: Count | None = setting(
        None, "Replicas that share one copy of the weights.", adjustable=True
    )
    tensor: Count | None = setting(
        None, "Devices that compute one replica together.", adjustable=True
    )


class ClusterConfig(Section):
    """The settings for joining other hosts, and for the compilation cache."""

    auto_detect: bool = setting(
        False,
        "Join the other hosts of a Cloud TPU slice or a Slurm step. The presets of the paper's "
        "models set it.",
        adjustable=True,
    )
    timeout: Annotated[int, Field(ge=5, le=86_400)] = setting(
        100,
        "Seconds of silence after which a process counts as dead. Joining may take three times as "
        "long.",
        adjustable=True,
    )
    compilation_cache: Text | None = setting(
        "~/.cache/lamer-jax",
        "Where compiled programs are kept; `null` for nowhere. `JAX_COMPILATION_CACHE_DIR` "
        "overrides it.",
        adjustable=True,
    )
