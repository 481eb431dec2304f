"""Where state lives: `abstract_state`, `to_device` and `to_host`."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Sharding

from offload_opt import _backends, _compat
from offload_opt._backends import hints
from offload_opt._compat import DEVICE, DEVICE_KIND, HOST, HOST_KIND, Array, Type
from offload_opt._flat import Flat, PyTree
from offload_opt._state import capacity, checks, known, owners


def abstract_state(tx: optax.GradientTransformation, params: PyTree) -> PyTree:
    """The state that `tx.init(params)` builds, as `ShapeDtypeStruct`s. Allocates nothing.

    Each leaf has its sharding and memory kind. `tx` is an offloaded optimizer or one that holds
    some, and `params` may be abstract.

    Example:
      >>> params = jax.ShapeDtypeStruct((2**15, 2**15), jnp.float32)
      >>> state = offload_opt.abstract_state(offload_opt.offload(optax.adam(1e-3)), params)
      >>> state[0].mu.sharding.memory_kind
      'pinned_host'
    """
    checks.require_optimizer(tx, "abstract_state")
    flat = Flat.of(params, ())
    found: list[tuple[Flat, list[Sharding | None]]] = []

    def init(arrays: list[Array]) -> None:
        noted = map(known.sharded_as, arrays, map(known.sharding_of, flat.arrays))
        state = Flat.of(tx.init(flat.holding(noted).tree()))
        # State that is a parameter itself is placed as any other that follows it.
        own = [
            known.sharding_of(x) if isinstance(x, _compat.Tracer) else None for x in state.arrays
        ]
        found.append((state.holding(map(jax.typeof, state.arrays)), own))

    jax.make_jaxpr(init)(flat.arrays)
    ((types, overrides),) = found
    on_host = [aval.memory_space == HOST for aval in types.arrays]
    return structs(types, owners.shardings(types, flat), overrides, on_host).tree()


def structs(
    types: Flat,
    shardings: Sequence[Sharding],
    overrides: Sequence[Sharding | None],
    on_host: Sequence[bool],
) -> Flat:
    """Abstract arrays, each with its override or else its sharding, and in its memory."""

    def struct(aval: Type, sharding: Sharding, override: Sharding | None, on_host: bool) -> object:
        kind = HOST_KIND if on_host else DEVICE_KIND
        return _compat.typed_struct(aval, (override or sharding).with_memory_kind(kind))

    return types.holding(map(struct, types.arrays, shardings, overrides, on_host))


def is_placed(x: object, sharding: Sharding) -> bool:
    return isinstance(x, jax.Array) and known.sharding_of(x) == sharding


def put(x: Any, target: jax.ShapeDtypeStruct) -> jax.Array:
    """One leaf, with the sharding and in the memory of `target`."""
    sharding = target.sharding
    if isinstance(x, _compat.Tracer):
        return hints.move(x, HOST if sharding.memory_kind == HOST_KIND else DEVICE)
    if is_placed(x, sharding):
        return _compat.retyped(x)
    is_key = jax.numpy.issubdtype(target.dtype, jax.dtypes.extended)
    if isinstance(x, jax.Array) and (is_key or not x.is_fully_addressable):
        on_device = jax.device_put(to_device(x), sharding.with_memory_kind(DEVICE_KIND))
        return _transfer(sharding)(on_device)
    values = np.asarray(x, target.dtype)
    # The copy keeps a later donation from writing to memory that the caller can still see.
    made = jax.make_array_from_callback(
        target.shape, sharding, lambda at: np.array(values[at]), target.dtype
    )
    return _compat.retyped(made)


def snapshot(x: object) -> object:
    """A host array's copy, made without the device, that donating `x` will not overwrite."""
    if not (isinstance(x, jax.Array) and x.sharding.memory_kind == HOST_KIND):
        return x
    if jax.numpy.issubdtype(x.dtype, jax.dtypes.extended):
        return to_device(x)
    # Through NumPy, because the CPU backend cannot device_put a host array that a jit made.
    copies = [
        jax.device_put(
            np.array(shard.data),
            jax.sharding.make_single_device_sharding(shard.device, memory_kind=HOST_KIND),
        )
        for shard in x.addressable_shards
    ]
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, copies)


@functools.lru_cache(maxsize=256)
def _transfer(sharding: Sharding) -> Callable[[Array], Array]:
    # An eager device_put cannot read a host array that a jit made, on the CPU backend.
    space = HOST if sharding.memory_kind == HOST_KIND else DEVICE
    return _backends.host_jit(lambda x: hints.move(x, space), out_shardings=sharding)


def to_device(tree: PyTree) -> PyTree:
    """A copy of `tree` in device memory, sharded as it was. Also works under `jit`.

    The copy shares no buffer with `tree`, so it outlives a step that donates the original. Under
    `offload_opt.jit`, each layer of host weights is fetched only where it is read. There, an NNX
    model with host weights shares its statistics and random streams with its copy.

    Example:
      >>> state = offload_opt.offload(optax.adam(1e-3)).init(jnp.ones((256, 256)))
      >>> offload_opt.to_device(state)[0].mu.sharding.memory_kind
      'device'
    """
    nnx = sys.modules.get("flax.nnx")  # The core does not depend on Flax.
    if nnx is None or not _compat.is_staging():
        return jax.tree.map(_fetch, tree)
    nodes, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, nnx.Variable))

    def is_on_host(node: object) -> bool:
        return any(map(known.is_on_host, jax.tree.leaves(node)))

    if not any(isinstance(x, nnx.Param) and is_on_host(x) for x in nodes):
        return jax.tree.map(_fetch, tree)
    # A model stays one model. Tied variables stay tied, and those that a forward pass changes are
    # the original's own, so that the changes are not lost with the copy.
    copies = {}
    for node in nodes:
        if id(node) not in copies:
            changes = isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)
            is_shared = changes and not is_on_host(node)
            copies[id(node)] = node if is_shared else jax.tree.map(_fetch, node)
    return structure.unflatten([copies[id(node)] for node in nodes])


def _fetch(x: object) -> object:
    x = _compat.retyped(x)
    if not isinstance(x, jax.Array):
        return x
    if isinstance(x, _compat.Tracer):
        return hints.move(x, DEVICE)
    if not hints.is_on_host(x):
        return x.copy()
    return _transfer(x.sharding.with_memory_kind(DEVICE_KIND))(x)


def to_host(tree: PyTree, *, min_size: int = 65_536) -> PyTree:
    """`tree` with its large leaves in `pinned_host` memory, sharded as they were.

    Use it for weights that do not fit on the device, and call `to_device` on them in the step.
    NumPy arrays, and arrays that were made on the CPU, go there without touching the device.
    It also takes abstract arrays, and works under `jit`.

    Args:
      tree: a pytree, such as the parameters.
      min_size: leaves of fewer elements are put on the device.

    Example:
      >>> params = offload_opt.to_host({"w": jnp.ones((256, 256)), "b": jnp.ones(256)})
      >>> params["w"].sharding.memory_kind, params["b"].sharding.memory_kind
      ('pinned_host', 'device')
    """
    flat = Flat.of(tree, ())
    capacity.require_host_memory(jax.local_devices()[0])
    large = [x.ndim > 0 and x.size >= max(min_size, 1) for x in flat.arrays]
    if any(isinstance(x, _compat.Tracer) for x in flat.arrays):
        pairs = zip(flat.arrays, large, strict=True)
        return flat.holding(hints.move(x, HOST) if flag else x for x, flag in pairs).tree()
    default = owners.default_sharding(flat.arrays)

    def target(x: Array, is_large: bool) -> jax.ShapeDtypeStruct:
        kind = HOST_KIND if is_large or known.is_on_host(x) else DEVICE_KIND
        sharding = (known.sharding_of(x) or default).with_memory_kind(kind)
        return _compat.typed_struct(_compat.type_of(x), sharding)

    pairs = list(zip(flat.arrays, map(target, flat.arrays, large), strict=True))
    real = [(x, new) for x, new in pairs if not isinstance(x, jax.ShapeDtypeStruct)]
    capacity.require_room(new for x, new in real if not known.is_on_host(x))
    placed = (new if isinstance(x, jax.ShapeDtypeStruct) else put(x, new) for x, new in pairs)
    return flat.holding(placed).tree()
