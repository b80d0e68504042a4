"""Chooses how the devices share the work, and refuses a mesh that does not divide it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils

from lamer_jax.config import MeshConfig
from lamer_jax.errors import LamerError
from lamer_jax.model.attention import Kernels
from lamer_jax.model.decoder import Decoder
from lamer_jax.model.sharding import MESH_AXES, Hardware

# Cutting costs communication, so what is smaller than this on a device is not cut further.
_SMALL = 2.5 * 2**30
_AUTO = (jax.sharding.AxisType.Auto,) * len(MESH_AXES)
_ONE_HOST = 8  # the most imagined devices that are taken to belong to one process


@dataclasses.dataclass(frozen=True)
class Imagined:
    """Devices that a program can be lowered for, though they are not here."""

    number: int
    platform: str
    compute_capability: str = "9.0"  # of a GPU


class _Shape(NamedTuple):
    data: int
    fsdp: int
    tensor: int

    def __str__(self) -> str:
        return " ".join(f"--config.mesh.{axis}={n}" for axis, n in self._asdict().items())


def arrange(
    config: MeshConfig,
    trials: int,
    model: Decoder,
    devices: Sequence[Any] | Imagined,
    kernels: Kernels,
) -> Hardware:
    """Fills in what `config` leaves open, for a batch of `trials`. `model` gives shapes only."""
    if isinstance(devices, Imagined):
        shape = _choose(config, trials, model, devices.number, fewer=devices.number <= _ONE_HOST)
        return Hardware(jax.sharding.AbstractMesh(tuple(shape), MESH_AXES, _AUTO), kernels)
    # Every process has to take part, so only a single one can leave devices idle.
    shape = _choose(
        config, trials, model, len(devices), len({d.process_index for d in devices}) == 1
    )
    used = devices[: math.prod(shape)]
    if len(used) == len(devices):  # Puts the tensor axis on a TPU's closest links.
        grid = mesh_utils.create_device_mesh(shape, used, allow_split_physical_axes=True)
    else:
        grid = np.reshape(used, shape)
    return Hardware(jax.sharding.Mesh(grid, MESH_AXES, _AUTO), kernels)


def describe(hardware: Hardware, available: int) -> str:
    mesh = hardware.mesh
    count = mesh.size if mesh.size == available else f"{mesh.size} of {available}"
    axes = ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
    return f"{count} {hardware.platform} devices ({axes})" if available > 1 else hardware.platform


def _choose(config: MeshConfig, trials: int, model: Decoder, count: int, fewer: bool) -> _Shape:
    given = {axis: size for axis, size in config.model_dump().items() if size}
    weights, trained = (sum(w.size for w in jax.tree.leaves(m)) for m in (model, model.trained()))
    copy_bytes = weights * jax.numpy.dtype(model.dtype).itemsize
    state_bytes = trained * 16  # the weight, its gradient and Adam's two moments

    def preference(shape: _Shape) -> tuple:
        """FSDP leaves the copy for sampling whole, so only the tensor axis makes that small."""
        fsdp = -shape.fsdp if state_bytes / shape.tensor > _SMALL else shape.fsdp
        return max(copy_bytes / shape.tensor, _SMALL), shape.tensor, fsdp

    def working(devices: int) -> list[_Shape]:
        return sorted((s for s in _shapes(devices) if not _fault(s, trials, model)), key=preference)

    def agrees(shape: _Shape) -> bool:
        return given.items() <= shape._asdict().items()

    most = next(n for n in range(count, 0, -1) if working(n)) if fewer else count
    wanted = count if given else most
    if fewer and len(given) == len(MESH_AXES):
        wanted = min(count, math.prod(given.values()))
    if fitting := list(filter(agrees, working(wanted))):
        return fitting[0]

    if not given:
        raise LamerError(
            f"No mesh of {count} devices divides both the model and the batch of {trials} trials. "
            f"Make train.tasks x train.trials_per_task a multiple of {count}."
        )
    asked = ", ".join(f"mesh.{axis} is {size}" for axis, size in given.items())
    if nearest := sorted(filter(agrees, _shapes(wanted)), key=preference):
        fault = _fault(nearest[0], trials, model)
    else:
        fault = f"data x fsdp x tensor must be {count}, the number of devices"
    if options := working(most)[:3]:
        mend = f"Leave mesh unset, or use {'; or '.join(map(str, options))}"
    else:
        mend = f"Make train.tasks x train.trials_per_task a multiple of {count}"
    raise LamerError(f"{asked}, but {fault}. {mend}.")


def _shapes(count: int) -> list[_Shape]:
    divisors = [n for n in range(1, count + 1) if count % n == 0]
    pairs = [(fsdp, tensor) for fsdp in divisors for tensor in divisors]
    return [_Shape(count // (f * t), f, t) for f, t in pairs if count % (f * t) == 0]


def _fault(shape: _Shape, trials: int, model: Decoder) -> str | None:
    arch = model.arch
    for name, size, whole, what in (
        ("tensor", shape.tensor, arch.kv_heads, f"the model's {arch.kv_heads} key-value heads"),
        ("tensor", shape.tensor, arch.mlp, f"the model's MLP size, {arch.mlp}"),
        ("fsdp", shape.fsdp, arch.width, f"the model's width, {arch.width}"),
        ("data x fsdp", shape.data * shape.fsdp, trials, f"the batch of {trials} trials"),
    ):
        if whole % size:
            return f"{name} ({size}) does not divide {what}"
    return None
