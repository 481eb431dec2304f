"""Keeps a rewritten module's layouts and memory spaces.

XLA rebuilds the signature of a returned module from its entry's parameters and root. Their shapes
do not say which arrays are in host memory, so these functions write the signature into them.
"""

from offload_opt._hlo import editing, proto
from offload_opt._hlo.proto import Message


def keep_results(module: Message) -> bool:
    """False if it cannot. Only a tuple takes a memory space without moving an array there."""
    root = proto.root(proto.entry(module))
    if root.opcode == "tuple":
        root.shape.CopyFrom(module.host_program_shape.result)
    return root.shape == module.host_program_shape.result


def keep_parameters(module: Message) -> None:
    """For a module that has no layouts yet. Later, it would undo the donation of host arrays."""
    main = proto.entry(module)
    numbers = proto.unused_ids(main)
    for parameter in [i for i in main.instructions if i.opcode == "parameter"]:
        declared = module.host_program_shape.parameters[parameter.parameter_number]
        if parameter.shape == declared:
            continue
        # Its readers would inherit the memory space, so they get a barrier with the old shape.
        barrier = main.instructions.add(
            name=f"{parameter.name}.plain",
            opcode="opt-barrier",
            id=parameter.id,
            shape=parameter.shape,
            operand_ids=[next(numbers)],
        )
        parameter.id = barrier.operand_ids[0]
        parameter.shape.CopyFrom(declared)
    editing.sort(main)
