"""Names and reads the files in which PEFT stores a LoRA adapter."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from lamer_jax.errors import LamerError
from lamer_jax.model.architecture import Lora
from lamer_jax.model.config_json import read_json
from lamer_jax.model.names import factor_name, text_names

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# With any of these, a matrix becomes something else than W + scale B A.
_VARIANTS = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "fan_in_fan_out",
]
# Other initializations, such as PiSSA, also change the base model.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_MERGE = (
    "Merge the adapter into its base model with PEFT's merge_and_unload(), save the result, and "
    "set model.name to that folder."
)


def describe(lora: Lora, factors: Iterable[str], base: str, revision: str | None) -> dict[str, Any]:
    """Returns the content of `CONFIG` for an adapter of the model `base`, with those factors."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "lora_dropout": 0.0,
        "target_modules": sorted({name.split(".")[-2] for name in factors}),
        "bias": "none",
        "inference_mode": True,
    }


def read_config(folder: Path) -> dict[str, Any]:
    """Reads an adapter's config, and raises a `LamerError` unless it describes plain LoRA."""
    config = read_json(folder / CONFIG)
    unsupported = [key for key in _VARIANTS if config.get(key)]
    if config.get("peft_type") != "LORA":
        unsupported.append("peft_type")
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        unsupported.append("init_lora_weights")
    if unsupported:
        raise LamerError(
            f"{folder} holds an adapter that is not plain LoRA: its {unsupported[0]} is "
            f"{config.get(unsupported[0])}. {_MERGE}"
        )
    if type(config.get("lora_alpha")) not in (int, float) or not np.isfinite(config["lora_alpha"]):
        raise LamerError(
            f"{folder / CONFIG} has no number for lora_alpha. Download or copy the file again."
        )
    return config


def largest_rank(folder: Path) -> int:
    """Returns the largest rank of an adapter's factors, as its config gives them."""
    config = read_config(folder)
    ranks: list[Any] = [config.get("r"), *(config.get("rank_pattern") or {}).values()]
    if not all(type(rank) is int and 0 < rank <= 4096 for rank in ranks):
        raise LamerError(
            f"{folder / CONFIG} has no rank from 1 to 4,096 for r or in rank_pattern. Download or "
            "copy the file again."
        )
    return max(ranks)


class Adapter:
    """The low-rank change that an adapter adds to each matrix of its base model."""

    def __init__(self, folder: Path, file: Any, shapes: dict[str, tuple[int, ...]]) -> None:
        """Reads the factors, and checks them against the base model.

        `file` is the adapter's open safetensors file. `shapes` are those of the decoder's weights.
        """
        config = read_config(folder)
        stored = text_names(file.keys())
        unused = set(stored)
        self.factors: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # (scale * B, A) by weight
        for name, shape in shapes.items():
            if not name.startswith("layers.") or len(shape) != 2:
                continue
            module = name.removesuffix(".weight")
            name_a, name_b = factor_name(f"{module}.lora_a"), factor_name(f"{module}.lora_b")
            if name_a not in unused or name_b not in unused:
                continue
            a = file.get_tensor(stored[name_a]).astype(np.float32)
            b = file.get_tensor(stored[name_b]).astype(np.float32)
            rank = len(a)
            if (a.shape, b.shape) != ((rank, shape[1]), (shape[0], rank)):
                raise LamerError(
                    f"The adapter in {folder} does not fit {name} of its base model. Set "
                    f"base_model_name_or_path in {CONFIG} to the model that the adapter was "
                    "trained on."
                )
            divisor = rank**0.5 if config.get("use_rslora") else rank
            self.factors[name] = np.float32(config["lora_alpha"] / divisor) * b, a
            unused -= {name_a, name_b}
        if unused:
            raise LamerError(
                f"The adapter in {folder} holds the tensor {min(unused)}, but its base model has "
                f"no LoRA factor of that name. {_MERGE}"
            )
        if not any(b.any() and a.any() for b, a in self.factors.values()):
            raise LamerError(
                f"The adapter in {folder} changes nothing: its LoRA factors are missing or 0, or "
                "its lora_alpha is 0. Save the adapter again, or set model.name to its base model."
            )

    def added(self, name: str, index: Any, weight: np.ndarray) -> np.ndarray:
        """Returns `weight`, the slice `index` of the matrix `name`, with the adapter added."""
        if name not in self.factors:
            return weight
        b, a = self.factors[name]
        slices = np.index_exp[index]
        rows = slices[0]
        columns = slices[1] if len(slices) > 1 else slice(None)
        return weight.astype(np.float32) + b[rows] @ a[:, columns]
