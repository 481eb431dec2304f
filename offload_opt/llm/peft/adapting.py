"""From the LoRA settings to what a run trains, and to the values that it starts with.

Those may be an adapter in PEFT's format. What would not act as in PEFT is refused.
"""

import dataclasses
import math
import pathlib
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from offload_opt.llm.console import InputError
from offload_opt.llm.declaring import as_flag, checked
from offload_opt.llm.hub import loading
from offload_opt.llm.hub.pretrained import ADAPTER, ADAPTER_WEIGHTS, read_json
from offload_opt.llm.hub.stored import Entry, Stored, entries_in, without_vision
from offload_opt.llm.models import lora
from offload_opt.llm.models.aliases import PyTree
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.parts import DOWN, UP
from offload_opt.llm.peft import modules
from offload_opt.llm.peft.modules import PREFIX, WHOLE, Module
from offload_opt.llm.settings import Settings

_UNDERSTOOD = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
    # The tensors in the file show what these chose.
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    # These do not change what a trained adapter computes.
    *("base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version"),
    *("fan_in_fan_out", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # Others change the model too.
}
"""Any key that is in neither must be off."""
_FACTOR = re.compile(r"(.+?)(\.base_layer)?\.lora_A\.weight")


def adopted(settings: Settings) -> Settings:
    """With what `--from-adapter` says of itself. Flags may name another model or dropout."""
    if not (folder := settings.from_adapter):
        return settings
    config = _config(folder)
    rank, alpha = _rank_and_alpha(folder, config)
    own = {"lora": rank, "lora_alpha": alpha, "lora_dropout": config.get("lora_dropout")}
    own |= {"model": config.get("base_model_name_or_path") or None}
    own = checked(Settings, own, f"{folder / ADAPTER}: ")
    for name in settings.decided & {"lora", "lora_alpha"}:
        if getattr(settings, name) != own[name]:
            raise InputError(f"{folder} has {as_flag(name)} {own[name]:g}. Leave that flag out.")
    own = {name: value for name, value in own.items() if name not in settings.decided}
    stored = set(map(_plain_name, _entries(folder)))
    whole = tuple(x for x in WHOLE if WHOLE[x] in stored or x in settings.lora_modules_to_save)
    return dataclasses.replace(settings, **own, lora_modules_to_save=whole)


def options(settings: Settings, model: Decoder) -> lora.Options:
    """Raises InputError if the settings name what this model does not have."""
    if not settings.lora:
        return lora.Options()
    adapted = None
    if start := _start(settings, model):
        adapted = start.adapted
    elif settings.lora_target_modules:
        adapted = modules.targeted(model, settings.lora_target_modules)
    whole = (WHOLE[name] for name in settings.lora_modules_to_save)
    return lora.Options(
        scale=(settings.lora_alpha or settings.lora) / settings.lora,
        dropout=settings.lora_dropout,
        adapted=adapted,
        whole=frozenset(lora.whole_leaf(model, name) for name in whole),
    )


def first_params(settings: Settings, model: Decoder, weights: Stored, target: PyTree) -> PyTree:
    """The adapters and the leaves that are trained whole, like the abstract `target`."""
    assert settings.lora
    asked, key = options(settings, model), jax.random.key(settings.seed)
    params = jax.device_get(lora.init(model, settings.lora, key, asked.adapted))
    params |= loading.load(weights, model, {name: target[name] for name in asked.whole})
    start = _start(settings, model)
    return start.applied_to(params) if start else params


def _start(settings: Settings, model: Decoder) -> "_Start | None":
    folder, rank = settings.from_adapter, settings.lora
    return _Start(folder, model, rank) if folder and rank else None


def _entries(folder: pathlib.Path) -> dict[str, Entry]:
    path = folder / ADAPTER_WEIGHTS
    try:
        return {entry.name: entry for entry in entries_in(safe_open(path, "numpy"))}
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again.") from None


def _refuse(folder: pathlib.Path, what: str) -> NoReturn:
    raise InputError(
        f"The adapter in {folder} has {what}, which is not implemented. Merge it with PEFT's "
        "merge_and_unload(), and give the result as --model."
    )


def _config(folder: pathlib.Path) -> dict[str, Any]:
    for name in (ADAPTER, ADAPTER_WEIGHTS):
        if not (folder / name).is_file():
            raise InputError(
                f"{folder} has no {name}. Give a folder from PEFT's save_pretrained(). For an "
                "adapter on the Hub, run `hf download ID --local-dir FOLDER` first."
            )
    config = read_json(folder / ADAPTER)
    for key, value in sorted(config.items(), key=lambda item: item[0] != "peft_type"):
        if value and key not in _UNDERSTOOD and value not in _ALLOWED.get(key, ()):
            _refuse(folder, "DoRA (use_dora)" if key == "use_dora" else f"{key}={value!r:.60}")
    return config


def _rank_and_alpha(folder: pathlib.Path, config: dict[str, Any]) -> tuple[int, float]:
    """The greatest rank, and the alpha that gives it the scale that all modules must share."""
    try:
        rank, alpha = config["r"], config["lora_alpha"]
        ranks, alphas = (dict(config.get(f"{x}_pattern") or {}) for x in ("rank", "alpha"))
        pairs = [(rank, alpha)]
        pairs += [(ranks.get(name, rank), alphas.get(name, alpha)) for name in ranks | alphas]
        power = 0.5 if config.get("use_rslora") else 1
        scales = [alpha / rank**power for rank, alpha in pairs]
        rank, alpha = max(pairs)
        if not all(math.isclose(scale, scales[0]) for scale in scales):
            _refuse(folder, "a rank_pattern or alpha_pattern that gives modules different scales")
        return rank, alpha * rank ** (1 - power)
    except (ArithmeticError, KeyError, TypeError, ValueError):
        raise InputError(f"{folder / ADAPTER} needs numbers as its r and lora_alpha.") from None


class _Start:
    """The tensors of an adapter, checked against a model. They are read only when asked for."""

    def __init__(self, folder: pathlib.Path, model: Decoder, rank: int) -> None:
        self._folder, self._model, self._entries = folder, model, _entries(folder)
        self._shapes = {key: entry.shape for key, entry in self._entries.items()}
        self._modules = dict(self._with_factors(rank))
        self._whole = dict(self._saved_whole())
        known = {*self._modules, *map(_second, self._modules), *self._whole}
        if others := self._shapes.keys() - known:
            raise InputError(
                f"The adapter in {folder} has {min(others)}, which this model cannot take here. "
                "Check --model, or give as --model what PEFT's merge_and_unload() makes of them."
            )
        if not self._modules:
            raise InputError(f"{folder / ADAPTER_WEIGHTS} holds no adapter.")

    @property
    def adapted(self) -> frozenset[str]:
        return frozenset(x.name for module in self._modules.values() for x in module.tensors)

    def _with_factors(self, most_rank: int) -> Iterator[tuple[str, Module]]:
        """The key of each `A`, with its module."""
        tensors, by_name = lora.adaptable(self._model), {}
        for module in (*map(Module.of, tensors), *modules.fused(tensors)):
            # The key of fused experts does not say which parameter it is for, but the shapes do.
            name = module.name.rpartition(".")[0] if module.is_of_experts else module.name
            by_name.setdefault(name, []).append(module)
        for key, shape in self._shapes.items():
            found = _FACTOR.fullmatch(_plain_name(key))
            if not found or found[1] not in by_name:
                continue
            for module in by_name[found[1]]:
                rank = shape[0] // len(module.grid) if shape else 0
                shapes = shape, self._shapes.get(_second(key))
                if rank <= most_rank and shapes == module.shapes(rank):
                    yield key, module
                    break
            else:
                self._misfit(key)

    def _saved_whole(self) -> Iterator[tuple[str, str]]:
        for key, shape in self._shapes.items():
            if (name := _plain_name(key)) in WHOLE.values():
                if shape != (self._model.vocab, self._model.width):
                    self._misfit(key)
                yield key, name

    def _misfit(self, key: str) -> NoReturn:
        raise InputError(
            f"The adapter in {self._folder} does not fit this model: it has {key}, shaped "
            f"{list(self._shapes[key])}. Give the model that it was trained on as --model."
        )

    def _require_to_stay_tied(self) -> None:
        """PEFT unties the embedding from the head when it trains either, unless told not to."""
        if not (self._model.tied and self._whole):
            return
        first, *others = (self._entries[key].read() for key in self._whole)
        keeps_tied = not others and _config(self._folder).get("ensure_weight_tying")
        if not (keeps_tied or (others and np.array_equal(first, others[0]))):
            _refuse(self._folder, "modules_to_save that untie the model's head from its embedding")

    def applied_to(self, params: PyTree) -> PyTree:
        """With its values in place of those of `params`. A smaller rank is filled up with zeros."""
        self._require_to_stay_tied()
        layers = {name: np.zeros(x.shape, x.dtype) for name, x in params["layers"].items()}
        for key, module in self._modules.items():
            for tensor, factors in module.unpack(self._read(key), self._read(_second(key))):
                for end, factor in zip((DOWN, UP), factors, strict=True):
                    corner = *tensor.index, *map(slice, factor.shape)
                    layers[tensor.path[-1] + end][corner] = factor
        whole = {}
        for key, name in self._whole.items():
            leaf = lora.whole_leaf(self._model, name)
            values = self._read(key).astype(params[leaf].dtype)
            whole[leaf] = values.T if leaf == "head" else values
        return params | whole | {"layers": layers}

    def _read(self, key: str) -> np.ndarray:
        values = self._entries[key].read().astype(np.float32)
        if not np.isfinite(values).all():
            raise InputError(f"{key} in {self._folder} is not finite. Give an earlier adapter.")
        return values


def _second(key: str) -> str:
    return key.replace(".lora_A.", ".lora_B.")


def _plain_name(key: str) -> str:
    return without_vision(key.removeprefix(PREFIX))
