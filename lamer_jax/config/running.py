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
        "The number of sequences that each replica decodes at once. The KV cache grows in "
        "proportion to the number of lanes.",
        adjustable=True,
    )
    prefill_lanes: CountOrAuto = setting(
        "auto",
        "The number of rows in one prefill pass. A lane takes several rows if its prompt has many "
        "tokens that are not yet in the KV cache.",
        adjustable=True,
    )
    prefill_tokens: CountOrAuto = setting(
        "auto", "The number of tokens in each row of a prefill pass.", adjustable=True
    )

    @property
    def at_once(self) -> int:
        """The number of trials to play at once where no device decides it, as with a server."""
        return 32 if self.lanes == "auto" else self.lanes


class EvalConfig(Section):
    """The settings of evaluation: when it runs, on which tasks, and how it samples."""

    every: CountOrZero | None = setting(
        10,
        "The number of training steps between evaluations. Step 0 and the last step are also "
        "evaluated. `null` or 0 turns off all evaluation during training.",
        adjustable=True,
    )
    tasks: Count = setting(
        128,
        "How many tasks to evaluate. A generated game draws them at random. If the split is a "
        "list with fewer tasks, the number is rounded down so that every task is played equally "
        "often. For example, with a split of 100 tasks, 256 becomes 200.",
    )
    trials_per_task: Count = setting(
        1,
        "The number of trials on each task. With more than one trial, the evaluation also reports "
        "`eval/diversity`.",
    )
    memory: Literal["own", "blank", "swapped"] = setting(
        "own",
        "Whose earlier attempts a trial is shown. `own` shows the trial's own attempts, `blank` "
        "shows none, and `swapped` shows the attempts on another task. Compare their scores to "
        "see whether the agent uses its memory.",
    )
    split: Literal["test", "validation", "all"] = setting(
        "test",
        "The split from which the tasks are drawn. Tune on `validation`, and report the scores on "
        "`test`. `all` includes the training split, so use it for a level file that the model was "
        "not trained on.",
    )
    table_prompts: bool = setting(
        False,
        "Whether the table of trials that `lamer eval --out` writes includes the prompts.",
        adjustable=True,
    )
    task_seed: Seed = setting(
        0,
        "The random seed that chooses the tasks. This seed is separate from `seed`, so that every "
        "run and every step is evaluated on the same tasks.",
    )
    temperature: NonNegative = setting(0.7, "The sampling temperature, or 0 for greedy decoding.")
    top_k: Count | None = setting(
        20, "How many of the most likely tokens can be sampled, or `null` for all."
    )
    top_p: Mass = setting(0.8, "The probability mass that nucleus sampling keeps, after top-k.")
    suites: tuple[Entry, ...] = setting(
        (),
        "A list of further environments to evaluate on. Each entry has a `name` and the keys in "
        "which it differs from the rest of the config. An example is `[{name: harder, env.mines: "
        "5}]`.",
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
            raise ValueError(
                f"tasks x trials_per_task is over the limit of {2**24:,} trials. Lower eval.tasks "
                "or eval.trials_per_task"
            )
        return self

    @property
    def sampling(self) -> SamplingConfig:
        """The sampling settings of an evaluation. A temperature of 0 becomes a top-k of 1."""
        if not self.temperature:
            return SamplingConfig(top_k=1)
        return SamplingConfig(temperature=self.temperature, top_k=self.top_k, top_p=self.top_p)


class CheckpointConfig(Section):
    """The settings that decide when checkpoints are saved, and which ones are kept."""

    every: Count = setting(
        10, "The number of steps between checkpoints. The last step is also saved.", adjustable=True
    )
    keep: Count = setting(2, "How many of the latest checkpoints are kept.", adjustable=True)
    keep_every: Count | None = setting(
        None,
        "The interval, in steps, of checkpoints that are kept permanently. For example, 100 keeps "
        "the checkpoints of steps 0, 100, 200 and so on.",
        adjustable=True,
    )
    best: Annotated[str, Field(pattern="^eval/.")] | None = setting(
        None,
        "A metric whose best checkpoint is also kept, such as `eval/pass@3`. The metric must be "
        "measured on the validation split, for example by setting `eval.split: validation`.",
        adjustable=True,
    )
    best_mode: Literal["max", "min"] = setting(
        "max",
        "Whether the highest (`max`) or the lowest (`min`) value of `checkpoint.best` is best.",
        adjustable=True,
    )
    timeout: Annotated[int, Field(ge=1, le=86_400)] = setting(
        7_200,
        "How many seconds a save may take. The hosts of a run also wait this long for each "
        "other's part of a save. The default is enough to write 96 GB at 14 MB/s.",
        adjustable=True,
    )

    def keeps(self, step: int) -> bool:
        """Returns whether `keep_every` keeps the checkpoint of a step permanently."""
        return self.keep_every is not None and step % self.keep_every == 0


class LogConfig(Section):
    """The settings that decide what a run logs, and where."""

    trials_every: Count = setting(
        10,
        "How often, in steps, a sample of training trials is written to the workdir.",
        adjustable=True,
    )
    trials: CountOrZero = setting(
        8,
        "How many trials are written in each training sample and at each evaluation.",
        adjustable=True,
    )
    profile_step: Count | None = setting(
        None,
        "The step to record with JAX's profiler. You can open the trace in XProf or Perfetto. "
        "Step 1 includes compilation.",
        adjustable=True,
    )
    report: bool = setting(
        True, "Whether the run keeps `report.html` up to date in its workdir.", adjustable=True
    )
    tensorboard: bool = setting(True, "Whether the run writes TensorBoard events.", adjustable=True)
    wandb_project: Text | None = setting(
        None,
        "The Weights & Biases project to log to, which needs the extra `wandb`.",
        adjustable=True,
    )


class MeshConfig(Section):
    """The sizes of the three axes of the device mesh."""

    data: Count | None = setting(
        None,
        "The number of replicas, or groups of replicas, that each hold all weights.",
        adjustable=True,
    )
    fsdp: Count | None = setting(
        None,
        "The number of replicas over which one copy of the weights is sharded.",
        adjustable=True,
    )
    tensor: Count | None = setting(
        None, "The number of devices that compute one replica together.", adjustable=True
    )


class ClusterConfig(Section):
    """The settings for joining other hosts, and for the compilation cache."""

    auto_detect: bool = setting(
        False,
        "Whether the run joins the other hosts of a Cloud TPU slice or a Slurm step. The presets "
        "of the paper's models set this key to `true`.",
        adjustable=True,
    )
    timeout: Annotated[int, Field(ge=5, le=86_400)] = setting(
        100,
        "How many seconds a process may be silent before it counts as dead. At start-up, the "
        "processes may take three times as long to join.",
        adjustable=True,
    )
    compilation_cache: Text | None = setting(
        "~/.cache/lamer-jax",
        "The folder in which compiled programs are kept. `null` turns the cache off. The "
        "environment variable `JAX_COMPILATION_CACHE_DIR` overrides this key.",
        adjustable=True,
    )
