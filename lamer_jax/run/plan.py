"""`lamer plan`: whether a run fits a TPU slice or some GPUs, with neither at hand."""

import importlib.util
import re
import sys
import time
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from lamer_jax.config import Config
from lamer_jax.errors import LamerError, first_line
from lamer_jax.run import memory, mesh
from lamer_jax.run.experiment import Experiment

_GIB = 2**30
_GPU_SHARE = 0.75  # of a GPU's memory, what JAX takes unless it is told otherwise
_MAX_DEVICES = 16_384


def plan(config: Config, topology: str) -> None:
    """Prints the memory of each device, and raises a `LamerError` if the run does not fit."""
    if gpus := re.fullmatch(r"gpu:([1-9]\d{0,3})x([1-9]\d{0,3})GB", topology, re.IGNORECASE):
        count, capacity = int(gpus[1]), int(gpus[2]) * _GIB * _GPU_SHARE
        experiment = Experiment(config, mesh.Imagined(count, "gpu"), shape_only=True)
    else:
        devices = tpu_devices(topology)
        count, capacity = len(devices), devices[0].device_memory_bytes_limit
        experiment = Experiment(config, devices, shape_only=True)
    print(
        f"{config.model.name} on {mesh.describe(experiment.hardware, count)}: "
        f"{experiment.training.train.trials} trials a batch, contexts of up to "
        f"{experiment.dialogue.max_context} tokens, {experiment.dtype}.\n"
        f"Each device has {capacity / _GIB:.2f} GiB"
        + (f", the {_GPU_SHARE:.0%} that JAX takes by default." if gpus else "."),
        flush=True,
    )
    estimate = memory.estimate(experiment)
    faults: list[str] = []
    state = estimate["update"]["weights"] + estimate["update"]["optimizer"]
    for stage, parts in estimate.items():
        need: float = sum(parts.values())
        listed = ", ".join(f"{name} {size / _GIB:.2f}" for name, size in parts.items())
        print(f"{stage:8}estimated {need / _GIB:6.2f} GiB: {listed}", flush=True)
        if not gpus and state <= capacity and not faults:
            need = _compiled_bytes(experiment, stage, parts["optimizer"])
        faults += [stage] * (need > capacity)
    if faults and state + estimate["update"]["gradients"] > capacity:
        faults = ["weights"]  # No smaller batch would help.
    if faults:
        mends = (f"No room for the {stage}. {memory.advice(config, stage)}" for stage in faults)
        raise LamerError(f"The run does not fit {topology}. {' '.join(mends)}")
    print("By this estimate the run fits." if gpus else "The run fits.")


def tpu_devices(topology: str) -> list[Any]:
    """Devices to compile for. The command line has set the variables that libtpu needs."""
    match = re.fullmatch(r"\w+:(\d{1,3}(x\d{1,3}){1,2})", topology)
    usage = "Write it like v5e:4x4, v6e:2x4, v5p:2x2x1 or gpu:8x80GB."
    if not match or topology.startswith("gpu"):
        raise LamerError(f"--topology={topology} is not a topology. {usage}")
    chips = [*map(int, match[1].split("x")), 1][:3]
    if not 0 < np.prod(chips) <= _MAX_DEVICES:
        raise LamerError(f"--topology={topology} must have 1 to {_MAX_DEVICES:,} chips. {usage}")
    if importlib.util.find_spec("libtpu") is None:
        raise LamerError(
            'The TPU compiler is missing. In a clone, run `pip install ".[tpu]"`, best in an '
            "environment of its own."
        )
    # By default a host has 2x2 chips, which a smaller slice cannot fill.
    small = {"chips_per_host_bounds": chips} if np.prod(chips) < 4 else {}
    try:
        return topologies.get_topology_desc(topology, "tpu", **small).devices
    except jax.errors.JaxRuntimeError as error:
        raise LamerError(
            f"The TPU compiler does not know {topology} ({first_line(error)}). {usage}"
        ) from error


def _compiled_bytes(experiment: Experiment, stage: str, optimizer: int) -> float:
    """The most that a device holds during a stage, according to the compiler."""
    start, need = time.perf_counter(), 0
    print(f"Compiling the {stage}, which can take minutes.", file=sys.stderr)
    for traced in experiment.traced(stage):
        try:
            used = traced.lower().compile().memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            if not memory.exhausted(error):
                raise
            print(f"{stage:8}refused by the compiler: {first_line(error)}")
            return np.inf
        held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
        # The rollout is not given the optimizer's state, which is on the device all the same.
        held += optimizer * (stage == "rollout")
        need = max(need, held + used.temp_size_in_bytes + used.generated_code_size_in_bytes)
    seconds = time.perf_counter() - start
    print(f"{stage:8}compiled  {need / _GIB:6.2f} GiB, in {seconds:.0f} s", flush=True)
    return need
