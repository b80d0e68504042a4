"""Reads and writes the `config.json` of a Hugging Face folder."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from lamer_jax.config.learning import MAX_LAYERS
from lamer_jax.errors import LamerError, first_line
from lamer_jax.model.architecture import (
    FULL_ATTENTION,
    LINEAR_ATTENTION,
    Architecture,
    LinearShape,
    RopeScaling,
    as_qwen3_5,
)

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text")
_QWEN3_5 = {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"]}
# What the whole model's config says of its text model too.
_INHERITED = ("tie_word_embeddings", "eos_token_id", "quantization_config", "transformers_weights")
_MAX_TAPS = 16  # A convolution must not reach back past the chunk before.
# The keys of a config, by the fields of `LinearShape`.
_LINEAR_KEYS = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_size": "linear_key_head_dim",
    "value_size": "linear_value_head_dim",
    "taps": "linear_conv_kernel_dim",
}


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


def has_vision(folder: Path) -> bool:
    """Returns whether a folder holds a vision model too, as a published Qwen3.5 does."""
    return read_json(folder / "config.json").get("model_type") == "qwen3_5"


def read_text_config(folder: Path) -> dict[str, Any]:
    """Returns the config of a folder's text model."""
    path = folder / "config.json"
    config = read_json(path)
    if not has_vision(folder):
        return config
    text = config.get("text_config")
    if not isinstance(text, dict):
        raise LamerError(f"{path} has no text_config. Download or copy the file again.")
    return text | {key: config[key] for key in _INHERITED if config.get(key)} | _QWEN3_5


def read_architecture(folder: Path) -> Architecture:
    """Reads `config.json`, and refuses whatever the decoder would compute wrongly."""
    path = folder / "config.json"
    raw = read_text_config(folder)
    config = _completed(raw, path)
    family, rope = config.model_type, config.rope_parameters
    is_qwen3_5 = family == _QWEN3_5["model_type"]
    unsupported = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"RoPE of type {rope['rope_type']}": rope["rope_type"] not in ("default", "llama3"),
        "partial RoPE": not is_qwen3_5 and rope.get("partial_rotary_factor", 1) != 1,
        "sliding-window attention": raw.get("use_sliding_window"),
        "attention_bias": family != "qwen2" and raw.get("attention_bias"),
        "mlp_bias": raw.get("mlp_bias"),
        "quantized weights": raw.get("quantization_config"),
        "weights in a file of another name": raw.get("transformers_weights"),
    }
    _refuse(unsupported, path)
    scaling = None
    if rope["rope_type"] == "llama3":
        scaling = RopeScaling(*(rope[field.name] for field in dataclasses.fields(RopeScaling)))
    heads = config.num_attention_heads
    arch = Architecture(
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
    return _with_linear_attention(arch, config, path) if is_qwen3_5 else arch


def _completed(raw: dict[str, Any], path: Path) -> Any:
    """Returns a supported model's config as `transformers` reads it, with its defaults."""
    import transformers

    family = raw.get("model_type")
    if family not in FAMILIES:
        problem = "the unsupported architecture"
        if "moe" in str(family):
            problem = "a mixture-of-experts model, and only dense ones are supported. Its type is"
        raise LamerError(
            f"{path} describes {problem} {family!r}. "
            f"Set model.name to a model of one of these types: {', '.join(FAMILIES)}."
        )
    layers = raw.get("num_hidden_layers")
    if isinstance(layers, int) and not 1 <= layers <= MAX_LAYERS:
        raise LamerError(
            f"{path} has {layers:,} layers. Use a model with 1 to {MAX_LAYERS} layers."
        )
    try:
        return transformers.AutoConfig.for_model(**raw)
    except Exception as error:  # The library raises many kinds.
        raise LamerError(f"{path} is not valid: {first_line(error)}. Fix that entry.") from error


def _with_linear_attention(arch: Architecture, config: Any, path: Path) -> Architecture:
    """Completes `arch` with what only a Qwen3.5's config has."""
    linear = LinearShape(**{field: getattr(config, key) for field, key in _LINEAR_KEYS.items()})
    if min(dataclasses.astuple(linear)) < 1 or linear.value_heads % linear.key_heads:
        raise LamerError(
            f"{path} is not valid: the sizes of linear attention must be positive, and "
            "linear_num_key_heads must divide linear_num_value_heads. Fix those entries."
        )
    kinds = config.layer_types
    known = (FULL_ATTENTION, LINEAR_ATTENTION)
    _refuse({f"layers of type {kind}": kind not in known for kind in kinds}, path)
    _refuse({f"a convolution of width {linear.taps}": linear.taps > _MAX_TAPS}, path)
    period = next(n for n in range(1, len(kinds) + 1) if kinds[n:] == kinds[:-n])
    return dataclasses.replace(
        as_qwen3_5(arch, linear),
        pattern=tuple(kinds[:period]),
        rope_fraction=config.rope_parameters.get("partial_rotary_factor", 1.0),
    )


def _refuse(unsupported: dict[str, Any], path: Path) -> None:
    """Raises a `LamerError` for the first feature in `unsupported` whose value is true."""
    for feature, used in unsupported.items():
        if used:
            raise LamerError(
                f"{path} asks for {feature}, which is not supported. "
                "Set model.name to a model without it."
            )


def read_end_tokens(folder: Path) -> set[int]:
    """Returns every id that the model's config or generation config names as an end token."""
    configs = [read_text_config(folder)]
    if (folder / "generation_config.json").exists():
        configs.append(read_json(folder / "generation_config.json"))
    ids: set[int] = set()
    for config in configs:
        listed = config.get("eos_token_id")
        if listed is not None:
            ids.update(listed if isinstance(listed, list) else [listed])
    return ids


def describe(arch: Architecture) -> dict[str, Any]:
    """Returns the config of a model from scratch or with random weights.

    It is a Llama without RoPE scaling, a Qwen3 or a Qwen3.5.
    """
    config: dict[str, Any] = {
        "model_type": "qwen3" if arch.qk_norm else "llama",
        "architectures": ["Qwen3ForCausalLM" if arch.qk_norm else "LlamaForCausalLM"],
        "vocab_size": arch.vocab,
        "hidden_size": arch.width,
        "intermediate_size": arch.mlp,
        "num_hidden_layers": arch.layers,
        "num_attention_heads": arch.heads,
        "num_key_value_heads": arch.kv_heads,
        "head_dim": arch.head_size,
        "rms_norm_eps": arch.norm_eps,
        "rope_theta": arch.rope_theta,
        "tie_word_embeddings": arch.tied,
    }
    if arch.linear is not None:
        config |= _QWEN3_5 | {key: getattr(arch.linear, name) for name, key in _LINEAR_KEYS.items()}
        config |= {"layer_types": arch.layer_kinds, "partial_rotary_factor": arch.rope_fraction}
    return config
