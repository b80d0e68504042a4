"""The names that the decoder's weights have in Hugging Face files."""

from collections.abc import Iterable

_PEFT = "base_model.model."
# A published Qwen3.5 also has a vision model, and layers that predict several tokens at once.
_UNUSED = ("model.visual.", "mtp.")


def file_name(name: str) -> str:
    """Returns the name that a text model's files give one of the decoder's weights."""
    return name if name.startswith("lm_head") else f"model.{name}"


def factor_name(name: str) -> str:
    """Returns PEFT's name for a factor such as `layers.0.mlp.up_proj.lora_a`."""
    stem, letter = name[:-1], name[-1]
    return f"{_PEFT}{file_name(stem)}{letter.upper()}.weight"


def beside_vision(name: str) -> str:
    """Returns a text model's name for a layer's weight as it is in a model that also has vision."""
    return name.replace("model.layers.", "model.language_model.layers.", 1)


def text_names(stored: Iterable[str]) -> dict[str, str]:
    """Returns the names in a model's or an adapter's file, by those that a text model would have.

    Weights that a text model does not use are left out.
    """
    return {
        name.replace("model.language_model.", "model.", 1): name
        for name in stored
        if not name.removeprefix(_PEFT).startswith(_UNUSED)
    }
