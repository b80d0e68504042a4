"""The workloads that check a machine. This module does not import JAX."""

from typing import Any, NamedTuple

from lamer_jax.config import Config
from lamer_jax.config.loading import load_config

MODELS = {"qwen3-0.6b": "Qwen/Qwen3-0.6B", "qwen3-4b": "Qwen/Qwen3-4B", "qwen3-8b": "Qwen/Qwen3-8B"}
LANES = (8, 32, 128)
LORA_RANK = 32  # where full training does not fit
# The keys that make a difference here, and that the peers can follow.
KEYS = (
    *("model.attention", "model.dtype", "model.lora.rank"),
    *("rollout.lanes", "rollout.prefill_lanes", "rollout.prefill_tokens"),
    *("train.tasks", "train.trials_per_task", "train.minibatch_trials"),
    *("train.microbatch_tokens", "train.remat"),
    *("trial.attempts", "trial.turns", "reply.max_tokens", "reply.reflection_tokens"),
    *("reply.reasoning", "prompt.history_window"),
)
_PRESET = "minesweeper_qwen3_4b"
# Random weights write an action only under the mask, and seldom win, so rewards are shaped.
_COMMON = {"env.reward": "shaped", "reply.mask": "legal", "trial.attempts": 2}


class Workload(NamedTuple):
    """The sizes of the training step, the decoding and the prefill that are timed."""

    settings: dict[str, Any]  # of the training step
    mean_reply: int | None  # in that step, if lengths are drawn
    warm_steps: int  # before the one that is timed
    prompt: int  # tokens in each lane, for decoding and prefill alone
    reply: int
    prefill_lanes: int
    repeats: int

    def config(self, overrides: dict[str, Any]) -> Config:
        """Returns the config of the training step, with the user's `overrides` applied."""
        return load_config(_PRESET, _COMMON | self.settings | overrides)


ACCELERATOR = Workload(
    {
        "trial.turns": 3,
        "reply.max_tokens": 192,
        "reply.reflection_tokens": 192,
        "train.tasks": 8,
        "train.minibatch_trials": 16,
    },
    mean_reply=80,
    warm_steps=1,
    prompt=1024,
    reply=128,
    prefill_lanes=32,
    repeats=3,
)
CPU = Workload(
    {
        "trial.turns": 2,
        "reply.max_tokens": 24,
        "reply.reflection_tokens": 24,
        "train.tasks": 1,
        "train.trials_per_task": 4,
    },
    mean_reply=None,
    warm_steps=0,
    prompt=128,
    reply=4,
    prefill_lanes=8,
    repeats=1,
)
