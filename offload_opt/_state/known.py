"""What can be known of an array's sharding, even while it is being traced."""

from jax.sharding import Sharding

from offload_opt import _compat
from offload_opt._compat import Array
from offload_opt._compiler.tracing.trace import sharded_as_p


def sharded_as(x: Array, sharding: Sharding | None) -> Array:
    """The tracer `x`, with a note in its jaxpr of its sharding, which a type may hide."""
    if sharding is None or sharding.num_devices == 1:
        return x
    return sharded_as_p.bind(x, count=1, sharding=sharding)[0]


def sharding_of(x: object) -> Sharding | None:
    """Where an array, an abstract array or a noted tracer is bound to be. None if anywhere."""
    if isinstance(x, _compat.Tracer):
        found = _compat.producer(x)
        return found[0].params["sharding"] if found and found[0].primitive is sharded_as_p else None
    return getattr(x, "sharding", None) if getattr(x, "committed", True) else None


def is_on_host(x: object) -> bool:
    """For an array of any kind. An abstract one may say so only in its sharding."""
    if isinstance(x, _compat.Tracer):
        return _compat.type_of(x).memory_space == _compat.HOST
    return _compat.is_host_sharding(getattr(x, "sharding", None))
