"""Finds the work on a scan's stacked gradients that can be done a layer at a time, in the scan."""

import dataclasses
from collections.abc import Iterable, Iterator

from scipy.cluster.hierarchy import DisjointSet

from offload_opt._backends import hints
from offload_opt._compiler.analysis import rules, slicing
from offload_opt._compiler.analysis.slicing import Cut
from offload_opt._compiler.ir.graph import Node, Value, ancestors, derived, readers
from offload_opt._compiler.ir.program import Obstacle
from offload_opt._compiler.step.flat_step import FlatStep
from offload_opt._compiler.tracing import control_flow

Layered = tuple[Value, int]
"""An array, and its layer axis."""


@dataclasses.dataclass(frozen=True)
class Layers:
    scan: Node
    cuts: dict[Node, Cut]
    """The nodes that run in the loop, in order. Some cheap ones also stay outside it."""
    sunk: set[Node]
    """Those of them that depend on the scan, and so run only there."""
    parked: set[Value]
    """What the loop leaves in host memory for later work."""
    obstacles: list[Obstacle]


def find(flat: FlatStep, scan: Node) -> Layers:
    return _Finder(flat, scan).choose()


class _Finder:
    def __init__(self, flat: FlatStep, scan: Node) -> None:
        self.flat, self.scan, self.count = flat, scan, scan.eqn.params["length"]
        self.nodes = flat.graph.nodes
        self.maker = {value: node for node in self.nodes for value in node.outputs}
        self.readers, self.returned = readers(flat.graph), set(flat.graph.outputs)
        self.late = derived(self.nodes, scan.outputs)
        self.seeds = control_flow.stacked_results(scan)
        self.axes = dict.fromkeys(self.seeds, 0)
        """The layer axis of each value that could be made in the loop from its gradients."""
        self.cuts: dict[Node, Cut] = {}
        for node in self.nodes:
            if cut := self._cut(node):
                self.cuts[node] = cut
                if cut.output is not None:
                    self.axes[node.outputs[0]] = cut.output

    def _cut(self, node: Node) -> Cut | None:
        position = next((at for at, v in enumerate(node.inputs) if v in self.axes), None)
        if position is None or node.update:
            return None
        cut = slicing.from_operand(node, position, self.axes[node.inputs[position]])
        if cut is None or (
            cut.output is not None and node.outputs[0].shape[cut.output] % self.count
        ):
            return None
        if node not in self.flat.owner and any(value.host_typed for value in node.values):
            return None
        for value, axis in zip(node.inputs, cut.inputs, strict=True):
            if value in self.late and (axis is None or self.axes.get(value) != axis):
                return None
        return cut

    def choose(self) -> Layers:
        cuts, parked, obstacles, holds_state = {}, set(), [], False
        for seeds, nodes in self._lanes():
            members = set(nodes)
            helpers, wholes = self._helpers(nodes)
            made = [*seeds, *(node.outputs[0] for node in nodes if node.outputs[0] in self.axes)]
            waiting = [v for v in made if not members.issuperset(self.readers.get(v, ()))]
            # One update's result can be the next one's gradient, as a sum over micro-batches is.
            finished = set(self.flat.results) - self.flat.facts.gradients
            waiting = [v for v in waiting if v not in finished and v not in self.returned]
            parks = set(filter(lambda value: self._can_park(value, members), waiting))
            has_state = any(v.host_typed for v, _ in wholes) or any(v.host_typed for v in made)
            obstacle = self._refusal(
                seeds, made, wholes, set(waiting) - parks, has_state or bool(parks)
            )
            if obstacle is not None:
                obstacles += self._explain(seeds, waiting, obstacle)
                continue
            found = self._explain(seeds, waiting, "")
            obstacles += (dataclasses.replace(x, parked=bool(parks)) for x in found)
            cuts |= helpers | {node: self.cuts[node] for node in nodes}
            parked |= parks
            holds_state |= has_state or bool(parks)
        if not holds_state:
            return Layers(self.scan, {}, set(), set(), obstacles)
        ordered = {node: cuts[node] for node in self.nodes if node in cuts}
        return Layers(self.scan, ordered, ordered.keys() & self.cuts.keys(), parked, obstacles)

    def _lanes(self) -> Iterator[tuple[list[Value], list[Node]]]:
        """The gradients of each leaf, and the nodes on them that finish something."""

        def finishes(node: Node) -> bool:
            (result,) = node.outputs
            shrinks = result.size < max(value.size for value in node.inputs)
            return shrinks or result in self.flat.results or result in self.returned

        useful = ancestors(
            list(self.cuts), (node.outputs[0] for node in self.cuts if finishes(node))
        )
        joined = DisjointSet([*self.axes, *useful])
        for node in useful:
            for value in filter(self.axes.__contains__, node.values):
                joined.merge(node, value)
        lanes: dict[object, tuple[list[Value], list[Node]]] = {}
        for seed in self.seeds:
            lanes.setdefault(joined[seed], ([], []))[0].append(seed)
        for node in useful:
            lanes[joined[node]][1].append(node)
        return iter(lanes.values())

    def _helpers(self, nodes: Iterable[Node]) -> tuple[dict[Node, Cut], set[Layered]]:
        """Work on other stacks that `nodes` need, such as a moment's decay, and what it reads."""
        found: dict[Node, Cut] = {}
        wholes: set[Layered] = set()
        pending = [(node, self.cuts[node]) for node in nodes]
        while pending:
            node, cut = pending.pop()
            for value, axis in zip(node.inputs, cut.inputs, strict=True):
                if axis is None or value in self.late:
                    continue
                maker = self.maker.get(value)
                is_ours = (
                    maker
                    and not value.host_typed
                    and (maker in self.flat.owner or rules.is_cheap(maker))
                )
                again = slicing.from_result(maker, axis) if maker and is_ours else None
                if not (maker and again):
                    wholes.add((value, axis))
                elif maker not in found:
                    found[maker] = again
                    pending.append((maker, again))
                elif found[maker] != again:
                    wholes.add((value, axis))
        return found, wholes

    def _can_park(self, value: Value, members: set[Node]) -> bool:
        markers = [self.flat.owner.get(node) for node in self.readers[value] if node not in members]
        smallest = [x.update.strategy.parks_from if x and x.update else None for x in markers]
        return all(size is not None and value.size >= size for size in smallest)

    def _refusal(
        self,
        seeds: list[Value],
        made: list[Value],
        wholes: set[Layered],
        held: set[Value],
        offloads: bool,
    ) -> str | None:
        """Why a leaf is better left whole. An empty reason stands for the work that comes next."""
        stacks = [*wholes, *((value, self.axes[value]) for value in made)]
        if any(v.host_typed and v.shape[axis] != self.count for v, axis in stacks):
            return "no axis of its state is the scan's layers, as after a reshape"
        if refusal := self._sharding_refusal(stacks):
            return refusal
        computed = {
            v
            for v, _ in wholes
            if v in self.maker and not v.host_typed and self.maker[v] in self.flat.owner
        }
        before, after = (sum(v.nbytes for v in values) for values in (seeds, held | computed))
        return "" if after > before or (after == before and not offloads) else None

    def _sharding_refusal(self, stacks: list[Layered]) -> str | None:
        """A slice of a sharded axis would put a collective in host code."""
        shards = {value: shard.shape for value, shard in self.flat.facts.shards.items()}
        seen = [shards[v][axis] == v.shape[axis] for v, axis in stacks if v in shards]
        if (
            not seen
        ):  # Only the gradient is here, and it is sharded like the parameter of its shape.
            shapes = {v.shape: axis for v, axis in stacks}
            seen = [
                x[shapes[v.shape]] == v.shape[shapes[v.shape]]
                for v, x in shards.items()
                if v.shape in shapes and any(x in self.flat.owner for x in self.readers.get(v, ()))
            ]
        if not all(seen) or any(v.aval.sharding.spec[axis] for v, axis in stacks):
            return "its layer axis is sharded"
        if not seen and any(hints.has_hidden_sharding(v.aval) for v, _ in stacks):
            return "its sharding cannot be seen"
        return None

    def _explain(self, seeds: list[Value], waiting: list[Value], reason: str) -> list[Obstacle]:
        alike = [x for x in self.nodes if all(v.size == seeds[0].size for v in x.outputs)]
        reached = (self.readers.get(value, ()) for value in derived(alike, seeds))
        if not any(node in self.flat.owner for nodes in reached for node in nodes):
            return []
        if reason:
            return [Obstacle(seeds[0], self.scan, reason)]
        blocked = next((node for node in self._following(seeds) if node not in self.cuts), None)
        if blocked is None or not waiting:
            returned = any(seed in self.returned for seed in seeds)
            return [Obstacle(seeds[0], self.scan, "the step returns it")] if returned else []
        awaited = [
            value for value in blocked.inputs if value in self.late and value not in self.axes
        ]
        # The first reduction on the way names the cause better than the scalar work after it.
        behind = [
            node for node in ancestors(self.nodes, awaited) if not self.late.isdisjoint(node.inputs)
        ]
        behind.sort(key=lambda x: (self.axes.keys().isdisjoint(x.inputs), x not in self.flat.owner))
        cause = next((node for node in behind if node.name.startswith(("reduce", "dot"))), None)
        reason = (
            f"it waits for a {cause.name} over all layers"
            if cause
            else f"{blocked.name} does not treat each layer alone"
        )
        return [
            Obstacle(
                seeds[0], cause or blocked, reason, marker=self.flat.owner.get(cause or blocked)
            )
        ]

    def _following(self, seeds: list[Value]) -> Iterator[Node]:
        """The nodes that read `seeds`, or what the loop could make of them."""
        reached = set(seeds)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                yield node
                reached.update(value for value in node.outputs if value in self.axes)
