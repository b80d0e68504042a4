"""Settings that reach the compiled programs as data, so that a sweep over them compiles once."""

from collections.abc import Mapping
from typing import Any

from lamer_jax.config import Config
from lamer_jax.config.files import flatten

_CREDIT = ("gamma_step", "gamma_traj", "invalid_penalty", "step_weight", "gae_lambda")
_LOSS = ("entropy_bonus", "reflection_entropy_bonus", "kl_weight", "value_weight", "value_clip")
_CLIPPING = ("clip_low", "clip_high", "dual_clip")
# Not Adam's betas: float32 would round 1 - beta.
_OPTIM = ("learning_rate", "final_fraction", "weight_decay", "max_grad_norm")
_NOT_COMPILED = ("seed", "train.steps", "train.callback", "eval.every", "log.", "checkpoint.")


def scalars(config: Config) -> dict[str, float]:
    """Not those of a section that a user's function is given: that may need Python's numbers."""
    sections = {
        "credit": _CREDIT * (not config.credit.advantage_function),
        "loss": (_LOSS + _CLIPPING) * (":" not in config.loss.function),
        "optim": _OPTIM * (":" not in config.optim.function),
    }
    return {
        f"{section}.{name}": value
        for section, names in sections.items()
        for name in names
        if (value := getattr(getattr(config, section), name)) is not None
    }


def with_scalars(config: Config, values: Mapping[str, Any]) -> Config:
    """Unchecked, so that they may be tracers."""
    for key, value in values.items():
        section, name = key.split(".")
        changed = getattr(config, section).model_copy(update={name: value})
        config = config.model_copy(update={section: changed})
    return config


def structure(config: Config) -> tuple:
    """Equal for configs whose compiled programs are the same."""
    free = scalars(config)
    settings = flatten(config) | dict.fromkeys(free, "data")
    fixed = (item for item in settings.items() if not item[0].startswith(_NOT_COMPILED))
    return *fixed, config.loss.kl_weight > 0  # A KL term needs a copy of the weights.
