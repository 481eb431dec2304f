"""The step that the settings describe, planned for an absent card or fitted to this machine."""

import dataclasses
import functools

import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from offload_opt._finetune import fitting, optimizers, tuning
from offload_opt._finetune.console import InputError, say
from offload_opt._finetune.settings import Settings
from offload_opt._models import attention
from offload_opt._models.decoder import Decoder
from offload_opt._optimizer.transform import OffloadedTransformation
from offload_opt._tools.planner import decoders
from offload_opt._tools.planner import plan as planner
from offload_opt._training import muon
from offload_opt._training.choices import CHOICES
from offload_opt._training.step import Step, Task

_COMPILE_SECONDS = 900
_RATE, _LORA_RATE = 2e-5, 2e-4


def _default_rate(settings: Settings) -> float:
    return _LORA_RATE if settings.lora else _RATE


def rate(settings: Settings) -> optax.Schedule:
    return optimizers.schedule(settings, _default_rate(settings))


def _optimizer(settings: Settings) -> OffloadedTransformation:
    """A strategy then says what of it lives on the host."""
    masters = None if settings.dtype == "float32" or settings.lora else jnp.float32
    make = muon.on_stacks if settings.optimizer == "muon" else None
    return optimizers.build(settings, _default_rate(settings), masters, make)


def _rows(settings: Settings) -> decoders.Rows:
    return decoders.Rows(settings.batch, settings.seq_len, settings.accumulate, settings.pack)


def plan(settings: Settings, model: Decoder) -> None:
    try:
        job = decoders.prepare(
            *(model, _optimizer(settings), _rows(settings)),
            dtype=settings.dtype,
            rank=settings.lora,
            target=settings.plan,
            devices=settings.devices,
            host_memory=settings.host_memory,
            device_memory=settings.device_memory,
        )
        measure = functools.partial(planner.estimate, job, timeout=_COMPILE_SECONDS, progress=say)
        found = planner.compare(job, measure, settings.strategy)
    except (ImportError, ValueError) as error:
        raise InputError(error) from None
    say(str(found))
    if job.chip.platform == "cuda":
        say(f"\n{decoders.ATTENTION_NOTE}")
    if name := found.recommended:
        bits = " --state-bits 8" if settings.state_bits and not CHOICES[name].compact else ""
        say(f"\nIn this command, that is: --strategy {name}{bits}")


def fitted(settings: Settings, model: Decoder, mesh: Mesh) -> tuple[Decoder, Step]:
    """It is picked with plain attention, as a plan's is. cuDNN's takes over if that fits too."""
    rows, room = _rows(settings), fitting.device_room()
    model, in_pieces = rows.cut(model, mesh.size)
    if room is None:
        in_pieces &= fitting.has_ram_for_a_big_step(model, rows.tokens, settings.dtype)
    batch = tuple(x.update(sharding=tuning.sharding_of(mesh, x)) for x in rows.abstract_batch())
    tx = _optimizer(settings)

    def task_of(model: Decoder) -> Task:
        loss, params, frozen = decoders.trained(model, settings.dtype, mesh, settings.lora)
        return Task(loss, tx, params, batch, settings.accumulate, in_pieces, frozen, logs_norm=True)

    names = [settings.strategy] if settings.strategy else fitting.candidates(settings.mode)
    measure = functools.partial(fitting.measure, room=room) if room else None
    name, route = fitting.lightest(task_of(model), names, measure)
    if measure and not settings.pack and attention.has_cudnn(model, rows.length, settings.dtype):
        fused = dataclasses.replace(model, attention="cudnn")
        if not measure(Step(task_of(fused), CHOICES[name], route)).fit.missing:
            model = fused
    features = f" ({route})" if str(route) else ""
    say(f"Using --strategy {name}{features}. Attention: {model.attention}.")
    return model, Step(task_of(model), CHOICES[name], route)
