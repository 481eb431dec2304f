"""Sends a user's function to a child process, so that it means there what it means here.

cloudpickle copies what a closure captures. A copy of an object that is compared by identity, as a
checkpoint policy compares primitives, equals nothing, and no error says so.
"""

import copyreg
import importlib
import io
import marshal
import pickle
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

import cloudpickle
import jax
from jax.extend.core import Primitive

_Home = tuple[str, str]
"""The name of a module, and of one of its globals."""
_OF_THE_PROCESS = re.compile(
    r"platform|backend|pjrt|_devices?$|mock_|^jax_cpu_|cross_host|distributed|mtls|between_hosts"
    r"|cache|dump_ir|pgle|_guard|no_tracing|no_execution"
)
"""Settings for this process's devices, files and guards. The child has its own of those."""


def settings() -> dict[str, object]:
    """The calling thread's `jax.config`, as far as it can change a program."""
    values = jax.config.values
    return {name: value for name, value in values.items() if not _OF_THE_PROCESS.search(name)}


def adopt(wanted: Mapping[str, object]) -> None:
    """Takes over another process's `settings`. One that no loaded module defines has no effect."""
    for name, value in jax.config.values.items():
        if name in wanted and wanted[name] != value:
            jax.config.update(name, wanted[name])


def dumps(value: object) -> bytes:
    """For `pickle.loads`, in a process that can import what this one has."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            "plan compiles in another process, and cannot send it something that the function or "
            f"the optimizer captures: {str(error).rstrip('.')}. Define that at the top level of a "
            "module that can be imported, or make it inside the function."
        ) from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Sends a module's own objects by name, so that the child uses its own of them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._homes = _homes()

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, types.CodeType):  # cloudpickle would drop the name of its file.
            return marshal.loads, (marshal.dumps(obj),)
        home = self._homes.get(id(obj))
        if isinstance(obj, Primitive):
            if home is None:  # Its rules are in JAX's tables, so a copy would have none.
                raise pickle.PicklingError(f"the primitive {obj.name} belongs to no module")
            return _imported, home
        if home is None or isinstance(obj, type | types.FunctionType | types.ModuleType):
            return super().reducer_override(obj)
        if home[0].partition(".")[0] in ("jax", "jaxlib"):
            return _imported, home
        if _is_plain_and_unique(obj):
            # Its attributes go too, since the program may have changed them after the import.
            make, _, attributes, *_ = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            if make is copyreg.__newobj__:  # pyright: ignore[reportAttributeAccessIssue]
                return _imported_or_new, (*home, type(obj)), attributes
        return super().reducer_override(obj)


def _homes() -> dict[int, _Home]:
    """By `id`, where each global of an importable module was defined.

    Modules are listed as their imports end, so the first that holds an object is its maker.
    """
    copied = {"__main__", "__mp_main__", *cloudpickle.list_registry_pickle_by_value()}
    homes: dict[int, _Home] = {}
    for module_name, module in sys.modules.copy().items():
        if type(module) is types.ModuleType and module.__spec__ and module_name not in copied:
            for name, value in vars(module).copy().items():
                homes.setdefault(id(value), (module_name, name))
    return homes


def _is_plain_and_unique(obj: object) -> bool:
    """Whether it equals only itself, and leaves its pickling to Python, as a sentinel does."""
    kind = type(obj)
    inherited = ("__eq__", "__reduce__", "__reduce_ex__")
    is_plain = all(getattr(kind, name) is getattr(object, name) for name in inherited)
    is_special = kind in cloudpickle.Pickler.dispatch_table or hasattr(kind, "__setstate__")
    return is_plain and not is_special


def _imported(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


def _imported_or_new(module: str, name: str, kind: type) -> object:
    """An object that the program assigned to a module after its import is not there to find."""
    found = getattr(importlib.import_module(module), name, None)
    return found if type(found) is kind else object.__new__(kind)
