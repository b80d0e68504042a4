"""LoRA in PEFT's files: its names, and reading a folder of them."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from lamer_jax.errors import LamerError
from lamer_jax.model.architecture import Lora, read_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MATRICES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# With any of these, a matrix becomes something else than W + scale B A.
_VARIANTS = ["use_dora", "use_qalora", "use_bdlora", "alpha_pattern", "layer_replication"]
_VARIANTS += ["alora_invocation_tokens", "arrow_config", "fan_in_fan_out"]
# The other ways to begin, such as PiSSA, also change the base model.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_MERGE = "Merge it into its model with PEFT's merge_and_unload(), and give that folder."


def file_name(name: str) -> str:
    """What PEFT calls a factor such as `layers.0.mlp.up_proj.lora_a`."""
    return f"base_model.model.model.{name[:-1]}{name[-1].upper()}.weight"


def describe(lora: Lora, base: str, revision: str | None) -> dict[str, Any]:
    """The content of `CONFIG`."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "lora_dropout": 0.0,
        "target_modules": MATRICES,
        "bias": "none",
        "inference_mode": True,
    }


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG)
    unknown = [key for key in _VARIANTS if config.get(key)]
    unknown += ["peft_type"] * (config.get("peft_type") != "LORA")
    unknown += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_STARTS)
    if unknown:
        raise LamerError(
            f"{folder} holds an adapter that is not plain LoRA: its {unknown[0]} is "
            f"{config.get(unknown[0])}. {_MERGE}"
        )
    if type(config.get("lora_alpha")) not in (int, float) or not np.isfinite(config["lora_alpha"]):
        raise LamerError(f"{folder / CONFIG} has no number for lora_alpha. Copy it again.")
    return config


def largest_rank(folder: Path) -> int:
    """Returns the largest rank of an adapter's factors, as its config gives them."""
    config = read_config(folder)
    ranks: list[Any] = [config.get("r"), *(config.get("rank_pattern") or {}).values()]
    if not all(type(rank) is int and 0 < rank <= 4096 for rank in ranks):
        raise LamerError(f"{folder / CONFIG} has no rank from 1 to 4,096 for r. Copy it again.")
    return max(ranks)


class Adapter:
    """What an adapter adds to each matrix of its base model."""

    def __init__(self, folder: Path, file: Any, shapes: dict[str, tuple[int, ...]]) -> None:
        """`file` is its open safetensors file, and `shapes` are those of the decoder's weights."""
        config, unused = read_config(folder), set(file.keys())
        self.factors: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # scale B, and A
        for name, shape in shapes.items():
            module = re.fullmatch(rf"(.*\.({'|'.join(MATRICES)}))\.weight", name)
            names = {file_name(f"{module[1]}.lora_{x}") for x in "ab"} if module else {""}
            if names <= unused:
                a, b = (file.get_tensor(each).astype(np.float32) for each in sorted(names))
                if (a.shape, b.shape) != ((len(a), shape[1]), (shape[0], len(a))):
                    raise LamerError(
                        f"The adapter in {folder} does not fit {name} of its base model. Name the "
                        f"right one as base_model_name_or_path in {CONFIG}."
                    )
                rank = len(a) ** (0.5 if config.get("use_rslora") else 1)
                self.factors[name] = np.float32(config["lora_alpha"] / rank) * b, a
                unused -= names
        if unused:
            raise LamerError(
                f"The adapter in {folder} has {min(unused)}, which is no LoRA factor of a layer "
                f"of its base model. {_MERGE}"
            )
        if not any(b.any() and a.any() for b, a in self.factors.values()):
            raise LamerError(
                f"The adapter in {folder} changes nothing: it has no factors, they are 0, or "
                "its lora_alpha is. Save it again, or give its base model as model.name."
            )

    def added(self, name: str, index: Any, weight: np.ndarray) -> np.ndarray:
        """`weight` is that slice of the base model's matrix."""
        if name not in self.factors:
            return weight
        (b, a), (rows, columns) = self.factors[name], (*np.index_exp[index], slice(None))[:2]
        return weight.astype(np.float32) + b[rows] @ a[:, columns]
