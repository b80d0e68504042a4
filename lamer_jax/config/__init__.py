"""The settings of an experiment: their types, files and presets. The defaults are the paper's."""

from lamer_jax.config.env import EnvConfig, HostConfig
from lamer_jax.config.learning import (
    CreditConfig,
    LoraConfig,
    LossConfig,
    ModelConfig,
    OptimConfig,
    SamplingConfig,
    ScratchConfig,
    TrainConfig,
    WarmStartConfig,
)
from lamer_jax.config.root import METHODS, PROMPTING_METHODS, RL_METHODS, Config
from lamer_jax.config.running import (
    CheckpointConfig,
    ClusterConfig,
    EvalConfig,
    LogConfig,
    MeshConfig,
    RolloutConfig,
)
from lamer_jax.config.task import PromptConfig, ReplyConfig, TrialConfig, WordingConfig

__all__ = [
    "METHODS",
    "PROMPTING_METHODS",
    "RL_METHODS",
    "CheckpointConfig",
    "ClusterConfig",
    "Config",
    "CreditConfig",
    "EnvConfig",
    "EvalConfig",
    "HostConfig",
    "LogConfig",
    "LoraConfig",
    "LossConfig",
    "MeshConfig",
    "ModelConfig",
    "OptimConfig",
    "PromptConfig",
    "ReplyConfig",
    "RolloutConfig",
    "SamplingConfig",
    "ScratchConfig",
    "TrainConfig",
    "TrialConfig",
    "WarmStartConfig",
    "WordingConfig",
]
