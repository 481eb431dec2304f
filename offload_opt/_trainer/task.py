"""What is trained. A task holds no values and no devices, so it can go to another process."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from offload_opt import _compat
from offload_opt._compat import DEVICE_KIND, HOST_KIND
from offload_opt._flat import PyTree, is_array
from offload_opt._optimizer.transform import OffloadedTransformation, engine_of, offload
from offload_opt._state import checks, known
from offload_opt._state.options import Options
from offload_opt._trainer import extra_args, models
from offload_opt._trainer.models import Skeleton

AnyMesh = Mesh | AbstractMesh


@dataclasses.dataclass(frozen=True)
class Leaf:
    """An array without its values or its devices."""

    shape: tuple[int, ...]
    dtype: Any
    """NumPy's, or that of a random key."""
    spec: PartitionSpec | None
    on_host: bool = False

    @classmethod
    def of(cls, x: Any) -> "Leaf":
        if not (is_array(x) or isinstance(x, int | float)):
            raise TypeError(
                f"A batch holds arrays or ShapeDtypeStructs, not {x!r:.60}. Give one batch and not "
                "its loader, leave out any text, and let the loss close over its options."
            )
        dtype = jax.dtypes.canonicalize_dtype(getattr(x, "dtype", type(x)), True)
        spec = getattr(getattr(x, "sharding", None), "spec", None)
        return cls(tuple(getattr(x, "shape", ())), dtype, spec, known.is_on_host(x))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def as_weight(self, mesh: AnyMesh) -> jax.ShapeDtypeStruct:
        """Unless it has a spec, it is split along its largest axis that divides."""
        return self._on(mesh, sorted(range(len(self.shape)), key=lambda axis: -self.shape[axis]))

    def as_rows(self, mesh: AnyMesh) -> jax.ShapeDtypeStruct:
        return self._on(mesh, range(len(self.shape))[:1])

    def as_a_whole(self, mesh: AnyMesh) -> jax.ShapeDtypeStruct:
        return self._on(mesh, ())

    def _on(self, mesh: AnyMesh, axes: Sequence[int]) -> jax.ShapeDtypeStruct:
        spec = self.spec
        if spec is None:
            # On Explicit axes a sharding is part of the type, which the user's code must expect.
            names = tuple(name for name in mesh.auto_axes if mesh.shape[name] > 1)
            count = math.prod(mesh.shape[name] for name in names)
            axis = next((a for a in axes if names and self.shape[a] % count == 0), None)
            spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, names)
        kind = HOST_KIND if self.on_host else DEVICE_KIND
        sharding = NamedSharding(mesh, spec, memory_kind=kind)
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=sharding)


class Outcome(NamedTuple):
    """What a call of the loss gives, besides gradients."""

    loss: jax.Array
    aux: PyTree
    rest: list[jax.Array | None]
    """The model's other arrays. None for each that the call left as it was."""
    gradient_norm: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """Each array in it is a `Leaf`."""

    fn: Callable[..., Any]
    optimizer: optax.GradientTransformation
    options: Options
    """Of `offload`. A placement overrides some."""
    model: Skeleton
    params: PyTree
    rest: list[Leaf]
    batch: tuple[PyTree, ...]
    """One micro-batch."""
    frozen_model: Skeleton | None = None
    frozen: tuple[PyTree, list[Leaf]] | None = None
    accumulate: int = 1
    has_aux: bool = False
    takes_whole_batch: bool = False
    logs_norm: bool = False
    is_step: bool = False
    """Whether `fn` is a whole step of the user's, and not a loss."""
    tokens: int | None = None
    """In a whole step."""
    flops_a_token: float | None = None
    """That the model needs."""
    extra_args: tuple[str, ...] = ()
    """The keywords that the optimizer's `update` needs."""

    def traceable(self, mesh: AnyMesh) -> tuple[PyTree, "Given"]:
        """The abstract arguments of `outcome`, for one micro-batch and all on the device."""

        def typed(tree: PyTree, place: Callable[[Leaf, AnyMesh], jax.ShapeDtypeStruct]) -> PyTree:
            structs = jax.tree.map(lambda x: place(x, mesh), tree)
            return jax.tree.map(lambda x: _compat.abstract_type(x, _compat.DEVICE), structs)

        params, frozen = typed((self.params, self.frozen), Leaf.as_weight)
        rest, batch = typed(self.rest, Leaf.as_a_whole), typed(self.batch, Leaf.as_rows)
        return params, Given(rest, frozen, batch)

    def call(self, fn: Callable[..., Any], params: PyTree, given: "Given") -> tuple[Any, Any]:
        """`fn`'s result, given the arguments that the loss takes; and the model that it got."""
        model = self.model.join(params, given.rest)
        if self.frozen_model is None:
            return _called(fn, {"params": model}, given.batch), model
        frozen = self.frozen_model.join(*given.frozen)
        result = _called(fn, {"params": model, "frozen": frozen}, given.batch)
        models.require_still(self.frozen_model, frozen, given.frozen[1])
        return result, model

    def outcome(self, params: PyTree, given: "Given") -> Outcome:
        result, model = self.call(self.fn, params, given)
        if self.has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("With has_aux=True, the loss must return a pair: (loss, aux).")
        pair: tuple[Any, Any] = result if self.has_aux else (result, None)
        loss, aux = pair
        if not is_array(loss) or loss.shape:
            found = f"the shape {loss.shape}" if is_array(loss) else f"a {type(loss).__name__}"
            raise TypeError(
                f"The loss must be a scalar, and it gave {found}. To return more, pass "
                "has_aux=True and return (loss, aux)."
            )
        pairs = zip(self.model.rest_of(model), given.rest, strict=True)
        return Outcome(loss, aux, [None if new is old else new for new, old in pairs])


class Given(NamedTuple):
    """All that the loss reads, besides the weights that are trained."""

    rest: list[Any]
    frozen: Any
    batch: tuple[PyTree, ...]


def _called(fn: Callable[..., Any], weights: dict[str, Any], batch: tuple[PyTree, ...]) -> Any:
    try:
        return fn(*weights.values(), *batch)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # It came from inside.
            raise
        names = [*weights, *(f"batch[{at}]" for at in range(len(batch)))]
        raise TypeError(f"{error}. It is given ({', '.join(names)}).") from None


def describe(
    caller: str,
    fn: Callable[..., Any],
    params: Any,
    optimizer: optax.GradientTransformation,
    micro_batch: Sequence[PyTree],
    frozen: Any = None,
    **fields: Any,
) -> Task:
    """Checks the arguments that `plan` and `Trainer` share. `fields` are the task's own."""
    if not callable(fn):
        raise TypeError(f"{caller} needs a loss or a step function first, not {type(fn).__name__}.")
    checks.require_optimizer(optimizer, caller)
    model, weights, rest = models.split(params)
    if not (leaves := jax.tree.leaves(weights)):
        raise TypeError(f"{caller} needs floating-point arrays to train, and params has none.")
    if not isinstance(optimizer, OffloadedTransformation):
        is_narrow = any(jnp.dtype(x.dtype).itemsize < 4 for x in leaves)
        has_masters = is_narrow and not fields.get("is_step")
        optimizer = offload(optimizer, master_dtype=jnp.float32 if has_masters else None)
    if frozen is not None:
        fields["frozen_model"], *arrays = models.split(frozen)
        fields["frozen"] = jax.tree.map(Leaf.of, tuple(arrays))
    engine = engine_of(optimizer)
    weights, rest, batch = jax.tree.map(Leaf.of, (weights, rest, tuple(micro_batch)))
    if not fields.get("is_step"):
        fields["extra_args"] = needed = extra_args.needed_by(engine.inner, weights)
        if extra_args.calls_the_loss(needed) and fields.get("accumulate", 1) > 1:
            raise ValueError(
                "This optimizer calls the loss again in its update, as a line search does, so it "
                "needs the whole batch at once. Use accumulate=1."
            )
    return Task(fn, engine.inner, engine.options, model, weights, rest, batch, **fields)


def require_count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a whole number from 1, not {value!r:.40}.")
