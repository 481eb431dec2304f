"""State that is sharded differently from its parameter, as in ZeRO-1."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from offload_opt._compat import DEVICE_KIND, Array
from offload_opt._flat import Flat, Path, PyTree, label
from offload_opt._state import owners
from offload_opt._state.options import Options


@dataclasses.dataclass(frozen=True)
class Overrides:
    """What `state_sharding` asks for."""

    of_state: list[NamedSharding | None]
    of_params: dict[Path, NamedSharding]
    """How to shard a parameter and its gradient while they meet that state."""

    @classmethod
    def find(
        cls, options: Options, state: Flat, on_host: Sequence[bool], params: Flat
    ) -> Overrides:
        of_state: list[NamedSharding | None] = [None] * len(state.arrays)
        of_params = {}
        if options.state_sharding is None or jax.sharding.get_abstract_mesh().manual_axes:
            return cls(of_state, {})
        positions = owners.find(state, params)
        for index, (path, aval) in enumerate(state.items()):
            if not on_host[index]:
                continue
            asked = options.state_sharding(path, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
            if asked is None:
                continue
            of_state[index] = sharding = _checked(asked, label("state", path), aval.shape)
            owner = positions[index]
            if owner is not None and np.shape(params.arrays[owner]) == aval.shape:
                of_params[params.paths[owner]] = sharding
        return cls(of_state, of_params)

    def constrained(self, tree: PyTree) -> PyTree:
        """Parameters or gradients, sharded as their state is."""
        if not self.of_params:
            return tree
        return jax.tree.map_with_path(lambda p, x: constrain(x, self.of_params.get(tuple(p))), tree)


def typed_like(x: Array, like: Array) -> Array:
    """`x`, sharded over Explicit axes as `like` is."""
    mine, theirs = jax.typeof(x), jax.typeof(like)
    if mine.shape == theirs.shape and mine.sharding.spec != theirs.sharding.spec:
        return jax.sharding.reshard(x, theirs.sharding)
    return x


def constrain(x: Array, sharding: NamedSharding | None) -> Array:
    if sharding is None:
        return x
    abstract = NamedSharding(sharding.mesh.abstract_mesh, sharding.spec)
    if sharding.mesh.auto_axes:
        return jax.lax.with_sharding_constraint(x, abstract)
    if jax.typeof(x).sharding.is_equivalent_to(abstract, x.ndim):
        return x
    return jax.sharding.reshard(x, abstract)


def _checked(sharding: Sharding, name: str, shape: tuple[int, ...]) -> NamedSharding:
    if not isinstance(sharding, NamedSharding):
        hint = " Wrap it: NamedSharding(mesh, spec)." if isinstance(sharding, PartitionSpec) else ""
        raise TypeError(
            f"state_sharding must return a NamedSharding or None, but gave {sharding!r} for "
            f"{name}.{hint}"
        )
    try:
        sharding.check_compatible_aval(shape)
        sharding.shard_shape(shape)
    except Exception as error:
        raise ValueError(
            f"state_sharding gave {sharding.spec} for {name}, which does not divide its shape "
            f"{shape}. Shard another axis, or return None to follow the parameter."
        ) from error
    return sharding.with_memory_kind(DEVICE_KIND)
