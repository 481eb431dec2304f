"""Finds the work on a scan's stacked gradients that can be done a layer at a time, in the scan.

g = scan(backward) w
s = mul g g               in the loop, a layer at a time
n = reduce_sum s          in the loop, as a running total
u = div g n               waits for every layer, so `g` exists whole
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence, Set

from scipy.cluster.hierarchy import DisjointSet

from offload_opt._backends import hints
from offload_opt._compiler.analysis import copies, rules, slicing
from offload_opt._compiler.analysis.slicing import Cut
from offload_opt._compiler.ir import Node, Value
from offload_opt._compiler.ir.graph import ancestors, derived, made_by
from offload_opt._compiler.ir.program import Obstacle
from offload_opt._compiler.step.flat_step import FlatStep
from offload_opt._compiler.step.obstacles import STACKED_IN_THE_STEP
from offload_opt._compiler.tracing import control_flow

Layered = tuple[Value, int]
"""An array, and its layer axis."""
_TAKING_APART = ("slice", "split", "squeeze", "unstack")


@dataclasses.dataclass(frozen=True)
class Layers:
    """The work that moves into a scan."""

    cuts: dict[Node, Cut] = dataclasses.field(default_factory=dict)
    """The nodes that run in the loop, in order. Some cheap ones also stay outside it."""
    sunk: Set[Node] = frozenset()
    """The nodes that run only there, such as those that depend on the scan."""
    gradients: Sequence[Value] = ()
    """The scan's stacked results, if the work is on those."""
    parked: Set[Value] = frozenset()
    """What the loop leaves in host memory for later work."""


@dataclasses.dataclass
class _Leaf:
    """The gradients of one leaf, and what the loop could do with them."""

    gradients: list[Value] = dataclasses.field(default_factory=list)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    helpers: dict[Node, Cut] = dataclasses.field(default_factory=dict)
    """Work on other stacks that `nodes` need, such as a moment's decay."""
    read: set[Layered] = dataclasses.field(default_factory=set)
    """The stacks that all those take from outside the loop."""
    made: list[Layered] = dataclasses.field(default_factory=list)
    waiting: set[Value] = dataclasses.field(default_factory=set)
    """What is made in the loop for work that cannot run there."""
    parked: set[Value] = dataclasses.field(default_factory=set)
    """The part of that which may wait on the host."""

    @property
    def stacks(self) -> list[Layered]:
        return [*self.read, *self.made]

    @property
    def uses_the_host(self) -> bool:
        return bool(self.parked) or any(value.host_typed for value, _ in self.stacks)


def find(flat: FlatStep, scan: Node) -> tuple[Layers, list[Obstacle]]:
    """Also returns why some of the scan's gradients will still exist whole."""
    return _Finder(flat, scan).choose()


class _Finder:
    """Works in three steps.

    1. Follows the gradients forwards, and cuts each node that treats the layers alone.
    2. Divides those nodes by leaf, and adds the earlier work that each leaf would need in the loop.
    3. Chooses the leaves that would hold less of the device, and finds out what hinders the others.
    """

    def __init__(self, flat: FlatStep, scan: Node) -> None:
        self.flat, self.scan, self.count = flat, scan, scan.turns
        self.nodes, self.returned = flat.graph.nodes, set(flat.graph.outputs)
        self.maker, self.readers = flat.graph.makers, flat.graph.readers
        self.late = derived(self.nodes, scan.outputs)
        self.gradients = control_flow.stacked_results(scan)
        self.axes: dict[Value, int] = {}
        """The layer axis of each value that could be made in the loop from its gradients."""
        self.cuts: dict[Node, Cut] = {}
        self._cut_each(self.nodes)
        if whole := set(filter(self._is_fetched_for_later, self.cuts)):
            self._cut_each([node for node in self.nodes if node not in whole])

    def _cut_each(self, nodes: list[Node]) -> None:
        self.axes, self.cuts = dict.fromkeys(self.gradients, 0), {}
        for node in nodes:
            if cut := self._cut(node):
                self.cuts[node] = cut
                if cut.output is not None:
                    self.axes[node.outputs[0]] = cut.output

    def _is_fetched_for_later(self, node: Node) -> bool:
        """Whether it fetches a stack that the loop would have to keep whole on the device."""
        if node.name != "device_put":
            return False
        for value in derived(list(self.cuts), node.outputs):
            is_read_later = any(x not in self.cuts for x in self.readers[value])
            is_whole = value.size == node.outputs[0].size and not value.host_typed
            if is_whole and (is_read_later or value in self.returned):
                return True
        return False

    def _cut(self, node: Node) -> Cut | None:
        position = next((at for at, v in enumerate(node.inputs) if v in self.axes), None)
        if position is None or node.update:
            return None
        axis = self.axes[node.inputs[position]]
        if copies.fetched_by(node, self.flat.results):
            return Cut((axis,), axis)  # In the loop, the update hands over the layer that it made.
        cut = slicing.from_operand(node, position, axis)
        if cut is None or not cut.divides(node, self.count):
            return None
        if not node.owner and any(value.host_typed for value in node.values):
            return None
        for value, axis in cut.reads(node):
            if value in self.late and (axis is None or self.axes.get(value) != axis):
                return None  # It needs more of the scan than this layer.
        return cut

    def choose(self) -> tuple[Layers, list[Obstacle]]:
        chosen, obstacles = list[_Leaf](), list[Obstacle]()
        for leaf in self._leaves():
            hindrance = self._hindrance(leaf)
            is_chosen = hindrance is None and self._saves_memory(leaf)
            if is_chosen:
                chosen.append(leaf)
            if self._is_trained(leaf) and (obstacle := hindrance or self._what_it_waits_for(leaf)):
                is_parked = is_chosen and bool(leaf.parked)
                obstacles.append(dataclasses.replace(obstacle, parked=is_parked))
        if not any(leaf.uses_the_host for leaf in chosen):
            return Layers(), obstacles
        cuts, parked = dict[Node, Cut](), set[Value]()
        for leaf in chosen:
            cuts |= leaf.helpers | {node: self.cuts[node] for node in leaf.nodes}
            parked |= leaf.parked
        ordered = {node: cuts[node] for node in self.nodes if node in cuts}
        sunk = ordered.keys() & self.cuts.keys()
        return Layers(ordered, sunk, self.gradients, parked), obstacles

    def _leaves(self) -> Iterator[_Leaf]:
        """Joins the gradients with the nodes on them that finish something."""
        finished = made_by(filter(self._finishes, self.cuts))
        useful = ancestors(list(self.cuts), finished)
        joined = DisjointSet([*self.axes, *useful])
        for node in useful:
            for value in filter(self.axes.__contains__, node.values):
                joined.merge(node, value)
        leaves: dict[object, _Leaf] = {}
        for gradient in self.gradients:
            leaves.setdefault(joined[gradient], _Leaf()).gradients.append(gradient)
        for node in useful:
            leaves[joined[node]].nodes.append(node)
        for leaf in leaves.values():
            self._add_helpers(leaf)
            self._add_results(leaf)
            yield leaf

    def _finishes(self, node: Node) -> bool:
        """Whether its result is worth making in the loop: it is final, or a reduction."""
        (result,) = node.outputs
        shrinks = result.size < max(value.size for value in node.inputs)
        return shrinks or result in self.flat.results or result in self.returned

    def _add_helpers(self, leaf: _Leaf) -> None:
        """Follows its other operands backwards, as far as their makers can be cut too."""
        pending = [(node, self.cuts[node]) for node in leaf.nodes]
        while pending:
            node, cut = pending.pop()
            for value, axis in cut.reads(node):
                if axis is None or value in self.late:
                    continue
                again = self._cut_of_maker(value, axis)
                if again is None or leaf.helpers.get(self.maker[value], again) != again:
                    leaf.read.add((value, axis))
                elif self.maker[value] not in leaf.helpers:
                    leaf.helpers[self.maker[value]] = again
                    pending.append((self.maker[value], again))

    def _cut_of_maker(self, value: Value, axis: int) -> Cut | None:
        """Only an update's own work, or cheap work, is worth doing again in the loop."""
        maker = self.maker.get(value)
        if not maker or value.host_typed or not (maker.owner or rules.is_cheap(maker)):
            return None
        cut = slicing.from_result(maker, axis)
        return cut if cut and cut.divides(maker, self.count) else None

    def _add_results(self, leaf: _Leaf) -> None:
        members = set(leaf.nodes)
        for value in [*leaf.gradients, *made_by(leaf.nodes)]:
            if value not in self.axes:
                continue
            leaf.made.append((value, self.axes[value]))
            later = [node for node in self.readers[value] if node not in members]
            # One update's result can be the next one's gradient, as a sum over micro-batches is.
            is_final = value in self.flat.results and value not in self.flat.facts.gradients
            if later and not is_final and value not in self.returned:
                leaf.waiting.add(value)
                if all(x.owner and x.owner.as_update().strategy.parks(value) for x in later):
                    leaf.parked.add(value)

    def _saves_memory(self, leaf: _Leaf) -> bool:
        """Whether the device would hold less than the gradients, or as much and gain overlap."""
        held = leaf.waiting - leaf.parked
        for value, _ in leaf.read:
            if not value.host_typed and value in self.maker and self.maker[value].owner:
                held.add(value)
        before = sum(value.nbytes for value in leaf.gradients)
        after = sum(value.nbytes for value in held)
        return after < before or (after == before and leaf.uses_the_host)

    def _hindrance(self, leaf: _Leaf) -> Obstacle | None:
        """Why a leaf cannot be cut into layers."""
        stacks, obstacle = leaf.stacks, functools.partial(Obstacle, leaf.gradients[0], self.scan)
        # A slice of a sharded axis would put a collective in host code.
        are_whole = self._layer_axes_are_whole(stacks)
        if not all(are_whole) or any(value.aval.sharding.spec[axis] for value, axis in stacks):
            return obstacle("its layer axis is sharded", "Shard another axis.")
        if not are_whole and any(hints.has_hidden_sharding(value.aval) for value, _ in stacks):
            return obstacle("its sharding cannot be seen", "Pass it to the step as an argument.")
        return None

    def _layer_axes_are_whole(self, stacks: list[Layered]) -> list[bool]:
        """For each of `stacks` whose sharding is known, whether each device has all its layers."""
        shards = self.flat.facts.shards
        known = [(value, axis) for value, axis in stacks if value in shards]
        if not known:  # Only the gradient is here. It is sharded like the parameter of its shape.
            axis_of_shape = {value.shape: axis for value, axis in stacks}
            for value in shards:
                if value.shape in axis_of_shape and self._is_read_by_an_update(value):
                    known.append((value, axis_of_shape[value.shape]))
        return [shards[value].shape[axis] == value.shape[axis] for value, axis in known]

    def _is_trained(self, leaf: _Leaf) -> bool:
        """Whether these results of the scan reach an update as they are. Activations do not."""
        size = leaf.gradients[0].size
        alike = [node for node in self.nodes if all(value.size == size for value in node.outputs)]
        reached = derived(alike, leaf.gradients)
        if any(self._takes_layers_apart(x) for v in reached for x in self.readers[v]):
            apart = [x for x in self.nodes if x.name in _TAKING_APART or rules.is_view(x)]
            reached = derived(apart, reached)
        return any(map(self._is_read_by_an_update, reached))

    def _is_read_by_an_update(self, value: Value) -> bool:
        return any(node.owner for node in self.readers[value])

    def _takes_layers_apart(self, node: Node) -> bool:
        """True of the gradient of `jnp.stack`."""
        is_one_layer = node.outputs and node.outputs[0].size * self.count == node.inputs[0].size
        return node.name in _TAKING_APART and bool(is_one_layer) and not node.owner

    def _what_it_waits_for(self, leaf: _Leaf) -> Obstacle | None:
        """None if its gradient need not exist whole."""
        gradient, blocked = leaf.gradients[0], self._first_that_cannot_be_cut(leaf)
        if blocked is None or not leaf.waiting:
            is_returned = not self.returned.isdisjoint(leaf.gradients)
            returned = Obstacle(gradient, self.scan, "the step returns it", "Return only its norm.")
            return returned if is_returned else None
        if self._takes_layers_apart(blocked):
            return Obstacle(gradient, blocked, *STACKED_IN_THE_STEP)
        awaited = [v for v in blocked.inputs if v in self.late and v not in self.axes]
        # The first reduction on the way names the cause better than the scalar work after it.
        behind = [x for x in ancestors(self.nodes, awaited) if not self.late.isdisjoint(x.inputs)]
        # Best is one on the gradients themselves, and then one inside an update.
        behind.sort(key=lambda x: (self.axes.keys().isdisjoint(x.inputs), not x.owner))
        cause = next((node for node in behind if node.name.startswith(("reduce", "dot"))), None)
        if cause:
            reason = f"it waits for a {cause.name} over all layers"
        else:
            cause, reason = blocked, f"{blocked.name} does not treat each layer alone"
        remedy = 'Inside the optimizer, and with gradients="host", it can wait on the host.'
        if cause.owner and cause.owner.as_update().strategy.parks_from:
            remedy = ""
        elif cause is blocked and not cause.owner:
            remedy = "Have one scan read the stack, as it is stored."
        return Obstacle(gradient, cause, reason, remedy)

    def _first_that_cannot_be_cut(self, leaf: _Leaf) -> Node | None:
        reached = set(leaf.gradients)
        for node in self.nodes:
            if reached.isdisjoint(node.inputs):
                continue
            if node not in self.cuts:
                return node
            reached.update(value for value in node.outputs if value in self.axes)
        return None
