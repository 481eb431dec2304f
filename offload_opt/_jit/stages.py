"""`jax.stages` for `offload_opt.jit`: the user's argument order, around the compiled one."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax

from offload_opt import _compat
from offload_opt._flat import PyTree
from offload_opt._state.transfers import snapshot


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a user's call maps to `fn(donated_leaves, other_leaves) -> reordered_leaves`."""

    in_tree: Any
    out_tree: Any
    donated: list[int]
    kept: list[int]
    order: list[int]

    def arguments(self, leaves: Sequence[object]) -> tuple[list[object], list[object]]:
        return [leaves[i] for i in self.donated], [leaves[i] for i in self.kept]

    def merge(self, donated: Sequence[object], kept: Sequence[object]) -> list[object]:
        return _unsort([*donated, *kept], self.donated + self.kept)

    def run(self, program: Callable[..., Sequence[object]], leaves: Sequence[object]) -> PyTree:
        """Calls `program`, leaving to the caller any NumPy view of an array that it donates."""
        donated, kept = self.arguments(leaves)
        _compat.forget_views(donated)
        try:
            return self.results(program(donated, kept))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # A GPU refuses before it runs anything. The CPU backend makes the copy by itself.
            if "buffer with external reference" not in str(error):
                raise
        warnings.warn(
            "A NumPy view of donated host state is still alive, so this step copies the state. "
            "Delete what jax.device_get or np.asarray returned before the next step.",
            stacklevel=3,
        )
        return self.results(program(list(map(snapshot, donated)), kept))

    def results(self, flat: Sequence[object]) -> PyTree:
        return self.out_tree.unflatten(_unsort(flat, self.order))


def _unsort(items: Sequence[object], positions: Sequence[int]) -> list[object]:
    leaves: list[object] = [None] * len(items)
    for item, position in zip(items, positions, strict=True):
        leaves[position] = item
    return leaves


_OF_ARGUMENTS = ("args_info", "in_avals", "input_shardings", "input_formats")
_OF_RESULTS = ("out_info", "output_shardings", "output_formats")


class _Stage:
    """Everything that JAX's stage has, with its pytrees in the user's order."""

    def __init__(self, stage: Any, layout: Layout) -> None:
        self._stage, self._layout = stage, layout
        self.in_tree, self.out_tree = layout.in_tree, layout.out_tree

    def __getattr__(self, name: str) -> Any:
        if name == "_stage":
            raise AttributeError(name)
        if name == "donate_argnums":
            return tuple(self._layout.donated)
        value = getattr(self._stage, name)
        if name in _OF_ARGUMENTS:
            return self.in_tree.unflatten(self._layout.merge(*value[0]))
        return self._layout.results(value) if name in _OF_RESULTS else value


class Compiled(_Stage):
    def __call__(self, *args: object, **kwargs: object) -> PyTree:
        leaves, tree = jax.tree.flatten((args, kwargs))
        if tree != self.in_tree:
            raise TypeError(f"This function was compiled for arguments {self.in_tree}, not {tree}.")
        return self._layout.run(self._stage, leaves)


class Lowered(_Stage):
    def compile(self, *args: object, **kwargs: object) -> Compiled:
        return Compiled(self._stage.compile(*args, **kwargs), self._layout)


class Traced(_Stage):
    def lower(self, **kwargs: object) -> Lowered:
        return Lowered(self._stage.lower(**kwargs), self._layout)
