"""From the LoRA settings to what a run trains, and to the values that it starts with."""

import jax

from offload_opt.llm.hub import loading
from offload_opt.llm.hub.stored import Stored
from offload_opt.llm.models import lora
from offload_opt.llm.models.aliases import PyTree
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.peft import modules
from offload_opt.llm.peft.reading import Start
from offload_opt.llm.settings import Settings


def options(settings: Settings, model: Decoder) -> lora.Options:
    """Raises InputError if the settings name what this model does not have."""
    if not settings.lora:
        return lora.Options()
    adapted = None
    if start := _start(settings, model):
        adapted = start.adapted
    elif settings.lora_target_modules:
        adapted = modules.targeted(model, settings.lora_target_modules)
    whole = (modules.WHOLE[name] for name in settings.lora_modules_to_save)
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


def _start(settings: Settings, model: Decoder) -> Start | None:
    folder, rank = settings.from_adapter, settings.lora
    return Start(folder, model, rank) if folder and rank else None
