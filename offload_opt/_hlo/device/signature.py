"""Keeps a rewritten module's layouts and memory spaces.

XLA rebuilds the signature of a returned module from its entry's parameters and root. Their shapes
do not say which arrays are in host memory, so these functions write the signature into them.
"""

from offload_opt._hlo import editing
from offload_opt._hlo.view import Module


def keep_results(module: Module) -> bool:
    """False if it cannot. Only a tuple takes a memory space without moving an array there."""
    root = module.entry.root
    if root.op == "tuple":
        root.shape = module.declared_result
    return root.shape == module.declared_result


def keep_parameters(module: Module) -> None:
    """For a module that has no layouts yet. Later, it would undo the donation of host arrays."""
    main = module.entry
    for old in [i for i in main.listed if i.op == "parameter"]:
        if old.shape != (declared := module.declared_parameters[old.index]):
            new = editing.add_copy(main, old, ())
            new.name, new.shape = old.name, declared
            # Its readers would inherit the memory space, so they get a barrier with the old shape.
            editing.replace(old, "opt-barrier", new)
            old.name += ".plain"
    editing.sort(main)
