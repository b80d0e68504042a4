"""Describes the machine that a benchmark's figures were measured on."""

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any


def describe_machine(device: Any, *packages: str) -> dict[str, Any]:
    """Returns the device's name, the number of CPU cores and the versions of packages.

    The versions are those of JAX, lamer-jax and any of `packages` that are installed.
    """
    name = device.device_kind
    if device.platform == "cpu":
        name = platform.processor() or platform.machine()
        with contextlib.suppress(OSError, IndexError):
            name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    versions = {}
    for package in ("jax", "lamer-jax", *packages):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {"device": name, "cores": cores, "versions": versions}
