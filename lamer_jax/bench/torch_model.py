"""The baseline's model: from Hugging Face files, or a Qwen3 with the weights of `noise`."""

from typing import Any

import torch
import transformers

from lamer_jax.bench import noise
from lamer_jax.config import ModelConfig
from lamer_jax.model.architecture import Architecture

_AT_ONCE = 2**22  # entries of a weight


def load_model(
    config: ModelConfig, arch: Architecture | None, device: str, dtype: torch.dtype
) -> Any:
    """Returns a Qwen3 of the shape `arch` with random weights, or without one the named model.

    As on our side, trained weights are float32 and frozen ones are `dtype`.
    """
    rank = config.lora.rank
    if arch is None:
        assert not rank, "Only random weights have the same LoRA factors on both sides."
        return transformers.AutoModelForCausalLM.from_pretrained(
            config.name, dtype=torch.float32, use_safetensors=True
        ).to(device)
    with torch.device(device):
        stored = dtype if rank else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(_qwen3(arch), dtype=stored)
        if rank:
            _add_lora(model, rank, config.lora.alpha / rank)
    for name, weight in model.named_parameters():
        _fill(name.removeprefix("model."), weight.data)
    return model


def _qwen3(arch: Architecture) -> Any:
    """Returns the `transformers` config for a Qwen3 of this shape."""
    return transformers.Qwen3Config(
        vocab_size=arch.vocab,
        hidden_size=arch.width,
        num_hidden_layers=arch.layers,
        num_attention_heads=arch.heads,
        num_key_value_heads=arch.kv_heads,
        head_dim=arch.head_size,
        intermediate_size=arch.mlp,
        rms_norm_eps=arch.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": arch.rope_theta},
        tie_word_embeddings=arch.tied,
    )


def _add_lora(model: Any, rank: int, scale: float) -> None:
    """Freezes the model, and adds uninitialised LoRA factors to the linear maps of its layers."""
    linear = torch.nn.functional.linear

    def add(layer: Any, inputs: tuple, output: torch.Tensor) -> torch.Tensor:
        return output.add(linear(linear(inputs[0], layer.lora_a), layer.lora_b), alpha=scale)

    model.requires_grad_(False)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.lora_a = torch.nn.Parameter(torch.empty(rank, layer.in_features))
            layer.lora_b = torch.nn.Parameter(torch.empty(layer.out_features, rank))
            layer.register_forward_hook(add)


def _fill(name: str, weight: torch.Tensor) -> None:
    """Fills `weight` in place with the entries that `noise` gives for its name."""
    middle, reach = noise.spread(name, weight.shape)
    for number, part in enumerate(weight.view(-1).split(_AT_ONCE)):
        index = number * _AT_ONCE + torch.arange(len(part), dtype=torch.int32, device=part.device)
        part.copy_(middle + reach * noise.uniform(index, noise.salt(name)))
