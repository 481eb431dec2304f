"""Reads a call's arguments as `jax.jit` would: static, dynamic, donated, and where."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from offload_opt import _compat
from offload_opt._flat import Path, PyTree, label
from offload_opt._state import known, owners

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def _positional_names(fun: Callable[..., object]) -> list[str]:
    try:
        parameters = inspect.signature(fun).parameters.values()
    except (TypeError, ValueError):
        return []
    return [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]


class Choice:
    """The arguments that a pair of options chooses, such as `static_argnums` and its names."""

    def __init__(self, fun: Callable[..., object], numbers: Any = None, names: Any = None) -> None:
        self._keys: set[int | str] = set()
        for given in (numbers, names):
            if given is not None:
                is_several = isinstance(given, Iterable) and not isinstance(given, str)
                self._keys.update(given if is_several else [given])
        if numbers is None or names is None:  # As in `jax.jit`, either one implies the other.
            for both in enumerate(_positional_names(fun)):
                if not self._keys.isdisjoint(both):
                    self._keys.update(both)

    def holds(self, key: int | str, positional: int) -> bool:
        """`positional` counts the call's arguments, since a negative number is from their end."""
        return key in self._keys or (isinstance(key, int) and key - positional in self._keys)


class Argument(NamedTuple):
    """One dynamic leaf of a call."""

    name: str
    path: Path
    """Within its argument."""
    is_donated: bool
    asked: Any
    """Its entry of `in_shardings`, or None."""


@dataclasses.dataclass(frozen=True)
class Call:
    """One call's dynamic leaves, and everything else about it, which is hashable."""

    leaves: list[Any]
    structure: Any
    """Of `(args, kwargs)`, without the static ones."""
    static: tuple[tuple[int | str, type, object], ...]

    @classmethod
    def of(cls, args: tuple[object, ...], kwargs: dict[str, object], static: Choice) -> Call:
        named = [*enumerate(args), *sorted(kwargs.items())]
        fixed = {key: x for key, x in named if static.holds(key, len(args))}
        dynamic = (
            tuple(x for i, x in enumerate(args) if i not in fixed),
            {name: x for name, x in kwargs.items() if name not in fixed},
        )
        leaves, structure = jax.tree.flatten(dynamic)
        return cls(leaves, structure, tuple((key, type(x), x) for key, x in fixed.items()))

    def key(self) -> Hashable:
        """Holds the hash too: an object that was changed in place still equals itself."""
        try:
            return self.structure, self.static, hash((self.structure, self.static))
        except TypeError as error:
            raise ValueError(f"Static arguments must be hashable: {error}") from None

    def rebuild(self, leaves: Iterable[object]) -> tuple[list[object], dict[str, object]]:
        args, kwargs = self.structure.unflatten(leaves)
        args = list(args)
        for key, _, x in self.static:
            if isinstance(key, str):
                kwargs[key] = x
            else:
                args.insert(key, x)
        return args, kwargs

    def describe(
        self, fun: Callable[..., object], donated: Choice, in_shardings: PyTree
    ) -> list[Argument]:
        args, kwargs = self.structure.unflatten(self.leaves)
        if in_shardings is None:
            asked = iter([None] * len(self.leaves))
        elif kwargs:
            raise ValueError("Keyword arguments cannot be used together with in_shardings.")
        else:
            prefix = tuple(in_shardings) if isinstance(in_shardings, list) else in_shardings
            asked = iter(broadcast_shardings(prefix, args, "in_shardings"))

        args, kwargs = self.rebuild(self.leaves)
        names, fixed = dict(enumerate(_positional_names(fun))), {key for key, *_ in self.static}
        described = []
        for key, argument in [*enumerate(args), *sorted(kwargs.items())]:
            if key in fixed:
                continue
            root = key if isinstance(key, str) else names.get(key, f"args[{key}]")
            is_donated = donated.holds(key, len(args))
            for path, _ in jax.tree.leaves_with_path(argument):
                described.append(Argument(label(root, path), path, is_donated, next(asked)))
        return described


def broadcast_shardings(prefix: PyTree, tree: PyTree, option: str) -> list[Any]:
    """An entry of `prefix` for each leaf of `tree`."""
    entries: list[Any] = []

    def add(entry: object, subtree: PyTree) -> None:
        entries.extend([entry] * len(jax.tree.leaves(subtree)))

    try:
        jax.tree.map(add, prefix, tree, is_leaf=lambda x: x is None)
    except ValueError as error:
        raise ValueError(f"{option} must be a prefix of the pytree it describes: {error}") from None
    return entries


def committed(leaves: Sequence[Any], arguments: Sequence[Argument]) -> list[Any]:
    """Binds loose arguments to the devices of the others, where the step's results will be.

    The second step then looks like the first, and compiles nothing. NumPy batches stay loose.
    """
    leaves = list(map(_compat.retyped, leaves))
    loose = []
    for index, (x, argument) in enumerate(zip(leaves, arguments, strict=True)):
        asked = argument.asked if isinstance(argument.asked, Sharding) else None
        if isinstance(x, jax.ShapeDtypeStruct):
            if where := x.format if x.sharding else asked:
                leaves[index] = _compat.traceable(_compat.typed_struct(x, where))
        elif known.sharding_of(x) is None:
            is_batch = not (argument.is_donated or isinstance(x, jax.Array) or np.ndim(x) == 0)
            if asked:
                leaves[index] = jax.device_put(x, asked)
            elif argument.asked is None and not is_batch:
                loose.append(index)
    if loose and (bound := [x for x in leaves if isinstance(x, jax.Array) and x.committed]):
        home = owners.default_sharding(bound)
        for index in loose:
            leaves[index] = jax.device_put(leaves[index], home)
    return leaves
