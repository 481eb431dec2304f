"""Where each tensor of a Hugging Face checkpoint lies in a decoder's parameters."""

import dataclasses
import functools
import operator

import numpy as np

from offload_opt._flat import PyTree


@dataclasses.dataclass(frozen=True)
class Tensor:
    """The tensor `name` is `leaf_at(path)[index]`, with its last two axes swapped or not."""

    name: str
    path: tuple[str, ...]
    index: tuple[int, ...] = ()
    transposed: bool = False

    def leaf(self, params: PyTree) -> PyTree:
        return functools.reduce(operator.getitem, self.path, params)

    def to_ours(self, array: np.ndarray) -> np.ndarray:
        """A view."""
        return array.swapaxes(-1, -2) if self.transposed else array

    def to_theirs(self, array: np.ndarray) -> np.ndarray:
        """A view."""
        return self.to_ours(array)

    def inside(self, prefix: str, path: tuple[str, ...], number: int) -> "Tensor":
        """One layer's tensor, as a part of the stack at `path`."""
        return Tensor(prefix + self.name, path + self.path, (number, *self.index), self.transposed)
