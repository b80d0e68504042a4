"""Places a model on devices: its dtype, kernels and mesh, and the shapes of its training state."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from lamer_jax.algorithm import jobs
from lamer_jax.algorithm.models import ModelSource
from lamer_jax.config import Config
from lamer_jax.distributed import mesh
from lamer_jax.learn.optimizer import Optimizer
from lamer_jax.learn.update import TrainState
from lamer_jax.model import kernel_check
from lamer_jax.model.architecture import Architecture
from lamer_jax.model.kernel_choice import choose_kernels
from lamer_jax.model.sharding import Hardware
from lamer_jax.model.weights import abstract_decoder
from lamer_jax.sizing.choice import Sizes
from lamer_jax.sizing.job import Job
from lamer_jax.text.dialogue import Dialogue

Devices = Sequence[Any] | mesh.Imagined


@dataclasses.dataclass(frozen=True)
class PlacedModel:
    """All that a run's environments have in common. It holds no weights."""

    source: ModelSource
    dtype: str  # of the computation
    hardware: Hardware
    shapes: TrainState  # each with its sharding
    job: Callable[..., Job]  # completes the description for `sizing`, given batches and a mesh

    @property
    def arch(self) -> Architecture:
        """The shape of the decoder."""
        return self.source.arch

    def sizes(self, config: Config, dialogue: Dialogue, shape: mesh.Shape | None = None) -> Sizes:
        """Returns the sizes of one environment, on this mesh or on one of another `shape`."""
        return _sizes(self.job, config, dialogue, shape or mesh.Shape(**self.hardware.mesh.shape))


def place(
    config: Config,
    source: ModelSource,
    dialogue: Dialogue,
    optimizer: Optimizer,
    devices: Devices,
    memory: int | None,
    shape_only: bool,
    layers: int | None,
) -> PlacedModel:
    """Places the model on the mesh that is fastest for the environment of `config` and `dialogue`.

    The last four arguments are those of `assemble`.
    """
    device = devices if isinstance(devices, mesh.Imagined) else devices[0]
    dtype: str = config.model.dtype
    if dtype == "auto":
        dtype = "float32" if device.platform == "cpu" else "bfloat16"
    if dtype != "float32":
        source = source.with_adapter_apart()
    kernels = choose_kernels(device, source.arch, dtype, config.model.attention)
    if not shape_only:
        kernels = kernel_check.checked(kernels, source.arch, dtype)

    start = functools.partial(
        TrainState.start, keep_reference=config.loss.kl_weight > 0, optimizer=optimizer
    )
    shapes = jax.eval_shape(start, abstract_decoder(source.arch, dtype))
    described = jobs.device(device, memory, dtype)
    job = functools.partial(
        Job, source.arch, dtype, jobs.weights(shapes), device=described, kernels=kernels
    )

    def cost(shape: mesh.Shape) -> tuple[float, float]:
        return _sizes(job, config, dialogue, shape).cost()

    trials = config.for_training().train.trials
    hardware = mesh.arrange(config.mesh, trials, source.arch, devices, kernels, cost)
    if layers is not None and layers < source.arch.layers:
        source = dataclasses.replace(source, arch=source.arch.shortened(layers))
        shapes = jax.eval_shape(start, abstract_decoder(source.arch, dtype))
    return PlacedModel(source, dtype, hardware, shapes.placed(hardware), job)


def _sizes(job: Callable[..., Job], config: Config, dialogue: Dialogue, shape: mesh.Shape) -> Sizes:
    described = job(
        lengths=jobs.lengths(config.for_training(), dialogue),
        batches=jobs.batches(config, shape.data * shape.fsdp),
        **shape._asdict(),
    )
    return Sizes(described, config.rollout, config.train)
