"""Devices that are not here, for the TPU's and the GPU's compiler to compile for."""

import contextlib
import importlib.util
import math
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from lamer_jax.errors import LamerError, first_line
from lamer_jax.sizing.devices import CARDS, GPUS_IN_A_HOST

USAGE = "Write it like h100:8, v5e:4x4, v5p:2x2x1 or gpu:8x80GB."
_MAX_DEVICES = 16_384
_CUDA = (
    'In a clone of lamer-jax, run `pip install ".[cuda13]"` with Python 3.12. The compiler needs '
    "no GPU."
)
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": CARDS["h100"].memory,
    "memory_bandwidth": int(CARDS["h100"].bandwidth),
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "compile_time_toolkit_version": '"13.0.0"',
    "dnn_version": '"9.10.0"',
    "cub_version": '"3.1.2"',
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
}


def gpu_devices(topology: str) -> list[Any]:
    """Returns GPUs to compile for, given a topology such as `h100:8`."""
    match = re.fullmatch(r"h100:([1-9]\d{0,3})", topology, re.IGNORECASE)
    count = int(match[1]) if match else 0
    if not count or count % min(count, GPUS_IN_A_HOST):
        raise LamerError(f"--topology={topology} must have 1 to 8 cards, or hosts of 8. {USAGE}")
    if not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)):
        raise LamerError(
            f"The GPU compiler is missing. {_CUDA} Or get an estimate, with "
            f"--topology=gpu:{count}x80GB."
        )
    fields = " ".join(f"{name}: {value}" for name, value in _H100.items())
    card = (
        f'gpu_device_info {{{fields}}} platform_name: "CUDA" '
        f'dnn_version_info {{major: 9 minor: 10}} device_description_str: "{CARDS["h100"].name}"'
    )
    hosts = math.ceil(count / GPUS_IN_A_HOST)
    shape = f"1x{hosts}x{min(count, GPUS_IN_A_HOST)}"
    try:
        return topologies.get_topology_desc(
            platform="cuda", target_config=card, topology=shape
        ).devices
    except (RuntimeError, NotImplementedError) as error:
        raise LamerError(
            f"The GPU compiler does not start ({first_line(error)}). {_CUDA}"
        ) from error


@contextlib.contextmanager
def as_on_an_h100() -> Iterator[None]:
    """Makes JAX trace cuDNN's attention for an H100. It would ask the card that is attached."""
    check = "jax._src.cudnn.fused_attention_stablehlo.check_compute_capability"
    with mock.patch(check, lambda needed: float(needed) <= 9.0):
        yield


def tpu_devices(topology: str) -> list[Any]:
    """Returns TPU chips to compile for, given a topology such as `v5e:4x4`.

    The command line has set the variables that libtpu needs.
    """
    match = re.fullmatch(r"\w+:(\d{1,3}(x\d{1,3}){1,2})", topology)
    if not match or topology.startswith("gpu"):
        raise LamerError(f"--topology={topology} is not a topology. {USAGE}")
    chips = [int(size) for size in match[1].split("x")]
    if len(chips) == 2:
        chips.append(1)
    if not 0 < np.prod(chips) <= _MAX_DEVICES:
        raise LamerError(f"--topology={topology} must have 1 to {_MAX_DEVICES:,} chips. {USAGE}")
    if importlib.util.find_spec("libtpu") is None:
        raise LamerError(
            'The TPU compiler is missing. In a clone of lamer-jax, run `pip install ".[tpu]"`, '
            "preferably in a separate virtual environment."
        )
    # By default a host has 2x2 chips, which a smaller slice cannot fill.
    small = {"chips_per_host_bounds": chips} if np.prod(chips) < 4 else {}
    try:
        return topologies.get_topology_desc(topology, "tpu", **small).devices
    except jax.errors.JaxRuntimeError as error:
        raise LamerError(
            f"The TPU compiler does not know {topology} ({first_line(error)}). {USAGE}"
        ) from error
