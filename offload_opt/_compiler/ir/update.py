"""An update: a function with state on the host, and what is known of the step around it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jax.sharding import PartitionSpec, Sharding

from offload_opt._compat import Array, Shape
from offload_opt._compiler.ir.graph import Graph, Names, Value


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
class Workload:
    """The bytes that one task moves, for choosing between host compute and streaming."""

    link_if_host: int
    link_if_streamed: int
    """Both count one direction where the two are used at once, and otherwise their sum."""
    host_memory: int
    """Read and written by the CPU if the task runs there."""


@dataclasses.dataclass(frozen=True)
class Strategy:
    """The choices that the compiler leaves to its caller."""

    choose_streamed: Callable[[Sequence[Workload]], Sequence[bool]] | bool = False
    """Which of the tasks that could run on the host to stream instead; or all, or none."""
    control_flow: str = "auto"
    """"auto", "inside" host regions, "around" them, or "device", which streams the state."""
    wire_dtype: np.dtype | None = None
    parks_from: int | None = None
    """Gradients of this many elements wait for other gradients in host memory. None: never."""
    limits: Limits = Limits()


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
    warning: str | None = None
    """What to tell a caller who does anything else with it first."""


@dataclasses.dataclass(frozen=True)
class Shard:
    """What each device holds of an array whose sharding is known."""

    shape: Shape
    spec: PartitionSpec | None
    """None for a sharding that names no mesh."""


@dataclasses.dataclass(frozen=True)
class Window:
    """Says that an input is one slice of the operand, which has length one along `axis`."""

    whole: Value
    axis: int
    shard: Shard | None = None
    """That of the whole, for a loop whose operands do not tell it to the partitioner."""


@dataclasses.dataclass(frozen=True)
class Slices:
    """For an update that is one turn of a loop. It takes and returns whole arrays."""

    index: Value
    windows: Mapping[Value, Window]
    writes: Mapping[int, Value]
    """By position, the results that are written over an input's slice."""


def _empty() -> dict:
    return dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Update:
    """What a marker holds. Its graph is typed as if nothing were offloaded."""

    graph: Graph
    ports: Ports
    strategy: Strategy = Strategy()
    kept: frozenset[Value] = frozenset()
    """Inputs that the caller still needs, so that their buffers cannot take a result."""
    weights: frozenset[Value] = frozenset()
    """Inputs that hold weights. Nothing made from them crosses the link in a narrower type."""
    replaces: Mapping[Value, Value] = _empty()
    """For results in host memory, the state that each replaces."""
    sharded_like: Mapping[int, Value] = _empty()
    """By position, the input whose sharding a result takes, so that the next step looks alike."""
    sums: Mapping[Value, Sum] = _empty()
    """Later transfers wait for a copy of each sum, which XLA merges with the caller's. So each
    result is used up before the next one comes."""

    gradients: frozenset[Value] = frozenset()
    slices: Slices | None = None
    overlapped: bool = False
    """Whether its last transfers should run beside whatever the caller does next."""
    in_step: bool = False
    """Whether it is compiled with the whole step, whose schedule our XLA pass may then change."""
    follows: Sequence[Value] = ()
    """Inputs that an earlier update made. XLA must not merge its host calls with this one's."""

    check_shardings: Callable[[Mapping[Value, Sharding | None]], None] | None = None
    """Raises if the inputs' shardings, as far as they are known, do not suit each other."""

    ready: Mapping[Value, float] = _empty()
    """Ranks the inputs by when they will exist. 0, or absent, for those that already do."""
    precursors: Mapping[Value, Value] = _empty()
    """For some inputs, the array that the caller computes just before. It is an input too."""
    shards: Mapping[Value, Shard] = _empty()
    """For the inputs whose sharding is known."""
    host_typed: frozenset[Value] = frozenset()
    """The inputs that really arrive with a host's type, whatever the ports say."""

    def with_inputs(self, extra: Sequence[Value], **changes: object) -> "Update":
        """With more operands, which its graph does not read."""
        graph = Graph([*self.graph.inputs, *extra], self.graph.nodes, self.graph.outputs)
        ports = Ports([*self.ports.inputs, *[False] * len(extra)], self.ports.outputs)
        return dataclasses.replace(self, graph=graph, ports=ports, **changes)

    def results(self) -> list[Value]:
        """What it returns: the graph's outputs, or the arrays that they are written into."""
        slices, outputs = self.slices, enumerate(self.graph.outputs)
        return [
            slices.windows[slices.writes[at]].whole if slices and at in slices.writes else v
            for at, v in outputs
        ]

    def __repr__(self) -> str:
        return f"Update({len(self.graph.nodes)} nodes)"

    def __str__(self) -> str:
        sides = zip(self.graph.ends, [*self.ports.inputs, *self.ports.outputs], strict=True)
        return self.graph.show(Names({value for value, on_host in sides if on_host}))
