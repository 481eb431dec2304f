"""Every difference between the supported JAX versions, and every use of JAX's internals."""

import inspect
import itertools
import os
import traceback
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, cast

import jax
from jax._src import array as _array
from jax._src import config as _config
from jax._src import core as _core
from jax._src import distributed as _distributed
from jax._src import effects as _effects
from jax._src import hardware_utils as _hardware_utils
from jax._src import source_info_util as _source_info_util
from jax._src import util as _util
from jax._src import xla_bridge as _xla_bridge
from jax._src.interpreters import batching as _batching
from jax._src.interpreters import mlir as _mlir
from jax._src.interpreters import partial_eval as _partial_eval
from jax._src.lib.mlir.dialects import hlo as _hlo
from jax._src.lib.mlir.dialects import sdy as _sdy
from jax.experimental import compute_on as _compute_on
from jax.extend.core import Jaxpr, JaxprEqn

HOST = jax.memory.Space.Host
DEVICE = jax.memory.Space.Device
HOST_KIND = "pinned_host"
DEVICE_KIND = "device"
Tracer = _core.Tracer
Type = _core.ShapedArray
Array = jax.Array
Space = _core.MemorySpace
Shape = tuple[int, ...]
FIRST_UNCHECKED = "0.13"
IS_NEWER_THAN_CHECKED = jax.__version_info__ >= tuple(map(int, FIRST_UNCHECKED.split(".")))
"""A later XLA that kept a GPU's host code from our pass would give wrong results, so raise the
bound only once `make test-emulated` passes there."""
SUPPORTS_XLA_PASS = jax.__version_info__ >= (0, 11, 2) and not IS_NEWER_THAN_CHECKED
"""On 0.10, a module that a Python pass returns loses its donation."""
MISREADS_SLICE_OFFSETS = jax.__version_info__ < (0, 11, 1)
"""Whether XLA's GPU compiler, where a host array is sliced at any function of a loop's counter,
copies the slice at the counter itself. That is openxla/xla#46231."""

_sharding_groups = itertools.count(1 << 20)


def host_region(fn: Callable[..., object], spaces: object) -> Callable[..., Any]:
    """`fn` as one call to the host's CPU, with its results in the memory `spaces`."""
    wrap: Any = getattr(_compute_on, "compute_on2", None) or _compute_on.compute_on
    return wrap(fn, compute_type="device_host", out_memory_spaces=spaces)


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Any, Sequence[Any]]:
    """The equations and the constants of a jaxpr. Only 0.10 keeps them in two classes."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def outermost_being_lowered() -> Jaxpr:
    """The program around the equation whose lowering rule calls this. JAX does not pass it.

    See `test_changed_updates_are_refused`.
    """
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    lowering = [frame for frame in frames if frame.f_code is _mlir.jaxpr_subcomp.__code__]
    return lowering[-1].f_locals["jaxpr"]


def without_constants(
    closed: Any, keep: Container[int] = ()
) -> tuple[Jaxpr, list[Array], list[bool]]:
    """The live part of a jaxpr, the constants that it now takes first, and which inputs it reads.

    The inputs at the positions in `keep` count as read.
    """
    jaxpr, constants = open_jaxpr(closed)
    count, jaxpr = len(constants), _partial_eval.convert_constvars_jaxpr(jaxpr)
    wanted = [at - count in keep for at in range(len(jaxpr.invars))]
    live, used = _partial_eval.dce_jaxpr(jaxpr, True, wanted)
    return live, list(itertools.compress(constants, used)), used[count:]


def batch_jaxpr(
    jaxpr: Jaxpr, axis: Any, dims: Sequence[int | None]
) -> tuple[Jaxpr, Sequence[int | None]]:
    """`jaxpr` under `vmap`, and the mapped dimension of each result."""
    batched, results = _batching.batch_jaxpr2(_partial_eval.close_jaxpr(jaxpr), axis, tuple(dims))
    return without_constants(batched, range(len(dims)))[0], results


def effects_of(jaxpr: Jaxpr) -> Any:
    """What an equation that holds `jaxpr`, with the same inputs, declares."""
    return _core.positional_effects(jaxpr)


def expanded(closed: Any) -> Any:
    """A jaxpr with JAX's high-level operations written out, such as those of `jax_remat3`.

    One whose arguments or results have high-level types stays as it is.
    """
    ports = (*closed.in_avals, *closed.out_avals)
    if not open_jaxpr(closed)[0].is_high or any(aval.is_high for aval in ports):
        return closed
    return _partial_eval.lower_jaxpr2(closed)


def is_plain(jaxpr: Jaxpr) -> bool:
    """Whether it has only arrays: no mutable ones, and no types that JAX must first expand."""
    kinds = (_effects.JaxprInputEffect, _core.InternalMutableArrayEffect)
    mutates = any(isinstance(effect, kinds) for effect in jaxpr.effects)
    return not (mutates or jaxpr.is_high)


def is_transforming() -> bool:
    """Whether any of JAX's transformations encloses the caller."""
    return not _core.trace_state_clean()


def frames(traceback: Any) -> list[_source_info_util.Frame]:
    """An equation's Python frames outside JAX, innermost first."""
    return list(_source_info_util.user_frames(traceback))


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """How many constants and how many carries a `scan` equation has."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carries, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carries)


def is_host_sharding(sharding: object) -> bool:
    """Also takes a `Format`, or None."""
    return getattr(getattr(sharding, "sharding", sharding), "memory_kind", None) == HOST_KIND


def typed_struct(like: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    """An abstract array whose type carries the memory kind of `sharding`, where JAX allows it.

    0.10 reads a memory kind from a `NamedSharding` only.
    """
    options: dict[str, Any] = {"weak_type": getattr(like, "weak_type", False)}
    on_host = is_host_sharding(sharding)
    if on_host and hasattr(jax.ShapeDtypeStruct, "_memory_space"):
        options["_memory_space"] = HOST
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding, **options)


def traceable(struct: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """`struct`, on a mesh of one device if that is the only way to type it as host memory."""
    if not is_host_sharding(struct.sharding) or type_of(struct).memory_space == HOST:
        return struct
    mesh = jax.sharding.Mesh(list(struct.sharding.device_set), ("device",))
    spec = jax.sharding.PartitionSpec()
    return struct.update(sharding=jax.sharding.NamedSharding(mesh, spec, memory_kind=HOST_KIND))


def retyped(x: Any) -> Any:
    """`x`, typed as host memory if it is there. Nothing is copied.

    On one device, `make_array_from_callback` and so Orbax give host arrays a device's type.
    """
    if not isinstance(x, _array.ArrayImpl) or x.aval.memory_space == HOST:
        return x
    if x.sharding.memory_kind != HOST_KIND:
        return x
    return x._rewrap_with_aval_and_sharding(x.aval.update(memory_space=HOST), x.sharding)


def is_concrete(x: object) -> bool:
    """Whether this is a JAX array with values: not traced, and not deleted."""
    return isinstance(x, _array.ArrayImpl) and not x.is_deleted()


def alias(x: Any) -> Any:
    """Another array object on the same buffers. A NumPy view that it caches dies with it."""
    is_plain = isinstance(x, _array.ArrayImpl)
    return x._rewrap_with_aval_and_sharding(x.aval, x.sharding) if is_plain else x


def forget_views(arrays: Sequence[object]) -> None:
    """On 0.11, `device_get` leaves a NumPy view in each array, which then cannot be donated.

    This can go when `test_buffers_are_reused_after` passes without it.
    """
    if jax.__version_info__[:2] == (0, 11):
        for x in arrays:
            if isinstance(x, _array.ArrayImpl) and x.committed and not x.is_deleted():
                for part in (*(x._arrays if x._npy_value is not None else ()), x):
                    part._replace_with(alias(part))  # pyright: ignore[reportAttributeAccessIssue]


def clear_with_jax(cache: object) -> None:
    """Has `jax.clear_caches` call `cache.cache_clear`, for as long as `cache` lives."""
    _util.register_cache(cache, "offload_opt.jit")


def is_under_pmap() -> bool:
    """`pmap` is a `shard_map` inside a `jit`, and only the call stack tells it from those."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return False
    return any(
        frame.f_globals.get("__name__") == "jax._src.pmap"
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def abstract_type(like: object, space: Space) -> Type:
    """The type of an array, abstract or not, moved to the memory `space`."""
    return type_of(like).update(memory_space=space)


def type_of(x: object) -> Type:
    """The type of anything that `jit` accepts, abstract arrays included."""
    return cast(Type, _core.shaped_abstractify(x))


def identity(x: object) -> Hashable:
    """What `jit` specializes on. Quick to compare, since a step's results share these objects."""
    if isinstance(x, _array.ArrayImpl):
        return x.aval, x._sharding, x._committed
    return type(x), type_of(x)


def trace_context() -> Hashable:
    """The settings that JAX keys its own traces on, such as the current mesh and 64-bit mode."""
    return _config.trace_context()


def is_staging() -> bool:
    """Whether operations are being recorded into a program, not run."""
    return not _core.trace_state_clean() and _core.unsafe_am_i_under_a_jit()


def producer(value: object) -> tuple[JaxprEqn, Sequence[Array]] | None:
    """The recorded equation that made a tracer, and its operands. Read only, as a hint."""
    if isinstance(value, _partial_eval.DynamicJaxprTracer):
        eqn = getattr(value, "parent", None)
        if eqn is not None:
            return eqn, eqn.in_tracers
    return None


def traced_variable(tracer: object) -> object:
    """The jaxpr variable or literal behind a tracer of `jit`. None for anything else."""
    return tracer.val if isinstance(tracer, _partial_eval.DynamicJaxprTracer) else None


def lower_barrier(operands: Sequence[Any]) -> list[Any]:
    """Emits one optimization barrier over MLIR values."""
    return list(_hlo.OptimizationBarrierOp(list(operands)).results)


def lower_same_sharding(operands: Sequence[Any]) -> None:
    """Tells the partitioner to shard these MLIR values alike. `shard_alike` left JAX in 0.11."""
    if jax.config.values.get("jax_use_shardy_partitioner", True):
        group = next(_sharding_groups)
        for operand in operands:
            _sdy.sharding_group(operand, group)


def dump_options(folder: str) -> dict[str, str | bool]:
    """Compiler options for a dump whose HLO reads like `as_text()`. 0.10 has no other form."""
    long_form = {"xla_dump_compact_gte": False} if jax.__version_info__ >= (0, 11) else {}
    return {"xla_dump_to": folder, **long_form}


def avoid_absent_accelerators(cpu_only: bool) -> None:
    """Call before any backend starts. With no TPU here, libtpu would look for a metadata server."""
    has_tpu = _hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0
    if cpu_only or not has_tpu:
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    if cpu_only or not (
        has_tpu or os.environ.get("JAX_PLATFORMS") or _hardware_utils.has_visible_nvidia_gpu()
    ):
        jax.config.update("jax_platforms", "cpu")


def has_backend_started() -> bool:
    """After that, JAX no longer reads the variables that size its memory."""
    return _xla_bridge.backends_are_initialized()


def first_process_value(key: str, value: str) -> str:
    """Process 0's `value`, on every process. Needs no device, so it works while tracing."""
    client = _distributed.global_state.client
    if client is None:
        return value
    if jax.process_index() == 0:
        client.key_value_set(key, value, allow_overwrite=True)
    return client.blocking_key_value_get(key, 300_000)


def every_process_value(key: str, value: str) -> list[str]:
    """Each process's `value`. Like the above, it waits for all of them to get here."""
    client = _distributed.global_state.client
    if client is None:
        return [value]
    client.key_value_set(f"{key}/{jax.process_index()}", value, allow_overwrite=True)
    keys = (f"{key}/{process}" for process in range(jax.process_count()))
    return [client.blocking_key_value_get(name, 300_000) for name in keys]
