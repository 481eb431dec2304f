"""FSDP on a mesh of Auto axes: all devices share the rows of a batch, and each weight."""

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from offload_opt._compat import Shape


def of_weight(mesh: Mesh | AbstractMesh, shape: Shape) -> NamedSharding:
    """Splits the last axis over all devices, if it divides. That is never the axis of layers."""
    if shape[-1] % mesh.size:
        return NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec(*[None] * (len(shape) - 1), mesh.axis_names))


def devices(x: jax.Array) -> int:
    """How many share the work on `x`."""
    return max(jax.typeof(x).sharding.mesh.size, 1)


def by_row(x: jax.Array) -> jax.Array:
    """Keeps an activation split by its first axis, so that it is the weights that are gathered."""
    if devices(x) == 1 or x.shape[0] % devices(x):
        return x
    mesh = jax.typeof(x).sharding.mesh
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
