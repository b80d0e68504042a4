"""How fast a device is, and how much memory it has."""

import os
import resource
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

JAX_SHARE = 0.75  # the share of a GPU's memory that JAX takes by default
GPUS_IN_A_HOST = 8


class Card(NamedTuple):
    """The limits of a GPU, from its maker's data sheet."""

    name: str  # JAX's `device_kind`
    memory: int  # bytes
    bandwidth: float  # bytes a second
    flops: float  # a second, in dense bfloat16 products
    link: float  # bytes a second that it can send to the other GPUs of its host


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", 84_942_979_072, 3.35e12, 989e12, 450e9),
    "h200": Card("NVIDIA H200", 141 * 10**9, 4.8e12, 989e12, 450e9),
    "a100": Card("NVIDIA A100-SXM4-80GB", 80 * 10**9, 2.039e12, 312e12, 300e9),
}


class Device(NamedTuple):
    """What the estimates know of one device. A choice depends only on the ratios of its speeds."""

    platform: str
    memory: int  # bytes that a run may use
    bandwidth: float  # bytes a second, from its own memory
    flops: float  # a second
    link: float  # bytes a second, to the other devices
    launch: float  # seconds that a kernel takes at least
    latency: float  # seconds that a collective takes at least
    cache: int = 0  # bytes of activations that need not go through its memory


def find_card(device_kind: str) -> Card | None:
    """Returns the card with exactly that name, or None.

    The whole name must match, because a card's PCIe and NVL versions have other limits.
    """
    for card in CARDS.values():
        if card.name == device_kind:
            return card
    return None


def describe(platform: str, memory: int, dtype: str, kind: str = "") -> Device:
    """Returns a device with that memory. A GPU of unknown `kind` gets the speeds of an H100.

    The figures for a CPU are round ones for a few cores, and those for a TPU are a v5e's.
    """
    if platform == "cpu":
        flops = 1.6e11 if dtype == "float32" else 4.8e11
        return Device(platform, memory, 1e10, flops, 5e9, launch=1e-6, latency=1e-4, cache=2**20)
    if platform == "tpu":
        return Device(platform, memory, 8.19e11, 197e12, link=9e10, launch=1e-6, latency=5e-6)
    card = find_card(kind) or CARDS["h100"]
    return Device(platform, memory, card.bandwidth, card.flops, card.link, 3e-6, latency=1e-5)


def capacity(device: Any) -> int:
    """Returns the bytes that a run may use on a device, whatever is in use at the moment.

    The device may also be one that is only compiled for. CPU devices share their host's memory.
    """
    if device.platform == "cpu":
        return min(psutil.virtual_memory().total, *_process_limits()) // jax.local_device_count()
    if _is_attached(device):
        stats = device.memory_stats() or {}
        if "bytes_limit" in stats:
            return stats["bytes_limit"]
    if device.platform == "tpu":
        return device.device_memory_bytes_limit
    return int(JAX_SHARE * (find_card(device.device_kind) or CARDS["h100"]).memory)


def free_bytes(device: Any) -> float:
    """Returns the bytes that a program could allocate on a device right now."""
    if device.platform == "cpu":
        used = psutil.Process().memory_info()
        container, address_space = _process_limits()
        free = min(
            psutil.virtual_memory().available, container - used.rss, address_space - used.vms
        )
        return free / jax.local_device_count()
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", float("inf")) - stats.get("bytes_in_use", 0)


def _is_attached(device: Any) -> bool:
    """Returns whether this process can run programs on a device, and not only compile for it."""
    return device in jax.local_devices()


def _process_limits() -> tuple[int, int]:
    """Returns this process's limits in bytes: that of its control groups, and `ulimit -v`."""
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    unlimited = 2**63
    return (
        min(_control_group_limits(), default=unlimited),
        unlimited if address_space == resource.RLIM_INFINITY else address_space,
    )


def _control_group_limits(root: Path = Path("/")) -> list[int]:
    """Returns the memory limits, in bytes, of this process's control group and those above it.

    Containers and Slurm set these limits.
    """
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return []
    limits = []
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        # Version 1 of control groups names its controllers, and version 2 does not.
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for level in (Path(group), *Path(group).parents):
            file = root / "sys/fs/cgroup" / controllers / level.relative_to("/") / name
            if os.access(file, os.R_OK) and file.read_text().strip().isdecimal():
                limits.append(int(file.read_text()))
    return limits
