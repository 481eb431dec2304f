"""The two nodes by which a rewrite moves an array across the link.

Neither has a lowering. Each becomes an op of the program, and so is pinned like any other crossing.
"""

from collections.abc import Sequence

from jax.extend.core import Primitive

from offload_opt._compat import DEVICE, HOST, Array, Space, Type
from offload_opt._compiler.ir import Node, Slab

fetch_p, park_p = Primitive("offload_fetch"), Primitive("offload_park")


def fetch(stored: Array, *, after: Sequence[Array] = (), overlapped: bool = False) -> Array:
    """A device copy of a host array, which is not made until the arrays `after` exist.

    If it is `overlapped`, it starts then. If not, XLA chooses when.
    """
    return fetch_p.bind(stored, *after, slab=None, overlapped=overlapped)


def fetch_slab(stored: Array, index: Array, slab: Slab) -> Array:
    return fetch_p.bind(stored, index, slab=slab, overlapped=True)


def park(x: Array, space: Space) -> Array:
    """`x`, waiting in host memory. Its type shows `space`, which inside an update is the device."""
    return park_p.bind(x, slab=None, space=space)


def park_slab(gradient: Array, stack: Array, index: Array, slab: Slab) -> Array:
    """`stack`, which is in host memory, with one layer's `gradient` in it."""
    return park_p.bind(gradient, stack, index, slab=slab, space=HOST)


def is_parking(node: Node) -> bool:
    return node.eqn.primitive is park_p


@fetch_p.def_abstract_eval
def _fetched_type(stored: Type, *_: Type, slab: Slab | None, overlapped: bool) -> Type:
    return stored.update(shape=slab.type.shape if slab else stored.shape, memory_space=DEVICE)


@park_p.def_abstract_eval
def _parked_type(gradient: Type, *others: Type, slab: Slab | None, space: Space) -> Type:
    return (others[0] if slab else gradient).update(memory_space=space)
