"""Writes a run's adapters as PEFT's `save_pretrained` would."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from offload_opt.llm import processes
from offload_opt.llm.hub import loading
from offload_opt.llm.hub.stored import Stored
from offload_opt.llm.models import lora
from offload_opt.llm.models.aliases import PyTree
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.parts import DOWN
from offload_opt.llm.peft import modules
from offload_opt.llm.peft.modules import PREFIX, WHOLE, Module


@dataclasses.dataclass(frozen=True)
class Adapter:
    stored: Stored
    model: Decoder
    params: PyTree
    """The adapters, and the leaves that were trained whole."""
    options: lora.Options

    @property
    def rank(self) -> int:
        return next(x.shape[-1] for name, x in self.params["layers"].items() if name.endswith(DOWN))

    def _modules(self) -> list[Module]:
        """Experts are apart or fused as in the model's own files."""
        found = []
        for module in modules.fused(lora.adapted(self.model, self.options)):
            is_apart = not self.stored.located[module.tensors[0].name].part
            found += map(Module.of, module.tensors) if is_apart else [module]
        return found

    def _named(self, name: str) -> str:
        return modules.beside_vision(name) if "text_config" in self.stored.source.config else name

    def _whole(self) -> dict[str, str]:
        """The part of `WHOLE` that was trained. Of a tied model, that is both or neither."""
        trained = self.options.whole
        return {
            module: x for module, x in WHOLE.items() if lora.whole_leaf(self.model, x) in trained
        }

    def config(self) -> dict[str, Any]:
        own, alpha = self._modules(), round(self.options.scale * self.rank, 9)
        alpha = int(alpha) if alpha.is_integer() else alpha
        # Joined matrices have a higher rank, and a higher alpha keeps their scale.
        joined = {x.name.rpartition(".")[2]: len(x.grid[0]) for x in own if len(x.grid[0]) > 1}
        has_experts = any(".experts." in x.name for x in own)
        source = self.stored.source
        base = source.name if source.revision else str(source.files.path.resolve())
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "revision": source.revision,
            "inference_mode": True,
            "r": self.rank,
            "lora_alpha": alpha,
            "rank_pattern": {name: count * self.rank for name, count in joined.items()},
            "alpha_pattern": {name: count * alpha for name, count in joined.items()},
            # PEFT refuses to load adapters on experts along with dropout.
            "lora_dropout": 0.0 if has_experts else self.options.dropout,
            "bias": "none",
            "target_modules": self._targets([x for x in own if not x.is_of_experts], own),
            "target_parameters": self._targets([x for x in own if x.is_of_experts], own) or None,
            "modules_to_save": list(self._whole()) or None,
        } | ({"ensure_weight_tying": True} if self.model.tied and self._whole() else {})

    def _targets(self, wanted: Iterable[Module], own: Collection[Module]) -> list[str]:
        """The shortest names for `wanted` by which PEFT finds nothing that has no adapter."""
        with_adapters = {self.stored.located[x.name].name for m in own for x in m.tensors}
        taken = set()
        for name in self.stored.entries.keys() - with_adapters:
            if not name.startswith("mtp."):  # Transformers does not load those.
                # In Gemma 4's towers, a q_proj is a wrapper around a module named "linear".
                taken.update(_endings(name.removesuffix(".weight").removesuffix(".linear")))
            if name.endswith("experts.gate_up_proj"):  # PEFT also knows it by its parts' names.
                taken.update(("gate_proj", "up_proj"))
        found = set()
        for module in wanted:
            whole_name = self._named(module.name)
            found.add(next((x for x in _endings(whole_name) if x not in taken), whole_name))
        return sorted(found)

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        stacks = jax.tree.map(processes.whole, self.params["layers"])
        factors = {x.name: lora.factors(x, stacks) for x in lora.adapted(self.model, self.options)}
        own = self._modules()
        names = {module.name for module in own}
        for module in own:
            name = module.name
            if module.is_of_experts:  # The wrapper of the second parameter holds that of the first.
                name, _, parameter = name.rpartition(".")
                is_inner = parameter != "down_proj" and f"{name}.down_proj" in names
                name += ".base_layer" * is_inner
            for letter, factor in zip("AB", module.pack(factors), strict=True):
                yield f"{PREFIX}{self._named(name)}.lora_{letter}.weight", factor
        by_leaf = loading.tensors_by_leaf(self.model)
        for name in self._whole().values():
            (tensor,) = by_leaf[(lora.whole_leaf(self.model, name),)]
            values = tensor.turned(loading.fetched(self.params, tensor))
            yield PREFIX + self._named(name), values


def _endings(name: str) -> list[str]:
    """Its last name, its name within a layer, and its name among the layers."""
    prefixes = r"^.*\.", r"^.*?\.layers\.\d+\.", r"^.*?\.(?=layers\.)"
    return [re.sub(prefix, "", name) for prefix in prefixes]
