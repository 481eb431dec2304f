"""Makes donation safe under a `jit` that is not ours, such as a trainer's.

JAX gives a donated argument to the first result of its shape and dtype, whichever memory each is
in, and XLA aborts on a mixed pair. JAX has written its pairs into the module's `main` by the time
an update is lowered, so they can be put right there. See `test_jax_alone_pairs_across_memories`.
"""

import collections
import dataclasses
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jax.extend.mlir import ir

from offload_opt._compat import HOST_KIND

_PARTNER = "tf.aliasing_output"
_DONOR = "jax.buffer_donor"
"""Leaves the choice of a partner to XLA, which keeps to one memory."""


@dataclasses.dataclass(frozen=True)
class _Port:
    """An argument or a result of `main`."""

    type: Any
    attributes: dict[str, Any]

    @property
    def on_host(self) -> bool:
        kind = self.attributes.get("mhlo.memory_kind")
        return kind is not None and kind.value == HOST_KIND

    @property
    def has_sharding(self) -> bool:
        return "sdy.sharding" in self.attributes or "mhlo.sharding" in self.attributes

    @property
    def partner(self) -> int | None:
        return self.attributes[_PARTNER].value if _PARTNER in self.attributes else None

    @property
    def buffer(self) -> Hashable:
        """What must be equal for two ports to share memory."""
        names = ("sdy.sharding", "mhlo.sharding", "mhlo.layout_mode")
        return self.type, self.on_host, *map(self.attributes.get, names)


def keep_in_one_memory(module: Any, strayed: Sequence[Any]) -> None:
    """Pairs each donated argument of `module` with a result in its own memory, if JAX has not.

    Args:
      module: the MLIR module that is being lowered.
      strayed: the MLIR values of offloaded state that reach an update in device memory.
    """
    main = next((op for op in module.body.operations if _is_main(op)), None)
    if main is None or "arg_attrs" not in main.attributes:
        return
    arguments = _ports(main.type.inputs, main.attributes["arg_attrs"])
    results = _ports(main.type.results, main.attributes["res_attrs"])
    donated = (x for x in arguments if x.partner is not None or _DONOR in x.attributes)
    # The calls from `main` to an inner function do not exist yet, so only types can be compared.
    passed_in = collections.Counter(x.type for x in strayed if isinstance(x.owner, ir.Block))
    _refuse_state_that_stays(passed_in, results)
    if any(x.type in passed_in and not x.on_host for x in donated):
        warnings.warn(
            "Offloaded state is in device memory, where a restore or a trainer put it. This step "
            "needs room for it there, and returns it to the host. To avoid that, move it first: "
            "state = offload_opt.place(tx, state, params). For a trainer, see docs/guide.md.",
            stacklevel=1,
        )
    pairs = [(x, results[x.partner]) for x in arguments if x.partner is not None]
    if mixed := {x.type for x, result in pairs if x.on_host != result.on_host}:
        _pair_again(arguments, results, mixed)
        main.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(x.attributes) for x in arguments])


def _refuse_state_that_stays(passed_in: Mapping[Any, int], results: Sequence[_Port]) -> None:
    """`passed_in` counts, by type, the offloaded leaves that arrive in device memory."""
    for type_, count in passed_in.items():
        alike = [x for x in results if x.type == type_]
        # The new state and its parameter, each with a sharding that only out_shardings gives.
        is_returned = sum(x.has_sharding for x in alike) > count
        if is_returned and not any(x.on_host for x in alike):
            raise ValueError(
                "This step's out_shardings keep offloaded state in device memory, so nothing would "
                "be offloaded. Compile it with offload_opt.jit, which takes the same shardings and "
                "keeps the state on the host, or take the state's from offload_opt.abstract_state."
            )


def _is_main(op: Any) -> bool:
    return op.operation.name == "func.func" and op.attributes["sym_name"].value == "main"


def _ports(types: Sequence[Any], attributes: Sequence[Any]) -> list[_Port]:
    pairs = zip(types, attributes, strict=True)
    return [_Port(type_, {x.name: x.attr for x in found}) for type_, found in pairs]


def _pair_again(arguments: Sequence[_Port], results: Sequence[_Port], types: set[Any]) -> None:
    """In order, as JAX would if it told memories apart. One bad pair shifts all that follow it."""
    moving = [x for x in arguments if x.partner is not None and x.type in types]
    for argument in moving:
        del argument.attributes[_PARTNER]
    taken = {x.partner for x in arguments}
    free: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
    for index, result in enumerate(results):
        if index not in taken:
            free[result.buffer].append(index)
    for argument in moving:
        if partners := free[argument.buffer]:
            index = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), partners.popleft())
            argument.attributes[_PARTNER] = index
        else:
            argument.attributes[_DONOR] = ir.BoolAttr.get(True)
