"""Chooses the attention kernels that a device can run for a model."""

from typing import Any

from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import Kernel, Kernels

_AMPERE = 8


def choose_kernels(
    device: Any, arch: Architecture, dtype: str, wanted: str = "auto", in_update: str = "auto"
) -> Kernels:
    """`wanted` is `model.attention`, and `in_update` is `train.attention`."""
    platform, reason = device.platform, ""
    generation = _nvidia_generation(device) if platform == "gpu" else None
    cache: Kernel = "blockwise"
    fused: Kernel = "pallas"
    if platform == "gpu":
        reason = _against_cudnn(generation, arch.head_size, dtype)
        cache = fused = "plain" if reason else "cudnn"
    elif platform == "tpu":
        reason = _against_pages(arch.head_size, dtype)
        cache = "blockwise" if reason else "pallas"
    update: Kernel = "blockwise" if platform == "cpu" else fused
    if wanted != "auto":
        cache = update = "plain" if wanted == "plain" else "blockwise"
        reason = f"model.attention is {wanted}"
    if in_update != "auto":
        update = fused if in_update == "fused" else "blockwise"
    old = generation is not None and generation < _AMPERE
    return Kernels(platform, cache, update, reason, float32=old and "plain" in (cache, update))


def _nvidia_generation(device: Any) -> int | None:
    major, dot, _ = str(getattr(device, "compute_capability", "")).partition(".")
    return int(major) if dot and major.isdigit() else None  # AMD's are like gfx942.


def _against_cudnn(generation: int | None, head_size: int, dtype: str) -> str:
    if generation is None:
        return "cuDNN needs an NVIDIA card"
    if generation < _AMPERE:
        return "cuDNN needs an Ampere card or a later one"
    if dtype != "bfloat16":
        return f"cuDNN takes no {dtype}"
    if head_size % 8 or head_size > 128:
        return f"cuDNN needs a head size that is a multiple of 8, up to 128, and not {head_size}"
    return ""


def _against_pages(head_size: int, dtype: str) -> str:
    if dtype != "bfloat16":
        return f"the paged kernel would round {dtype} to bfloat16"
    if head_size % 128:
        return f"the paged kernel needs a head size that is a multiple of 128, and not {head_size}"
    return ""
