"""`jit`: `jax.jit`, with donation that is safe when arrays live in different memories.

JAX gives a donated argument to the first result of its shape and dtype, whichever memory each is
in, and XLA aborts on a mixed pair. So the function is compiled with its results reordered, such
that each donated argument first meets a partner in its own memory.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from offload_opt import _backends, _compat
from offload_opt._backends.gate import Trial
from offload_opt._compat import HOST, HOST_KIND, Array
from offload_opt._compiler.step import whole_step
from offload_opt._flat import PyTree
from offload_opt._jit import guards, pairing, stages
from offload_opt._jit.arguments import Argument, Call, Choice, broadcast_shardings, committed
from offload_opt._jit.pairing import Buffer
from offload_opt._state import known

_Program = tuple[stages.Layout, Any]
"""With the function of `jax.jit` that takes its arguments and gives its results in that layout."""


def jit(
    fun: Callable[..., object] | None = None, /, *, activations: str = "device", **options: Any
) -> Any:
    """`jax.jit`, with the same options, for steps that donate offloaded state.

    Any arguments may be donated, and results may come in any order: host state is updated in
    place, and stays on the host whatever memory `in_shardings` and `out_shardings` name. A donated
    array that no result can replace is left alive. It compiles each update
    together with the rest of the step, which plain `jax.jit` does not allow. On a GPU it also sets
    the compiler's options, so that the step is the program that `plan` measured.

    With `activations="host"`, what the step's forward pass saves for its backward pass waits in
    host memory, and comes back a layer ahead. The results are the same.

    Example:
      >>> tx, params = offload_opt.offload(optax.adam(1e-3)), jnp.ones((256, 256))
      >>> step = offload_opt.jit(lambda p, s: tx.apply(2 * p, s, p), donate_argnums=(0, 1))
      >>> params, state = step(params, tx.init(params))
      >>> state[0].mu.sharding.memory_kind
      'pinned_host'

    Raises:
      ValueError: when called with donated state that is on the device. Nothing is donated.
    """
    if activations not in ("device", "host"):
        raise ValueError(f'Unknown activations={activations!r}. Use "device" or "host".')
    if fun is None:
        return functools.partial(jit, activations=activations, **options)
    return Jitted(fun, options | {"activations": activations})


class Jitted:
    def __init__(
        self, fun: Callable[..., object], options: dict[str, Any], *, trial: Trial | None = None
    ) -> None:
        """`trial` is for the steps with which an accelerator is checked before its first use."""
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._given, self._trial = fun, options, trial
        options = dict(options)
        self._parks_activations = options.pop("activations", None) == "host"
        jax.jit(fun, **options)  # Checks the options, in JAX's words.
        self._static, self._donated = (
            Choice(fun, options.pop(f"{kind}_argnums", None), options.pop(f"{kind}_argnames", None))
            for kind in ("static", "donate")
        )
        self._in_shardings = options.pop("in_shardings", None)
        self._out_shardings = options.pop("out_shardings", None)
        self._options = options
        self._arguments: dict[Hashable, list[Argument]] = {}
        self._programs: dict[Hashable, _Program] = {}
        self._last: tuple[Hashable, _Program, dict[int, Sharding]] | None = None
        """The last call's key, program and loose arguments. A training loop repeats them."""
        _compat.clear_with_jax(self)

    def __reduce__(self) -> str | tuple[object, ...]:
        module = sys.modules.get(getattr(self, "__module__", "__main__"))
        name = getattr(self, "__qualname__", "")
        # A decorated function has lost its name to this object, so `pickle` cannot find it.
        if getattr(module, name, None) is self and self.__module__ != "__main__":
            return name
        return Jitted, (self._fun, self._given)

    def __get__(self, instance: object, owner: object = None) -> Callable[..., PyTree]:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            return self._fun(*args, **kwargs)
        call = Call.of(args, kwargs, self._static)
        key = (call.key(), _compat.trace_context(), *map(_compat.identity, call.leaves))
        if self._last and self._last[0] == key and not _compat.is_transforming():
            _, program, moves = self._last
            leaves = call.leaves
            for index, sharding in moves.items():
                leaves[index] = _compat.retyped(jax.device_put(leaves[index], sharding))
        else:
            program, leaves = self._prepare(call)
            pairs = enumerate(zip(leaves, call.leaves, strict=True))
            moves = {index: new.sharding for index, (new, old) in pairs if new is not old}
            self._last = None if _compat.is_transforming() else (key, program, moves)
        layout, jitted = program
        return layout.run(jitted, leaves)

    def trace(self, *args: object, **kwargs: object) -> stages.Traced:
        (layout, jitted), leaves = self._prepare(Call.of(args, kwargs, self._static))
        return stages.Traced(jitted.trace(*layout.arguments(leaves)), layout)

    def lower(self, *args: object, **kwargs: object) -> stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, *args: object, **kwargs: object) -> PyTree:
        return self.trace(*args, **kwargs).out_info

    def clear_cache(self) -> None:
        self._arguments.clear()
        self._programs.clear()
        self._last = None

    cache_clear = clear_cache  # What `jax.clear_caches` calls.

    def _cache_size(self) -> int:
        return len(self._programs)

    def _prepare(self, call: Call) -> tuple[_Program, list[Any]]:
        """The program for a call, and the leaves to give it."""
        shape = call.key()
        if shape not in self._arguments:
            self._arguments[shape] = call.describe(self._fun, self._donated, self._in_shardings)
        arguments, nested = self._arguments[shape], _compat.is_transforming()
        leaves = call.leaves if nested else committed(call.leaves, arguments)
        key = (shape, tuple(map(_signature, leaves)), nested, _compat.trace_context())
        if key not in self._programs:
            self._programs[key] = self._build(call, leaves, arguments, nested)
        return self._programs[key], leaves

    def _build(
        self, call: Call, leaves: list[Any], arguments: list[Argument], nested: bool
    ) -> _Program:
        """Under another transformation, it is `nested`: a plain call that donates nothing."""
        fun, call = self._fun, dataclasses.replace(call, leaves=[])
        shardings = [known.sharding_of(x) for x in leaves]

        def flat_fun(*flat: Array) -> PyTree:
            args, kwargs = call.rebuild(map(known.sharded_as, flat, shardings))
            return fun(*args, **kwargs)

        flat_fun.__name__ = getattr(fun, "__name__", "step")
        run = inner = jax.jit(flat_fun)
        traced = inner.trace(*leaves)
        jaxpr = traced.jaxpr if nested else _compat.expanded(traced.jaxpr)
        has_host_work = self._parks_activations or whole_step.has_host_work(jaxpr)
        in_types, out_types = traced.jaxpr.in_avals[-len(leaves) :], traced.jaxpr.out_avals

        donated = {
            index: Buffer(x.path, in_types[index], shardings[index], x.name)
            for index, x in enumerate(arguments)
            if x.is_donated and not nested
        }
        results = self._results(traced, has_host_work)
        pairs = pairing.pair(donated, results)
        if has_host_work and not nested:
            guards.check(jaxpr, shardings, donated)
            pairing.warn_of_leaving(pairs, donated, results)
            run = self._as_a_whole(jaxpr, shardings) or inner
        if self._parks_activations and run is inner:
            warnings.warn(
                f'activations="host" has no effect on {flat_fun.__name__}, so they stay on the '
                "device. Set it on the outermost jit, around the gradient, and in a step that "
                "changes no jax.Ref.",
                stacklevel=4,
            )
        devices = max((s.num_devices for s in shardings if s is not None), default=1)
        # On a mesh of one device, JAX would return host state without its axes, and compile again.
        has_axes = any(any(getattr(s, "spec", ())) for s in shardings)
        if devices > 1 or (has_axes and _backends.likely(*in_types).rewrites_steps):
            pairs = pairing.pin_shardings(pairs, donated, results)

        kept = [index for index in range(len(leaves)) if index not in pairs]
        order = [*pairs.values(), *sorted(set(range(len(results))) - set(pairs.values()))]
        layout = stages.Layout(call.structure, traced.out_tree, list(pairs), kept, order)

        def reordered(given: list[Array], others: list[Array]) -> list[Array]:
            flat = jax.tree.leaves(run(*layout.merge(given, others)))
            return [flat[index] for index in order]

        reordered.__name__ = flat_fun.__name__
        options = dict(self._options)
        if self._in_shardings is not None:
            asked = [x.asked for x in arguments]
            options["in_shardings"] = layout.arguments(list(map(_in_its_memory, asked, in_types)))
        if any(x.sharding is not None for x in results):
            options["out_shardings"] = [results[index].sharding for index in order]
        if pairs:
            # JAX drops unused arguments before it pairs the rest, which would shift every pair.
            options.update(donate_argnums=0, keep_unused=True)
        if not nested:
            spaces = (getattr(x, "memory_space", None) for x in (*in_types, *out_types))
            options["compiler_options"] = _backends.likely().options(
                options.get("compiler_options") or {},
                devices=devices,
                touches_host=has_host_work or HOST in spaces,
            )
        return layout, jax.jit(reordered, **options)

    def _results(self, traced: Any, has_host_work: bool) -> list[Buffer]:
        paths = [path for path, _ in jax.tree.leaves_with_path(traced.out_info)]
        asked = broadcast_shardings(self._out_shardings, traced.out_info, "out_shardings")
        if has_host_work:
            asked = map(_in_its_memory, asked, traced.jaxpr.out_avals)
        return list(map(Buffer, paths, traced.jaxpr.out_avals, asked))

    def _as_a_whole(
        self, closed: Any, shardings: list[Sharding | None]
    ) -> Callable[..., list[Array]] | None:
        """The step as one equation, which is compiled with its updates when it is lowered."""
        if not _compat.is_plain(_compat.open_jaxpr(closed)[0]):
            guards.warn_of_lost_rewrites(closed)
            return None
        jaxpr, constants, used = _compat.without_constants(closed)
        known_shardings = [*[None] * len(constants), *itertools.compress(shardings, used)]
        trial, parks = self._trial, self._parks_activations

        def run(*flat: Array) -> list[Array]:
            operands = [*constants, *itertools.compress(flat, used)]
            return whole_step.bind(
                jaxpr, operands, known_shardings, trial=trial, parks_activations=parks
            )

        return run


def _in_its_memory(asked: Any, aval: Any) -> Any:
    """A sharding that was `asked` for, which leaves a host array on the host.

    Trainers make their shardings by a rule over `jax.eval_shape`, which knows no memories, and a
    sharding that names none is the device's. Only `to_device` brings offloaded state there.
    """
    if getattr(aval, "memory_space", None) != HOST:
        return asked
    if isinstance(asked, PartitionSpec):
        asked = NamedSharding(jax.sharding.get_mesh(), asked)
    return asked.with_memory_kind(HOST_KIND) if isinstance(asked, Sharding) else asked


def _signature(x: object) -> Hashable:
    sharding = known.sharding_of(x)
    if isinstance(sharding, NamedSharding):
        sharding = _sharding_key(sharding)
    return _compat.type_of(x), sharding


@functools.lru_cache(maxsize=1024)
def _sharding_key(sharding: NamedSharding) -> Hashable:
    """Equal for P("x") and P("x", None): JAX returns either."""
    axes = list(sharding.spec)
    while axes and axes[-1] is None:
        axes.pop()
    return sharding.mesh, tuple(axes), sharding.memory_kind
