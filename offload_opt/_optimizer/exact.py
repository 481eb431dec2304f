"""Checks that the updates of an optimizer with master weights are added to the weights unchanged.

    u = sub (round m) p           # the exact way from `p` to its rounded master
    p1 = add p (mul 0.4 u)        # this rounds to `p`, so training freezes

The next step cannot make up for that. All it sees is the rounded `p1`, from which neither the scale
can be told, nor whether the weights were loaded or edited on purpose. So the step's graph is read.
Other uses of an update, such as logging its norm, do no harm.
"""

import inspect
import traceback
import warnings
from collections.abc import Sequence

import jax.numpy as jnp
import optax
from jax.extend.core import jaxprs_in_params

from offload_opt import _lines
from offload_opt._compiler.analysis import rules
from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._compiler.tracing import control_flow, trace

SCOPE = "exact_update"
"""Names the subtraction that makes an update, and the optimizer's own trial of adding it."""
_CHANGED = (
    "With master_dtype, an update is the exact change that takes a parameter to its rounded "
    "master weight, so scaling or otherwise changing it afterwards can freeze training. Put "
    "every transformation inside: offload(optax.chain(optimizer, later), master_dtype=...)."
)
_UNCHECKED = (
    f"{_CHANGED} These updates leave their jit before they are seen to reach their parameters, so "
    "that cannot be checked. Call tx.apply, or update and optax.apply_updates under one jit."
)
_COPIES = ("convert_element_type", "copy", "device_put", "optimization_barrier", "pvary", "reshard")
"""Each result has the numbers of the operand at its position."""

_Updates = dict[Node, bool]
"""The updates in an array, by the subtraction that made each, and whether it has been changed."""


def check_step(graph: Graph) -> None:
    """Raises if a whole step adds a changed update. Warns if it leaves the adding to its caller."""
    if returns_updates(graph):
        line = _lines.caller()
        warnings.warn_explicit(_UNCHECKED, UserWarning, line.file, line.number)


def returns_updates(graph: Graph) -> bool:
    """Whether it returns one that it has not added. Raises if it adds one only after a change."""
    flow = _Flow()
    flow.follow(graph)
    if flow.added_changed - flow.added_exactly:
        raise ValueError(_CHANGED)
    return not flow.added_exactly.issuperset(flow.updates_in(graph.outputs))


class _Flow:
    """Follows updates and parameters, also through calls, branches and one turn of each loop."""

    def __init__(self) -> None:
        self.added_exactly: set[Node] = set()
        self.added_changed: set[Node] = set()
        self._updates: dict[Value, _Updates] = {}
        self._originals: dict[Value, Value] = {}

    def updates_in(self, values: Sequence[Value]) -> _Updates:
        found: _Updates = {}
        for value in values:
            for update, is_changed in self._updates.get(value, {}).items():
                found[update] = is_changed or found.get(update, False)
        return found

    def follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            if bodies := _bodies(node):
                for body, operands in bodies:
                    self._copy(operands, body.inputs)
                    self.follow(body)
                    self._copy(body.outputs, node.outputs)
            elif node.name in _COPIES or rules.is_view(node):
                self._copy(node.inputs, node.outputs)
            elif node.name == "sub" and _is_in_scope(node):
                self._updates[node.outputs[0]] = {node: False}
            elif (updates := self.updates_in(node.inputs)) and not _uses_up(node):
                self._read(node, updates)

    def _original(self, value: Value) -> Value:
        """What it is a cast, a view or a copy of. A parameter stays itself when it is updated."""
        return self._originals.get(value, value)

    def _copy(self, sources: Sequence[Value], copies: Sequence[Value]) -> None:
        for source, copy in zip(sources, copies, strict=False):
            self._originals[copy] = self._original(source)
            self._updates[copy] = self.updates_in([source, copy])  # It may have several branches.

    def _read(self, node: Node, updates: _Updates) -> None:
        operands = list(map(self._original, node.inputs))
        if node.name in ("add", "sub"):
            for update, is_changed in list(updates.items()):
                if (parameter := self._original(update.inputs[1])) in operands:
                    (self.added_changed if is_changed else self.added_exactly).add(update)
                    self._originals[node.outputs[0]] = parameter
                    del updates[update]
        # A sum with another optimizer's update keeps ours, as does a choice between it and none.
        # `optax.MultiSteps` makes that choice by multiplying with a boolean.
        is_masking = node.name == "mul" and any(x.aval.dtype == jnp.bool_ for x in operands)
        is_arithmetic = rules.is_elementwise(node) or node.name == "dot_general"
        if is_arithmetic and not is_masking and node.name not in ("add", "select_n"):
            updates = dict.fromkeys(updates, True)
        self._updates.update(dict.fromkeys(node.outputs, updates))


def _bodies(node: Node) -> list[tuple[Graph, list[Value]]]:
    """The graphs that give a node's results, each with the operands that it takes."""
    if node.update:
        return [(node.update.graph, node.inputs)]
    if node.bodies:
        found = list(control_flow.bodies_with_operands(node))
        return found[1:] if node.name == "while" else found
    called = map(trace.graph_of, jaxprs_in_params(node.eqn.params))
    return [(body, node.inputs) for body in called if len(body.inputs) == len(node.inputs)]


def _is_in_scope(node: Node) -> bool:
    return node.source is not None and SCOPE in str(node.source.name_stack)


def _uses_up(node: Node) -> bool:
    """Whether no update is left in its result: that of a norm, of a test, or of our own trial."""
    gives_booleans = all(getattr(x.aval, "dtype", None) == jnp.bool_ for x in node.outputs)
    return rules.is_total(node) or gives_booleans or _is_in_scope(node)


def warn_of_later_links() -> None:
    """Warns if the caller is in a `chain` or a `named_chain`, and is not its last link.

    That tells of the usual mistake as early as `init`. It is no error, because the later link may
    leave these updates alone. A chain tells its links nothing of each other, so this reads optax's
    local variables. `test_changing_updates_after_masters_warns` fails when their names change.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals is not optax.chain.__globals__:
            continue
        # A comprehension has a frame of its own, or on Python 3.12 shares its function's.
        names = {**(frame.f_back.f_locals if frame.f_back else {}), **frame.f_locals}
        kind = frame.f_code.co_qualname.partition(".")[0]
        if kind == "chain" and "fn" in frame.f_locals:
            is_last = names["fn"] is names["init_fns"][-1]
        elif kind == "named_chain" and "name" in frame.f_locals:
            is_last = names["name"] == names["transforms"][-1][0]
        else:
            continue
        if not is_last:
            warnings.warn(_CHANGED, stacklevel=3)
            return
