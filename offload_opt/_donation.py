"""`jit`: `jax.jit`, with donation that is safe when arrays live in different memories.

JAX gives a donated argument to the first result of its shape and dtype, whichever memory each is
in, and XLA aborts on a mixed pair. So the function is compiled with its results reordered, such
that each donated argument first meets a partner in its own memory.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from offload_opt import _compat, _observer, _pairing, _stages
from offload_opt._arguments import Arguments, Call, Choice, committed, spread_shardings

GPU_OVERLAP = {"xla_gpu_enable_latency_hiding_scheduler": True}


def jit(fun: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit`, with the same options, for steps that donate offloaded state.

    Any arguments may be donated, and results may come in any order: host state is updated in
    place. A donated array that no result can replace is left alive. On one GPU it also turns on
    the scheduler that runs host calls beside device work.

    Raises:
      ValueError: when called with donated state that is on the device. Nothing is donated.
    """
    if fun is None:
        return functools.partial(jit, **options)
    return Jitted(fun, options)


class Jitted:
    def __init__(self, fun: Callable[..., Any], options: dict[str, Any]) -> None:
        jax.jit(fun, **options)  # Checks the options, in JAX's words.
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._given = fun, options
        options = dict(options)
        self._static = Choice.of(
            fun, options.pop("static_argnums", None), options.pop("static_argnames", None)
        )
        self._donated = Choice.of(
            fun, options.pop("donate_argnums", None), options.pop("donate_argnames", None)
        )
        self._in_shardings = options.pop("in_shardings", None)
        self._out_shardings = options.pop("out_shardings", None)
        self._options = options
        self._arguments: dict[Any, Arguments] = {}
        self._programs: dict[Any, _stages.Reordered] = {}
        self._last: tuple[Any, _stages.Reordered, dict[int, Any]] | None = None
        """The last call's key, program and loose arguments. A training loop repeats them."""
        _compat.clear_with_jax(self)

    def __reduce__(self) -> str | tuple[Any, ...]:
        module = sys.modules.get(getattr(self, "__module__", "__main__"))
        name = getattr(self, "__qualname__", "")
        # A decorated function has lost its name to this object, so `pickle` cannot find it.
        if getattr(module, name, None) is self and self.__module__ != "__main__":
            return name
        return Jitted, (self._fun, self._given)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            return self._fun(*args, **kwargs)
        call = Call.of(args, kwargs, self._static)
        key = (call.key(), _compat.trace_context(), *map(_compat.identity, call.leaves))
        if self._last and self._last[0] == key and not _compat.is_staging():
            _, program, moves = self._last
            leaves = call.leaves
            for index, sharding in moves.items():
                leaves[index] = _compat.retyped(jax.device_put(leaves[index], sharding))
        else:
            program, leaves = self._prepare(call)
            pairs = enumerate(zip(leaves, call.leaves, strict=True))
            moves = {index: new.sharding for index, (new, old) in pairs if new is not old}
            concrete = not (
                _compat.is_staging() or any(isinstance(x, _compat.Tracer) for x in leaves)
            )
            self._last = (key, program, moves) if concrete else None
        return program.run(program.jitted, leaves)

    def trace(self, *args: Any, **kwargs: Any) -> _stages.Traced:
        program, leaves = self._prepare(Call.of(args, kwargs, self._static))
        return _stages.Traced(program.jitted.trace(*program.arguments(leaves)), program)

    def lower(self, *args: Any, **kwargs: Any) -> _stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).out_info

    def clear_cache(self) -> None:
        self._arguments.clear()
        self._programs.clear()
        self._last = None

    cache_clear = clear_cache  # What `jax.clear_caches` calls.

    def _cache_size(self) -> int:
        return len(self._programs)

    def _prepare(self, call: Call) -> tuple[_stages.Reordered, list[Any]]:
        shape = call.key()
        arguments = self._arguments.get(shape) or self._arguments.setdefault(
            shape, self._describe(call)
        )
        nested = _compat.is_staging() or any(isinstance(x, _compat.Tracer) for x in call.leaves)
        leaves = call.leaves if nested else committed(call.leaves, arguments)
        signature = tuple(map(_signature, leaves))
        key = (shape, signature, nested, _compat.trace_context())
        if key not in self._programs:
            self._programs[key] = self._build(call, leaves, arguments, nested)
        return self._programs[key], leaves

    def _describe(self, call: Call) -> Arguments:
        described = call.describe(self._fun, self._donated)
        args, kwargs = call.structure.unflatten(call.leaves)
        prefix = (
            tuple(self._in_shardings)
            if isinstance(self._in_shardings, list)
            else self._in_shardings
        )
        if kwargs and prefix is not None:
            raise ValueError("Keyword arguments cannot be used together with in_shardings.")
        shardings = spread_shardings(
            prefix, (args, kwargs) if prefix is None else args, "in_shardings"
        )
        names, paths, donated = ([item[i] for item in described] for i in range(3))
        return Arguments(names, paths, donated, shardings)  # pyright: ignore[reportArgumentType]

    def _build(
        self, call: Call, leaves: list[Any], arguments: Arguments, nested: bool
    ) -> _stages.Reordered:
        fun, call = self._fun, dataclasses.replace(call, leaves=[])
        shardings = [_observer.sharding_of(x) for x in leaves]
        slipped: list[bool] = []

        def flat_fun(*flat: Any) -> Any:
            with _observer.observing() as observer:
                for tracer, sharding in zip(flat, shardings, strict=True):
                    _observer.note_sharding(tracer, sharding)
                args, kwargs = call.rebuild(flat)
                results = fun(*args, **kwargs)
            slipped[:] = [id(x) in observer.slipped for x in flat]
            return results

        flat_fun.__name__ = getattr(fun, "__name__", "step")
        inner = jax.jit(flat_fun)
        traced = inner.trace(*leaves)
        donated = [] if nested else [i for i, flag in enumerate(arguments.donated) if flag]
        for index in donated:
            if slipped[index]:
                raise ValueError(
                    f"{arguments.names[index]} is donated, and is in device memory though it is "
                    "offloaded state. Nothing was donated. Move it first: "
                    "state = offload_opt.place(tx, state, params)."
                )

        results, structure = jax.tree.flatten_with_path(traced.out_info)
        out_shardings = spread_shardings(self._out_shardings, traced.out_info, "out_shardings")
        in_types, out_types = traced.jaxpr.in_avals[-len(leaves) :], traced.jaxpr.out_avals
        pairs = _pairing.pair(
            [
                (_pairing.buffer_kind(in_types[i], shardings[i]), arguments.paths[i])
                for i in donated
            ],
            [
                (_pairing.buffer_kind(t, s), tuple(p))
                for (p, _), t, s in zip(results, out_types, out_shardings, strict=True)
            ],
        )
        pairs = {donated[index]: result for index, result in pairs.items()}
        if any(s is not None and s.num_devices > 1 for s in shardings):
            pairs = _pairing.pin_shardings(pairs, shardings, in_types, out_types, out_shardings)
        donated = list(pairs)
        kept = sorted(set(range(len(leaves))) - set(donated))
        order = [*pairs.values(), *sorted(set(range(len(results))) - set(pairs.values()))]
        layout = _stages.Layout(call.structure, structure, donated, kept, order)

        def reordered(given: list[Any], others: list[Any]) -> list[Any]:
            flat = jax.tree.leaves(inner(*layout.merge(given, others)))
            return [flat[index] for index in order]

        reordered.__name__ = flat_fun.__name__
        options = dict(self._options)
        if self._in_shardings is not None:
            options["in_shardings"] = layout.arguments(arguments.shardings)
        if any(sharding is not None for sharding in out_shardings):
            options["out_shardings"] = [out_shardings[index] for index in order]
        if donated:
            # JAX drops unused arguments before it pairs the rest, which would shift every pair.
            options.update(donate_argnums=0, keep_unused=True)
        # Over several GPUs, that scheduler also holds every gradient's collective at once.
        one_device = all(s is None or s.num_devices == 1 for s in shardings)
        if not nested and one_device and jax.default_backend() == "gpu":
            options["compiler_options"] = GPU_OVERLAP | (options.get("compiler_options") or {})
        return _stages.Reordered(**vars(layout), jitted=jax.jit(reordered, **options))


def _signature(x: Any) -> Any:
    sharding = _observer.sharding_of(x)
    if isinstance(sharding, NamedSharding):
        sharding = _placement_key(sharding)
    return _compat.type_of(x), sharding


@functools.lru_cache(maxsize=1024)
def _placement_key(sharding: NamedSharding) -> Any:
    """Equal for P("x") and P("x", None): JAX returns either."""
    axes = list(sharding.spec)
    while axes and axes[-1] is None:
        axes.pop()
    return sharding.mesh, tuple(axes), sharding.memory_kind
