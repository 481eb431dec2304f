"""Tells a GPU's host code which of its results overwrite its operands.

XLA compiles each host call as a module of its own, and passes on nothing but the computation. So
`announce` writes the pairs into that computation's name, where `declare` finds them.
"""

import re
from collections.abc import Container, Iterator, Mapping

from offload_opt._hlo import editing, proto
from offload_opt._hlo.view import Alias, Computation, Instruction, Module

_PAIR = re.compile(r"\.result_(\d+)_over_(\d+)")


def announce(module: Module) -> bool:
    """For a scheduled program, whose buffers are settled. Says whether it changed."""
    changed = False
    for start in module.instructions():
        if (code := start.host_code) and (found := "".join(_host_pairs(start))):
            if len(start.callees[0].callers) > 1 or len(code.callers) > 1:
                raise RuntimeError(f"{start.name} shares its code with another host call")
            code.name += f".{proto.MARK}{found}"
            changed = True
    return changed


def _host_pairs(start: Instruction) -> Iterator[str]:
    for alias in start.aliases:
        on_host = start.shape.at((0, alias.operand)).on_host
        if on_host != start.shape.at(alias.result).on_host:
            raise RuntimeError(f"{start.name} shares a buffer between the host and the device")
        if on_host:
            yield f".result_{alias.result[1]}_over_{alias.operand}"


def declare(module: Module) -> dict[int, int]:
    """Tells XLA of the announced pairs. Returns the parameter that each such result overwrites."""
    pairs = {int(result): int(parameter) for result, parameter in _PAIR.findall(module.name)}
    if pairs and module.is_scheduled:
        raise RuntimeError(f"{module.name} is scheduled, and can no longer be updated in place")
    for result, parameter in pairs.items():
        editing.donate(module, Alias((result,), parameter))
    return pairs


def apply(module: Module, pairs: Mapping[int, int], loops: Container[Instruction]) -> None:
    """Makes the declared pairs safe. `loops` read each operand only at the index that they write.

    XLA has already decided on copies. So a result goes straight over its operand only if one of
    `loops` makes it and nothing else reads that operand. Others are copied there at the end.
    """
    main = module.entry
    root = _tuple_root(main)
    results, parameters = list(root.operands), main.parameters
    work = [i for i in main.listed if i is not root]
    for result, number in pairs.items():
        made = results[result]
        maker = made.operands[0] if made.op == "get-tuple-element" else made
        if not (maker in loops and set(parameters[number].users) <= {maker, root}):
            copy = editing.add(main, f"{made.name}.over.{number}", "copy", made.shape, [made])
            copy.waits_for, results[result] = list(work), copy
    root.set_operands(results)
    editing.sort(main)


def _tuple_root(main: Computation) -> Instruction:
    """The root, as a tuple of results. XLA makes a `cond` or a loop the root where it can."""
    old = main.root
    if old.op != "tuple":
        elements = [
            editing.add(main, f"{old.name}.result.{at}", "get-tuple-element", shape, [old], at)
            for at, shape in enumerate(old.shape.parts)
        ]
        main.root = editing.add(main, f"{old.name}.results", "tuple", old.shape, elements)
    return main.root
