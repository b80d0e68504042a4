"""Prepares a process on NVIDIA GPUs, before JAX starts."""

import ctypes
import functools
import glob
import importlib.util
import os
import re
from pathlib import Path

from lamer_jax.errors import LamerError


@functools.cache
def preload_nvrtc_builtins() -> None:
    """Loads the library of NVRTC's built-in functions from NVIDIA's wheels, if it is there.

    cuDNN compiles its attention kernels with NVRTC. NVRTC 13.0 opens that library by its bare name,
    and so does not find the copy beside itself unless that has been loaded already.
    """
    package = importlib.util.find_spec("nvidia")
    if package is None:
        return
    for folder in package.submodule_search_locations or []:
        for library in Path(folder).glob("*/lib/libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(library))


def gpus_of_slurm_task() -> list[int] | None:
    """Returns the numbers of this task's GPUs, or None if JAX is to choose.

    By itself JAX takes one GPU for each task, however many the node has. Here the tasks of a node
    share its GPUs evenly, unless Slurm has bound each task to GPUs of its own.
    """
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = len(listed.split(",") if listed else glob.glob("/dev/nvidia[0-9]*"))
    if "JAX_LOCAL_DEVICE_IDS" in os.environ or not visible:
        return None
    tasks = _tasks_on_this_node()
    on_node = int(os.environ.get("SLURM_GPUS_ON_NODE", visible))
    gpus_per_task = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    if visible == 1 or visible < on_node or gpus_per_task == str(visible):
        return list(range(visible))
    if visible % tasks:
        raise LamerError(
            f"This node has {tasks} Slurm tasks for {visible} GPUs, which do not divide evenly. "
            f"Set --ntasks-per-node to 1 or {visible}, or choose GPUs with JAX_LOCAL_DEVICE_IDS."
        )
    share = visible // tasks
    rank = int(os.environ["SLURM_LOCALID"])
    return list(range(rank * share, (rank + 1) * share))


def _tasks_on_this_node() -> int:
    """Returns this node's number of tasks, from Slurm's list in a form such as `2(x3),1`."""
    counts = []
    listed = os.environ["SLURM_STEP_TASKS_PER_NODE"]
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        counts += [int(tasks)] * int(nodes or 1)
    return counts[int(os.environ["SLURM_NODEID"])]
