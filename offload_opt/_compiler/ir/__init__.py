"""The records that the passes hand each other. Each prints with `str()`."""

from offload_opt._compiler.ir.graph import Graph, Node, Value
from offload_opt._compiler.ir.update import Facts, Ports, Shard, Slab, Strategy, Update

__all__ = ["Facts", "Graph", "Node", "Ports", "Shard", "Slab", "Strategy", "Update", "Value"]
