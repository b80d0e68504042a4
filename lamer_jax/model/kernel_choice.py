"""Chooses the attention kernels that a device can run for a model."""

from typing import Any

from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import Kernel, Kernels

_AMPERE = 8
_HOPPER = 9


def choose_kernels(device: Any, arch: Architecture, dtype: str, wanted: str = "auto") -> Kernels:
    """Returns the kernels for the rollout and the update. `wanted` is `model.attention`."""
    platform = device.platform
    reason = ""
    generation = _nvidia_generation(device) if platform == "gpu" else None
    cache: Kernel = "blockwise"
    fused: Kernel = "pallas"
    if platform == "gpu":
        reason = _why_not_cudnn(generation, arch.head_size, dtype)
        cache = fused = "plain" if reason else "cudnn"
    elif platform == "tpu":
        reason = _why_not_paged(arch.head_size, dtype)
        cache = "blockwise" if reason else "pallas"
    update: Kernel = "blockwise" if platform == "cpu" else fused
    if wanted == "blockwise_update":
        update = "blockwise"
    elif wanted != "auto":
        cache = update = "plain" if wanted == "plain" else "blockwise"
        reason = f"model.attention is {wanted}"
    before_ampere = generation is not None and generation < _AMPERE
    float32 = before_ampere and "plain" in (cache, update)
    return Kernels(platform, cache, update, reason, float32=float32)


def _nvidia_generation(device: Any) -> int | None:
    """Returns the major compute capability, or None if the card is not NVIDIA's."""
    major, dot, _ = str(getattr(device, "compute_capability", "")).partition(".")
    return int(major) if dot and major.isdigit() else None  # AMD's are like gfx942.


def _why_not_cudnn(generation: int | None, head_size: int, dtype: str) -> str:
    """Returns the reason why cuDNN cannot be used, or an empty string if it can."""
    if generation is None:
        return "cuDNN needs an NVIDIA card"
    if generation < _AMPERE:
        return "cuDNN needs an Ampere card or a later one"
    if dtype != "bfloat16":
        return f"cuDNN takes no {dtype}"
    # JAX also allows 256 on later cards. Whether cuDNN has a backward pass for it there depends on
    # the card and the version.
    largest = 256 if generation == _HOPPER else 128
    if head_size % 8 or head_size > largest:
        return (
            f"cuDNN needs a head size that is a multiple of 8, up to {largest} on this card, and "
            f"not {head_size}"
        )
    return ""


def _why_not_paged(head_size: int, dtype: str) -> str:
    """Returns the reason why the TPU's paged kernel cannot be used, or an empty string."""
    if dtype != "bfloat16":
        return f"the paged kernel would round {dtype} to bfloat16"
    if head_size % 128:
        return f"the paged kernel needs a head size that is a multiple of 128, and not {head_size}"
    return ""
