"""The shape of a decoder, and how it is read from a Hugging Face folder."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from lamer_jax.config.learning import MAX_LAYERS
from lamer_jax.errors import LamerError, first_line

FAMILIES = ("llama", "qwen2", "qwen3")


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's stretching of the low rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class Lora:
    """Trains W + scale B A in place of each matrix W of the layers, and freezes all the rest."""

    rank: int
    scale: float


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything in which the supported models differ."""

    vocab: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int
    norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    qkv_bias: bool = False  # Qwen2
    qk_norm: bool = False  # Qwen3
    tied: bool = False
    max_positions: int | None = None
    lora: Lora | None = None
    value_head: bool = False  # for PPO
    adapter_rank: int = 0  # of frozen factors that are kept apart: see `Linear`


def read_json(path: Path) -> dict[str, Any]:
    """Reads one of a model's JSON files."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise LamerError(
            f"Cannot read {path}: {first_line(error)}. Download or copy the file again."
        ) from error
    if not isinstance(content, dict):
        raise LamerError(f"{path} is not a JSON object. Download or copy the file again.")
    return content


def config_sizes(arch: Architecture) -> dict[str, int]:
    """Returns a model's sizes under the names that they have in a Hugging Face `config.json`."""
    return {
        "vocab_size": arch.vocab,
        "hidden_size": arch.width,
        "intermediate_size": arch.mlp,
        "num_hidden_layers": arch.layers,
        "num_attention_heads": arch.heads,
        "num_key_value_heads": arch.kv_heads,
        "head_dim": arch.head_size,
    }


def read_architecture(folder: Path) -> Architecture:
    """Reads `config.json`, and refuses whatever the decoder would compute wrongly."""
    import transformers

    path = folder / "config.json"
    raw = read_json(path)
    family = raw.pop("model_type", None)
    if family not in FAMILIES:
        raise LamerError(
            f"{path} describes the unsupported architecture {family!r}. "
            f"Set model.name to a model of one of these types: {', '.join(FAMILIES)}."
        )
    layers = raw.get("num_hidden_layers")
    if isinstance(layers, int) and not 1 <= layers <= MAX_LAYERS:
        raise LamerError(f"{path} has {layers:,} layers. Use a model with 1 to {MAX_LAYERS}.")
    try:
        config = transformers.AutoConfig.for_model(family, **raw)
    except Exception as error:  # The library raises many kinds.
        raise LamerError(f"{path} is not valid: {first_line(error)}. Fix that entry.") from error
    rope = config.rope_parameters
    unsupported = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"RoPE of type {rope['rope_type']}": rope["rope_type"] not in ("default", "llama3"),
        "partial RoPE": rope.get("partial_rotary_factor", 1) != 1,
        "sliding-window attention": raw.get("use_sliding_window"),
        "attention_bias": family != "qwen2" and raw.get("attention_bias"),
        "mlp_bias": raw.get("mlp_bias"),
        "quantized weights": raw.get("quantization_config"),
        "weights in a file of another name": raw.get("transformers_weights"),
    }
    for feature, used in unsupported.items():
        if used:
            raise LamerError(
                f"{path} asks for {feature}, which is not supported. "
                "Set model.name to a model without it."
            )
    scaling = None
    if rope["rope_type"] == "llama3":
        scaling = RopeScaling(*(rope[field.name] for field in dataclasses.fields(RopeScaling)))
    heads = config.num_attention_heads
    return Architecture(
        vocab=config.vocab_size,
        width=config.hidden_size,
        layers=config.num_hidden_layers,
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
        mlp=config.intermediate_size,
        norm_eps=config.rms_norm_eps,
        rope_theta=float(rope["rope_theta"]),
        rope_scaling=scaling,
        qkv_bias=family == "qwen2",
        qk_norm=family == "qwen3",
        tied=config.tie_word_embeddings,
        max_positions=config.max_position_embeddings,
    )


def read_end_tokens(folder: Path) -> set[int]:
    """Returns every id that the model's config or generation config names as an end token."""
    ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        listed = read_json(path).get("eos_token_id") if path.exists() else None
        if listed is not None:
            ids.update(listed if isinstance(listed, list) else [listed])
    return ids
