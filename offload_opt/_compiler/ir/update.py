"""An update: a function with state on the host, and what is known of the step around it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

import numpy as np
from jax.sharding import PartitionSpec, Sharding

from offload_opt._compat import Array, Shape, Type
from offload_opt._compiler.ir.graph import Graph, Names, Value


def _empty() -> dict:
    return dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Limits:
    """Sizes in bytes of one array a leaf, such as its gradient, summed over all shards."""

    groups: int = 64
    """A group holds about this fraction of the leaves, within the next two bounds."""
    smallest_group: int = 2**21
    largest_group: int = 2**28
    largest_whole_leaf: int = 2**30 - 1
    """Host work on a larger leaf is cut into pieces."""
    smallest_piece: int = 2**24
    pair_share: float = 1 / 32
    """Two host calls run at once if together they hold no more than this of all leaves."""
    idle_pair_share: float = 1 / 8
    """The same once all inputs exist. Each call then frees an input, so only the host grows."""
    step_share: float = 1 / 16
    most_calls: int = 8
    """In a whole step, up to this many calls run at once, within `step_share` of all leaves."""


@dataclasses.dataclass(frozen=True)
class Strategy:
    """The choices that the compiler leaves to its caller."""

    mode: str = "host"
    """Whether work on state runs on the "host", is "stream"ed, or either way by cost: "auto"."""
    control_flow: str = "auto"
    """Or "inside" host regions, "around" them, or on the "device", which streams the state."""
    wire_dtype: np.dtype | None = None
    parks_from: int | None = None
    """Gradients of this many elements wait for other gradients in host memory. None: never."""
    limits: Limits = Limits()

    def parks(self, gradient: Value) -> bool:
        return self.parks_from is not None and gradient.size >= self.parks_from


@dataclasses.dataclass(frozen=True)
class Ports:
    """Which operands and results of a graph, or of a control-flow node, are in host memory."""

    inputs: Sequence[bool]
    outputs: Sequence[bool]


@dataclasses.dataclass(frozen=True)
class Sum:
    """What the caller will do with a result: `add(parameter, result)`."""

    parameter: Value
    add: Callable[[Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class Shard:
    """What each device holds of an array whose sharding is known."""

    shape: Shape
    spec: PartitionSpec | None
    """None for a sharding that names no mesh."""


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of values, and their types do not show."""

    shards: Mapping[Value, Shard] = _empty()
    """For those whose sharding is known."""
    on_host: Set[Value] = frozenset()
    """These really arrive with a host's type, whatever an update's ports say."""
    kept: Set[Value] = frozenset()
    """The caller still needs these, so their buffers cannot take a result."""
    weights: Set[Value] = frozenset()
    """Nothing that is made from these crosses the link in a narrower type."""
    gradients: Set[Value] = frozenset()

    def carried_over(self, pairs: Iterable[tuple[Value, Value]]) -> "Facts":
        """The facts of new values, from pairs of a new value and the one that it stands for."""
        pairs = list(pairs)

        def standing_for(values: Set[Value]) -> Set[Value]:
            return {new for new, old in pairs if old in values}

        shards = {}
        for new, old in pairs:
            if old in self.shards and new.shape == old.shape:
                shards[new] = self.shards[old]
        return Facts(
            shards, *map(standing_for, (self.on_host, self.kept, self.weights, self.gradients))
        )

    def slab(self, whole: Value, axis: int, count: int) -> "Slab | None":
        """None if that axis is sharded, since a slice of it could need a collective."""
        shard = self.shards.get(whole)
        if whole.aval.sharding.spec[axis] or (shard and shard.shape[axis] != whole.shape[axis]):
            return None
        return Slab(whole, axis, count, shard and shard.spec)

    def __or__(self, other: "Facts") -> "Facts":
        return Facts(
            {**self.shards, **other.shards},
            self.on_host | other.on_host,
            self.kept | other.kept,
            self.weights | other.weights,
            self.gradients | other.gradients,
        )


@dataclasses.dataclass(frozen=True)
class Slab:
    """The part of an array that one turn of a loop works on: one of `count` along `axis`."""

    whole: Value
    axis: int
    count: int
    spec: PartitionSpec | None = None
    """How the whole is sharded. In a loop, the operands do not tell that to the partitioner."""

    @property
    def size(self) -> int:
        return self.whole.shape[self.axis] // self.count

    @property
    def type(self) -> Type:
        shape = list(self.whole.shape)
        shape[self.axis] = self.size
        return self.whole.aval.update(shape=tuple(shape))


@dataclasses.dataclass(frozen=True)
class Turn:
    """For an update that is one turn of a loop. It takes and returns whole arrays."""

    index: Value
    slabs: Mapping[Value, Slab]
    """The inputs of the graph that are only a part of their operand."""
    writes: Sequence[Value]
    """The inputs over whose slabs the first results are written."""
    has_room: bool = False
    """Whether the device can hold all of the turn's state at once. The backward pass sets the
    step's peak, so a turn of the forward pass can."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Update:
    """What a marker holds. Its graph is typed as if nothing were offloaded."""

    graph: Graph
    ports: Ports
    strategy: Strategy = Strategy()
    facts: Facts = dataclasses.field(default_factory=Facts)
    """Of its inputs."""
    replaces: Mapping[Value, Value] = _empty()
    """For results in host memory, the state that each replaces."""
    sharded_like: Mapping[int, Value] = _empty()
    """By position, the input whose sharding a result takes, so that the next step looks alike."""
    sums: Mapping[Value, Sum] = _empty()
    """Later transfers wait for a copy of each sum, which XLA merges with the caller's. So each
    result is used up before the next one comes."""

    turn: Turn | None = None
    overlapped: bool = False
    """Whether its last transfers should run beside whatever the caller does next."""
    in_step: bool = False
    """Whether it is compiled with the whole step, whose schedule our XLA pass may then change."""
    follows: Sequence[Value] = ()
    """Inputs that an earlier update made. XLA must not merge its host calls with this one's."""

    check_shardings: Callable[[Mapping[Value, Sharding | None]], None] | None = None
    """Raises if the inputs' shardings, as far as they are known, do not suit each other."""
    check_step: Callable[[Graph], None] | None = None
    """Raises or warns if the whole step does the wrong thing with the results."""

    ready: Mapping[Value, float] = _empty()
    """Ranks the inputs by when they will exist. 0, or absent, for those that already do."""
    precursors: Mapping[Value, Value] = _empty()
    """For some inputs, the array that the caller computes just before. It is an input too."""

    @property
    def state(self) -> list[Value]:
        """The inputs in host memory."""
        return list(itertools.compress(self.graph.inputs, self.ports.inputs))

    @property
    def new_state(self) -> list[Value]:
        """The results in host memory."""
        return list(itertools.compress(self.graph.outputs, self.ports.outputs))

    def with_graph(self, graph: Graph, **changes: object) -> "Update":
        return dataclasses.replace(self, graph=graph, **changes)

    def with_inputs(self, extra: Sequence[Value], **changes: object) -> "Update":
        """With more operands, which its graph does not read."""
        graph = Graph([*self.graph.inputs, *extra], self.graph.nodes, self.graph.outputs)
        ports = Ports([*self.ports.inputs, *[False] * len(extra)], self.ports.outputs)
        return self.with_graph(graph, ports=ports, **changes)

    def results(self) -> list[Value]:
        """What it returns: the graph's outputs, or the arrays that they are written into."""
        wholes = [self.turn.slabs[x].whole for x in self.turn.writes] if self.turn else []
        return wholes + self.graph.outputs[len(wholes) :]

    def __repr__(self) -> str:
        return f"Update({len(self.graph.nodes)} nodes)"

    def __str__(self) -> str:
        return self.graph.show(Names({*self.state, *self.new_state}))
