"""Turns a function into a graph: trace with device types, inline calls, drop dead code.

def f(x):                          in v0
    unused = jnp.exp(x)      ->    v1 = sin v0
    return jax.jit(jnp.sin)(x)     out v1
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.extend.source_info_util import SourceInfo

from offload_opt import _compat
from offload_opt._backends import hints
from offload_opt._compat import Array
from offload_opt._compiler.ir import Graph, Node, Value
from offload_opt._compiler.ir.graph import renamed
from offload_opt._compiler.tracing import control_flow
from offload_opt._compiler.tracing.control_flow import counter_p, rarely_changes_p

sharded_as_p = hints.identity("sharded_as")
"""Shows a sharding that a type hides to code that is being traced. Graphs leave it out."""


def device_jaxpr(fn: Callable[..., Sequence[Array]], args: Sequence[object]) -> Jaxpr:
    """Traces `fn`, which takes and returns flat arrays, as it would trace with no offload."""
    types = [_compat.abstract_type(x, _compat.DEVICE) for x in args]
    # A new function each time: JAX would otherwise cache a trace that may hold outer tracers.
    return jax.make_jaxpr(lambda *flat: fn(*flat))(*types)


def trace(fn: Callable[..., Sequence[Array]], args: Sequence[object]) -> Graph:
    return graph_of(device_jaxpr(fn, args))


def graph_of(jaxpr: Jaxpr, *, deep: bool = True) -> Graph:
    """Unless `deep`, calls and control flow stay as they are, each one node."""
    inputs = [Value(var.aval) for var in _compat.open_jaxpr(jaxpr)[0].invars]
    builder = _Builder([], deep)
    return Graph(inputs, builder.nodes, builder.inline(jaxpr, inputs)).without_dead_code()


def splice(
    fn: Callable[..., Sequence[Array]], inputs: Sequence[Value], nodes: list[Node]
) -> list[Value]:
    """Appends what `fn` computes from `inputs` to `nodes`, and returns its results."""
    jaxpr = jax.make_jaxpr(lambda *flat: fn(*flat))(*(value.aval for value in inputs))
    return _Builder(nodes, True).inline(jaxpr, inputs)


def equations_in(params: Mapping[str, Any]) -> Iterator[JaxprEqn]:
    """Those of the jaxprs among an equation's parameters, at any depth, outside any marker."""
    for jaxpr in () if "update" in params else jaxprs_in_params(params):
        for eqn in _compat.open_jaxpr(jaxpr)[0].eqns:
            yield eqn
            yield from equations_in(eqn.params)


class Rewriter:
    """Writes a graph anew, node by node. Later nodes read the results of any replacement."""

    def __init__(self, graph: Graph) -> None:
        self.old, self.nodes = graph, list[Node]()
        self.names: dict[Value, Value] = {}
        """For each value that has been replaced, the new one."""

    def keep(self, *nodes: Node) -> None:
        self.nodes += [node.renamed(self.names) for node in nodes]

    def replace(
        self, old: Sequence[Value], fn: Callable[..., Sequence[Array]], inputs: Sequence[Value]
    ) -> None:
        """Puts what `fn` computes from `inputs` in place of the `old` values."""
        new = splice(fn, renamed(inputs, self.names), self.nodes)
        self.names.update(zip(old, new, strict=True))

    def graph(self) -> Graph:
        return Graph(self.old.inputs, self.nodes, renamed(self.old.outputs, self.names))


class _Builder:
    """Appends a node to `nodes` for each equation. Marks become fields of the nodes they reach."""

    def __init__(self, nodes: list[Node], deep: bool) -> None:
        self.nodes, self.deep = nodes, deep
        self.rare: set[Value] = set()  # A `cond` on one of these is rare.
        self.counters: dict[Value, int] = {}  # A `while` that carries one has this many turns.

    def inline(
        self, closed: Jaxpr, inputs: Sequence[Value], call: SourceInfo | None = None
    ) -> list[Value]:
        """Adds its equations, and returns its results. `call` is where it was called from."""
        jaxpr, constants = _compat.open_jaxpr(closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, constant in zip(jaxpr.constvars, constants, strict=True):
            known[var] = Value(var.aval, constant)

        def read(atom: Var | Literal) -> Value:
            if isinstance(atom, Literal):
                return Value(atom.aval, atom.val, literal=not getattr(atom.aval, "shape", ()))  # pyright: ignore
            return known[atom]

        # JAX's own functions are traced once, so their equations point at some earlier caller.
        is_library = call and (jaxpr.debug_info.func_filename or "").startswith(tuple(jax.__path__))
        for eqn in jaxpr.eqns:
            source = eqn.source_info
            if call:
                names = call.name_stack + source.name_stack
                source = (call if is_library else source).replace(name_stack=names)
            results = self._add(eqn, list(map(read, eqn.invars)), source)
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(self, eqn: JaxprEqn, operands: list[Value], source: SourceInfo) -> list[Value]:
        """The values of the equation's results. A mark gives its operands, and leaves no node."""
        if eqn.primitive is rarely_changes_p:
            self.rare.update(operands)
        if eqn.primitive is counter_p:
            self.counters[operands[0]] = eqn.params["turns"]
        if eqn.primitive in (rarely_changes_p, counter_p, sharded_as_p):
            return operands
        if self.deep and _is_plain_call(eqn):
            return self.inline(
                eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], operands, source
            )
        results = [Value(var.aval) for var in eqn.outvars]  # pyright: ignore[reportArgumentType]
        name, is_rare = eqn.primitive.name, not self.rare.isdisjoint(operands)
        if is_rare and name in ("convert_element_type", "clamp"):  # On its way to be an index.
            self.rare.update(results)
        bodies = tuple(map(graph_of, _bodies(eqn))) if self.deep else ()
        update = eqn.params["update"] if name == "offload_update" else None
        rare, turns = is_rare and name == "cond", self._turns(eqn, operands)
        node = Node(eqn, operands, results, bodies, rare, update, turns, source)
        self.nodes.append(node)
        passed = _passed_through(node) if self.deep else {}
        return [passed.get(value, value) for value in results]

    def _turns(self, eqn: JaxprEqn, operands: list[Value]) -> int:
        """How often a loop goes round. 1 if that is not known, or if it is no loop."""
        if eqn.primitive.name == "while":
            return next((self.counters[value] for value in operands if value in self.counters), 1)
        return eqn.params["length"] if eqn.primitive.name == "scan" else 1


def _passed_through(node: Node) -> dict[Value, Value]:
    """Results that are just an operand. `nnx.remat` in a scan returns every parameter this way."""
    if node.name == "scan":
        (body,) = node.bodies
        # Slices that are stacked again as they came make up the array that they came from.
        sliced = {body.inputs[at]: node.inputs[at] for at in control_flow.sliced_positions(node)}
        stacked = control_flow.stacked_results(node)
        inner = zip(node.outputs, body.outputs, strict=True)
        found = {result: sliced[x] for result, x in inner if x in sliced and result in stacked}
    elif node.name in ("remat2", "checkpoint"):
        jaxpr = _compat.open_jaxpr(node.eqn.params["jaxpr"])[0]
        given = dict(zip(jaxpr.invars, node.inputs, strict=True))
        inner = zip(node.outputs, jaxpr.outvars, strict=True)
        found = {result: given[x] for result, x in inner if isinstance(x, Var) and x in given}
    else:
        return {}
    return {result: operand for result, operand in found.items() if result.aval == operand.aval}


def _is_plain_call(eqn: JaxprEqn) -> bool:
    """A call that pins no sharding. Inlining also keeps the host from sharing a callee."""
    if eqn.primitive.name != "jit":
        return eqn.primitive.name in ("closed_call", "eval_jaxpr") and "call_jaxpr" in eqn.params
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return not any(isinstance(s, jax.sharding.Sharding) for s in shardings)


def _bodies(eqn: JaxprEqn) -> Sequence[Jaxpr]:
    match eqn.primitive.name:
        case "cond" if eqn.params.get("branches_platforms") is None:
            return eqn.params["branches"]
        # Under `vmap` a loop may have one condition an element, which only its own rule lowers.
        case "while" if not eqn.params["cond_jaxpr"].out_avals[0].shape:
            return eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        case "scan":
            return (eqn.params["jaxpr"],)
        case _:
            return ()
