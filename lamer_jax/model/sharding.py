"""Which device holds what, and the collectives that follow from it.

The rollout and the gradient run under `shard_map`, so they see one device's shards. A weight knows
its whole shape, and so whether it is a shard. Elsewhere these functions do nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx

from lamer_jax.model.attention import Kernels

T = TypeVar("T")

DATA = "data"
FSDP = "fsdp"
TENSOR = "tensor"
MESH_AXES = (DATA, FSDP, TENSOR)

# From an array's logical axis to the mesh axes that cut it. All other axes are whole.
TABLE: dict[str, tuple[str, ...]] = {
    "trials": (DATA, FSDP),  # games, lanes of the KV cache, `Trials`, and the update's microbatches
    "embed": (FSDP,),
    "heads": (TENSOR,),
    "kv_heads": (TENSOR,),  # in the weights and in the KV cache
    "mlp": (TENSOR,),
    "vocab": (TENSOR,),
}


@dataclasses.dataclass(frozen=True)
class Hardware:
    """The devices that programs are compiled for."""

    mesh: Any  # a `Mesh` or an `AbstractMesh` with MESH_AXES
    kernels: Kernels

    @property
    def platform(self) -> str:
        """The kind of device: "cpu", "gpu" or "tpu"."""
        return self.kernels.platform

    @property
    def replicas(self) -> int:
        """How many groups of devices there are, each of which runs the model on its own tokens."""
        return math.prod(self.mesh.shape[axis] for axis in TABLE["trials"])

    @property
    def everywhere(self) -> jax.NamedSharding:
        """The sharding that gives every device a whole copy."""
        return jax.NamedSharding(self.mesh, jax.P())

    def by_task(self, tasks: int) -> jax.NamedSharding:
        """Returns the sharding of `Trials` with that many tasks.

        Trials stay where they were played, unless replicas have shared a task.
        """
        if tasks % self.replicas:
            return self.everywhere
        return jax.NamedSharding(self.mesh, jax.P(TABLE["trials"]))

    def specs(self, tree: Any) -> Any:
        """Returns a `PartitionSpec` for each leaf. Only weights are cut, as `TABLE` says."""

        def spec(node: Any) -> Any:
            if not _is_weight(node):
                return jax.P()
            cuts = [axes or None for axes in _cutting_axes(node, self.mesh.shape)]
            # Stacked layers have one more axis in front, which is whole.
            return jax.tree.map(lambda x: jax.P(*[None] * (x.ndim - len(cuts)), *cuts), node)

        return jax.tree.map(spec, tree, is_leaf=_is_weight)

    def shardings(self, tree: Any) -> Any:
        """Returns a `NamedSharding` for each leaf, as `specs` describes it."""
        return jax.tree.map(lambda spec: jax.NamedSharding(self.mesh, spec), self.specs(tree))

    def placed(self, tree: T) -> T:
        """Returns the shapes of `tree`, each with its sharding."""
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            tree,
            self.shardings(tree),
        )

    def on_each(self, function: Callable, in_specs: Any, out_specs: Any) -> Callable:
        """Returns a function that runs `function` on every device's shards."""
        # Unchecked, the transpose of a sum over devices is that sum again. `total_gradient`
        # relies on this.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )


def pieces(axis: str) -> int:
    """Returns the number of parts into which a logical axis is cut."""
    return math.prod(_mesh_sizes()[name] for name in _with_several_devices(TABLE[axis]))


def replica() -> jax.Array | int:
    """Returns the index of this device's replica."""
    axes = _with_several_devices(TABLE["trials"])
    return jax.lax.axis_index(axes) if axes else 0


def leads_replica() -> jax.Array | bool:
    """Returns whether this device is the first of its replica."""
    return jax.lax.axis_index(TENSOR) == 0 if _with_several_devices((TENSOR,)) else True


def from_leader(array: jax.Array) -> jax.Array:
    """Gives a replica's devices what its first one holds. The others must hold zeros."""
    return jax.lax.psum(array, _with_several_devices((TENSOR,)))


def map_weights(function: Callable[[nnx.Param], Any], tree: T) -> T:
    """Replaces the array of each weight by what `function` makes of the weight."""

    def replace(weight: nnx.Param) -> Any:
        return jax.tree.map(lambda _: function(weight), weight)

    return jax.tree.map(replace, tree, is_leaf=_is_weight)


def gather(weight: nnx.Param, dtype: Any = None) -> jax.Array:
    """Returns the weight in `dtype`, with its FSDP shards joined. The tensor axis stays cut."""
    array = weight[...]
    for dim, axis in enumerate(weight.logical_axes):
        if TABLE.get(axis) == (FSDP,) and is_cut(weight, dim):
            return _join(array, dim, dtype or array.dtype)
    return array.astype(dtype or array.dtype)


def is_cut(weight: nnx.Param, dim: int) -> bool:
    """Returns whether this device holds only a part of the weight's axis `dim`."""
    return weight[...].shape[dim] < weight.whole_shape[dim]


def total(tree: T) -> T:
    """Sums each array of `tree` over all devices."""
    return jax.lax.psum(tree, _with_several_devices(MESH_AXES))


def total_of_replicas(array: jax.Array) -> jax.Array:
    """Sums an array over the replicas. The devices of one replica must hold the same values."""
    return jax.lax.psum(array, _with_several_devices(TABLE["trials"]))


def total_gradient(grads: T) -> T:
    """Finishes the gradient of the sum of all devices' losses.

    Each device has differentiated with respect to its own copy of a weight, so the copies'
    gradients add up. Along an axis that cuts the weight there are no copies.
    """

    def sum_over_copies(grad: nnx.Param) -> jax.Array:
        cut = {axis for axes in _cutting_axes(grad, _mesh_sizes()) for axis in axes}
        copied = tuple(axis for axis in _with_several_devices(MESH_AXES) if axis not in cut)
        return jax.lax.psum(grad[...], copied)

    return map_weights(sum_over_copies, grads)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _join(shard: jax.Array, dim: int, dtype: Any) -> jax.Array:
    """Joins a weight's FSDP shards along `dim`.

    Weights travel in the compute dtype, and gradients are summed in the weights' own dtype.
    """
    return jax.lax.all_gather(shard.astype(dtype), FSDP, axis=dim, tiled=True)


def _join_forward(shard: jax.Array, dim: int, dtype: Any) -> tuple[jax.Array, jax.Array]:
    return _join(shard, dim, dtype), shard


def _join_backward(dim: int, _: Any, shard: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    return (
        jax.lax.psum_scatter(grad.astype(shard.dtype), FSDP, scatter_dimension=dim, tiled=True),
    )


_join.defvjp(_join_forward, _join_backward)


def _is_weight(node: Any) -> bool:
    return isinstance(node, nnx.Param)


def _cutting_axes(weight: nnx.Param, sizes: Any) -> list[tuple[str, ...]]:
    """Returns the mesh axes that cut each of a weight's axes.

    An axis that does not divide evenly, such as an odd vocabulary, stays whole.
    """
    cuts = []
    for axis, length in zip(weight.logical_axes, weight.whole_shape, strict=True):
        candidates = [name for name in TABLE.get(axis, ()) if sizes.get(name, 1) > 1]
        cuts.append(tuple(name for name in candidates if length % sizes[name] == 0))
    return cuts


def _mesh_sizes() -> dict[str, int]:
    """Returns the size of each mesh axis of the `shard_map` that is being traced."""
    mesh = jax.sharding.get_abstract_mesh()
    return {axis: mesh.shape[axis] for axis in mesh.manual_axes}


def _with_several_devices(axes: tuple[str, ...]) -> tuple[str, ...]:
    """Returns those of the mesh `axes` that have more than one device."""
    return tuple(axis for axis in axes if _mesh_sizes().get(axis, 1) > 1)
