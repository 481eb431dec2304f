"""The modules that PEFT would adapt, and how their factors map to those of our matrices."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from offload_opt.llm.console import InputError
from offload_opt.llm.models import lora
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.tensors import EMBEDDING, HEAD, Tensor

PREFIX = "base_model.model."
ALL_LINEAR = "all-linear"
WHOLE = {"embed_tokens": EMBEDDING, "lm_head": HEAD}
"""The modules that can be trained beside the adapters, with their tensors."""
Factors = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Module:
    """What has one pair of factors in PEFT's file: `A`, which comes first, and `B`."""

    name: str
    grid: Sequence[Sequence[Tensor]]
    """For each expert, or just once, the matrices whose outputs it joins."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Module":
        return cls(tensor.name.removesuffix(".weight"), [[tensor]])

    @property
    def tensors(self) -> list[Tensor]:
        return list(itertools.chain(*self.grid))

    @property
    def is_of_experts(self) -> bool:
        """Then it is a parameter with an axis for the experts, which PEFT wraps in another way."""
        return len(self.grid) > 1

    def shapes(self, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of `A` and `B`."""
        joined, ranks = self.grid[0], rank * len(self.grid)
        return (ranks, joined[0].shape[0]), (sum(x.shape[1] for x in joined), ranks)

    @property
    def _outputs(self) -> list[int | slice]:
        """Where those of each joined matrix lie among the module's. They may alternate."""
        joined = self.grid[0]
        return [x.within.part[-1] if x.within and len(joined) > 1 else slice(None) for x in joined]

    def pack(self, factors: dict[str, Factors]) -> Factors:
        """Joined matrices each keep their own factors, so their ranks add up."""
        a, b = [], []
        for joined in self.grid:
            downs, ups = zip(*(factors[tensor.name] for tensor in joined), strict=True)
            a.append(np.concatenate(downs, axis=1).T)
            outputs, rank = sum(up.shape[1] for up in ups), len(ups[0])
            spread = np.zeros((outputs, len(ups), rank), ups[0].dtype)
            for number, (own, up) in enumerate(zip(self._outputs, ups, strict=True)):
                spread[own, number] = up.T
            b.append(spread.reshape(outputs, -1))
        # The experts vary slowest along A's ranks, and fastest along B's.
        return np.concatenate(a), np.stack(b, axis=-1).reshape(len(b[0]), -1)

    def unpack(self, a: np.ndarray, b: np.ndarray) -> Iterator[tuple[Tensor, Factors]]:
        a, b = a.reshape(len(self.grid), -1, a.shape[1]), b.reshape(len(b), -1, len(self.grid))
        for expert, joined in enumerate(self.grid):
            for tensor, own in zip(joined, self._outputs, strict=True):
                yield tensor, (a[expert].T, b[own, :, expert].T)


def fused(tensors: Iterable[Tensor]) -> list[Module]:
    """As Transformers holds them: one parameter has the matrices of all of a layer's experts."""
    grids: dict[str, dict] = collections.defaultdict(lambda: collections.defaultdict(list))
    for tensor in tensors:
        name = tensor.within.name if tensor.within else Module.of(tensor).name
        grids[name][tensor.index].append(tensor)
    return [Module(name, list(grid.values())) for name, grid in grids.items()]


def beside_vision(name: str) -> str:
    """The name of a module of the language model, in a model that also has vision."""
    return re.sub(r"^model\.", "model.language_model.", name)


def targeted(model: Decoder, targets: Iterable[str]) -> frozenset[str]:
    """The tensors that `targets` name: by a module's last names, or by a regular expression."""
    modules = fused(lora.adaptable(model))
    chosen = set()
    for target in targets:
        if not (found := set(_targeted_by(target, modules))):
            known = {Module.of(x).name.rpartition(".")[2] for m in modules for x in m.tensors}
            raise InputError(
                f"--lora-target-modules {target!r:.80} names nothing that can take an adapter. "
                f"This model has {', '.join(sorted(known))}. For the embedding and the head, use "
                "--lora-modules-to-save."
            )
        chosen |= found
    for module in modules:
        if len({tensor.name in chosen for tensor in module.tensors}) > 1:
            raise InputError(
                f"--lora-target-modules names only a part of {module.name}, which is one matrix "
                "to Transformers. Name all of it, or none."
            )
    return frozenset(chosen)


def _targeted_by(target: str, modules: Iterable[Module]) -> Iterator[str]:
    try:
        pattern = re.compile(target)
    except re.error as error:
        raise InputError(f"--lora-target-modules {target!r:.80}: {error}.") from None

    def matches(name: str) -> bool:
        # PEFT takes an entry of a list as the end of a name, and a lone string as a pattern.
        spellings = name, beside_vision(name)
        return any(f".{x}".endswith(f".{target}") or pattern.fullmatch(x) for x in spellings)

    for module in modules:
        if module.is_of_experts:
            is_whole = matches(module.name) or matches(module.name.rpartition(".")[0])
        else:
            is_whole = matches(module.name) or target == ALL_LINEAR
        yield from (x.name for x in module.tensors if is_whole or matches(Module.of(x).name))
