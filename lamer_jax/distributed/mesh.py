"""Chooses how the devices share the work, and refuses a mesh that does not divide it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils

from lamer_jax.config import MeshConfig
from lamer_jax.errors import LamerError
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.attention import Kernels
from lamer_jax.model.sharding import MESH_AXES, Hardware

_AUTO = (jax.sharding.AxisType.Auto,) * len(MESH_AXES)
_ONE_HOST = 8  # the most imagined devices that are taken to belong to one process


@dataclasses.dataclass(frozen=True)
class Imagined:
    """Devices that a program can be lowered for, although this machine does not have them."""

    number: int
    platform: str
    memory: int = 60 * 2**30  # the bytes that a run may use on each
    compute_capability: str = "9.0"  # of a GPU


class Shape(NamedTuple):
    """The size of each axis of a mesh."""

    data: int
    fsdp: int
    tensor: int

    def __str__(self) -> str:
        return " ".join(f"--config.mesh.{axis}={n}" for axis, n in self._asdict().items())


def arrange(
    config: MeshConfig,
    trials: int,
    arch: Architecture,
    devices: Sequence[Any] | Imagined,
    kernels: Kernels,
    cost: Callable[[Shape], Any],
) -> Hardware:
    """Returns the hardware to run a batch of `trials` on: a mesh of `devices`, and `kernels`.

    The axes that `config` leaves unset get the sizes of least `cost`.
    """
    if isinstance(devices, Imagined):
        shape = _choose(config, trials, arch, devices.number, devices.number <= _ONE_HOST, cost)
        return Hardware(jax.sharding.AbstractMesh(tuple(shape), MESH_AXES, _AUTO), kernels)
    # Every process has to take part, so only a single one can leave devices idle.
    one_process = len({d.process_index for d in devices}) == 1
    shape = _choose(config, trials, arch, len(devices), one_process, cost)
    used = devices[: math.prod(shape)]
    if len(used) == len(devices):  # Puts the tensor axis on a TPU's closest links.
        grid = mesh_utils.create_device_mesh(shape, used, allow_split_physical_axes=True)
    else:
        grid = np.reshape(used, shape)
    return Hardware(jax.sharding.Mesh(grid, MESH_AXES, _AUTO), kernels)


def describe(hardware: Hardware, available: int) -> str:
    """Returns the devices in words, such as "2 of 4 gpu devices (data 2, fsdp 1, tensor 1)".

    If only one device is `available`, the result is the platform's name.
    """
    mesh = hardware.mesh
    count = mesh.size if mesh.size == available else f"{mesh.size} of {available}"
    axes = ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
    return f"{count} {hardware.platform} devices ({axes})" if available > 1 else hardware.platform


def working_shapes(devices: int, trials: int, arch: Architecture) -> list[Shape]:
    """Returns the meshes of that many devices that divide both the model and the batch."""
    return [shape for shape in _shapes(devices) if not _why_unfit(shape, trials, arch)]


def _choose(
    config: MeshConfig,
    trials: int,
    arch: Architecture,
    count: int,
    may_idle: bool,
    cost: Callable[[Shape], Any],
) -> Shape:
    """Returns the mesh of least `cost` that agrees with `config` and divides the work.

    With `may_idle`, the mesh may leave some of the `count` devices idle. If there is no such mesh,
    the error says why, and suggests meshes that work.
    """
    given = {axis: size for axis, size in config.model_dump().items() if size}

    def working(devices: int) -> list[Shape]:
        return working_shapes(devices, trials, arch)

    def agrees(shape: Shape) -> bool:
        return given.items() <= shape._asdict().items()

    max_usable = count
    if may_idle:
        while not working(max_usable):  # One device always works.
            max_usable -= 1
    wanted = count if given else max_usable
    if may_idle and len(given) == len(MESH_AXES):
        wanted = min(count, math.prod(given.values()))
    fitting = list(filter(agrees, working(wanted)))
    if fitting:
        return fitting[0] if len(fitting) == 1 else min(fitting, key=cost)

    if not given:
        raise LamerError(
            f"No mesh of {count} devices can evenly split both the model and the batch of {trials} "
            f"trials. Make train.tasks x train.trials_per_task a multiple of {count}."
        )
    asked = ", ".join(f"mesh.{axis} is {size}" for axis, size in given.items())
    nearest = sorted(filter(agrees, _shapes(wanted)), key=lambda shape: shape.tensor)
    if nearest:
        cause = _why_unfit(nearest[0], trials, arch)
    else:
        cause = f"data x fsdp x tensor must be {count}, the number of devices"
    options = sorted(working(max_usable), key=cost)[:3]
    if options:
        fix = f"Leave mesh unset, or use {'; or '.join(map(str, options))}"
    else:
        fix = f"Make train.tasks x train.trials_per_task a multiple of {count}"
    raise LamerError(f"{asked}, but {cause}. {fix}.")


def _shapes(count: int) -> list[Shape]:
    """Returns every mesh of exactly `count` devices."""
    divisors = [n for n in range(1, count + 1) if count % n == 0]
    shapes = []
    for fsdp in divisors:
        for tensor in divisors:
            data, remainder = divmod(count, fsdp * tensor)
            if remainder == 0:
                shapes.append(Shape(data, fsdp, tensor))
    return shapes


def _why_unfit(shape: Shape, trials: int, arch: Architecture) -> str | None:
    """Returns which axis of `shape` fails to divide the model or the batch, or None if all do."""
    key_heads = arch.linear.key_heads if arch.linear else 0
    for name, size, whole, what in (
        ("tensor", shape.tensor, arch.kv_heads, f"the model's {arch.kv_heads} key-value heads"),
        ("tensor", shape.tensor, key_heads, f"the {key_heads} key heads of linear attention"),
        ("tensor", shape.tensor, arch.mlp, f"the model's MLP size, {arch.mlp}"),
        ("fsdp", shape.fsdp, arch.width, f"the model's width, {arch.width}"),
        ("data x fsdp", shape.data * shape.fsdp, trials, f"the batch of {trials} trials"),
    ):
        if whole % size:
            return f"{name} ({size}) does not divide {what}"
    return None
