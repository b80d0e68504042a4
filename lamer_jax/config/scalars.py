"""Settings that reach the compiled programs as data, so that a sweep over them compiles once."""

from collections.abc import Mapping
from typing import Any, TypeVar

from lamer_jax.config import Config, CreditConfig, LossConfig, OptimConfig, TrainConfig
from lamer_jax.config.hooks import is_users
from lamer_jax.config.mix import LISTS
from lamer_jax.config.overrides import environments, flatten
from lamer_jax.config.section import Section

C = TypeVar("C", bound=Section)

# For each section: the hook whose function is given that section, and the section's scalars.
_SCALARS = {
    "credit.advantage_function": (
        "gamma_step",
        "gamma_traj",
        "invalid_penalty",
        "step_weight",
        "gae_lambda",
        "signalling_bonus",
        "signalling_entropy",
    ),
    "loss.function": (
        "entropy_bonus",
        "reflection_entropy_bonus",
        "kl_weight",
        "value_weight",
        "value_clip",
        "clip_low",
        "clip_high",
        "dual_clip",
    ),
    # Adam's betas are not among them, because float32 would round 1 - beta.
    "optim.function": ("learning_rate", "final_fraction", "weight_decay", "max_grad_norm"),
}
# The prefixes of the keys that `structure` ignores.
_NOT_COMPILED = (
    "seed",
    "train.steps",
    "train.callback",
    "eval.every",
    "log.",
    "checkpoint.",
    *LISTS,
)


class LearningConfig(Section):
    """The sections that an update is compiled for."""

    credit: CreditConfig
    loss: LossConfig
    optim: OptimConfig
    train: TrainConfig

    @classmethod
    def of(cls, config: Config) -> "LearningConfig":
        """Returns the sections of `config` that an update is compiled for.

        Each scalar becomes a placeholder, and the keys that no program reads get their defaults.
        """
        config = with_scalars(config, dict.fromkeys(scalars(config), -1.0))
        train = config.train
        if not is_users("train.filter", train.filter):  # A user's filter may read any key.
            unread = ("steps", "mix", "callback", "init_from", "init_step")
            train = train.model_copy(update={key: TrainConfig().get(key) for key in unread})
        return cls.model_construct(
            credit=config.credit, loss=config.loss, optim=config.optim, train=train
        )


def scalars(config: Config) -> dict[str, float]:
    """Returns the settings that are data, by their dotted keys.

    A section that is passed to a user's function has no scalars, because that function may need
    Python numbers.
    """
    values: dict[str, Any] = {}
    for hook, names in _SCALARS.items():
        if is_users(hook, config.get(hook)):
            continue
        section = hook.partition(".")[0]
        values |= {f"{section}.{name}": config.get(f"{section}.{name}") for name in names}
    return {key: value for key, value in values.items() if value is not None}


def with_scalars(config: C, values: Mapping[str, Any]) -> C:
    """Returns a config with other scalars. They are not validated, so they may be tracers."""
    for key, value in values.items():
        section, name = key.split(".")
        changed = getattr(config, section).model_copy(update={name: value})
        config = config.model_copy(update={section: changed})
    return config


def structure(config: Config) -> tuple:
    """Returns a value that is equal for configs which can share all compiled programs."""
    parts = []
    for env_config in environments(config).values():
        settings = flatten(env_config) | dict.fromkeys(scalars(env_config), "data")
        for key, value in settings.items():
            if not key.startswith(_NOT_COMPILED):
                parts.append((key, value))
    has_kl_term = config.loss.kl_weight > 0  # A KL term needs a copy of the weights.
    return (*parts, has_kl_term)
