"""One case of the timed suite. It runs in a process of its own, and prints one line of JSON."""

import dataclasses
import json
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import offload_opt
from benchmarks import cases, contenders, llama, pytorch, timing
from benchmarks.cases import Case
from offload_opt import hardware
from offload_opt.llm import Decoder, Rows, Training
from offload_opt.llm.fitting import machine
from offload_opt.llm.models import attention

Figures = dict[str, Any]
Prepared = tuple[Callable[[], Any], Figures]
"""A function that takes one step and returns its loss, and what is known before it runs."""
_RECORDS_A_ROW = 4


def fine_tuning(case: Case, model: Decoder) -> Prepared:
    """The step of `offload-opt finetune`, on packed rows."""
    if cards := machine.cards_to_come():
        machine.set_device_share(cards)
    if attention.fused_kernel_agrees(model, case.seq_len, jnp.bfloat16):
        model = model.run_with(attention="cudnn")
    rows = Rows(case.batch, case.seq_len, case.micro_batches or 1, packed=True)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))
    training = Training.of(model, rows, jnp.bfloat16, mesh)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This step may run out of memory")
        optimizer, strategy = contenders.adamw(clip=True), cases.STRATEGIES[case.contender]
        trainer = training.trainer(optimizer, strategy=strategy, progress=None)

    figures: Figures = {"placement": str(trainer.placement), "attention": model.execution.attention}
    if best := trainer.plan and trainer.plan.best:  # Nothing is modelled for the CPU.
        figures |= {"device_peak": best.device_peak, "host_peak": best.host_peak}
        figures |= {"modelled_seconds": best.step_seconds, "modelled_wait": best.added_seconds}
    trainer.load(_random_like(training.params))
    tokens = np.random.default_rng(0).integers(model.vocab, size=(rows.count, rows.length + 1))
    segments = np.indices(tokens.shape)[1] * _RECORDS_A_ROW // tokens.shape[1]
    batch = tokens.astype(np.int32), np.float32(rows.length), segments.astype(np.int32)
    return lambda: trainer.step(*batch), figures


def own_step(case: Case, model: Decoder) -> Prepared:
    contender = contenders.for_bfloat16(case.contender, case.clip)
    params = _random_like(model.parameters(jnp.bfloat16, case.stacked))
    tokens = jax.random.randint(jax.random.key(0), (case.batch, case.seq_len), 0, model.vocab)
    step = offload_opt.jit(llama.step(model, contender), donate_argnums=(0, 1))
    compiled = step.lower(
        params, offload_opt.abstract_state(contender.tx, params), tokens
    ).compile()
    report, state = offload_opt.audit(compiled), contender.tx.init(params)

    def take_step() -> jax.Array:
        nonlocal params, state
        params, state, (loss, _) = jax.block_until_ready(compiled(params, state, tokens))
        return loss

    figures = {"modelled_seconds": report.step_seconds, "modelled_wait": report.added_seconds}
    return take_step, figures | {"device_peak": report.peak and report.peak.nbytes}


def in_pytorch(case: Case, model: Decoder) -> Prepared:
    # Float32 masters, moments and gradients, and pinned pools that grow by doubling.
    if (needed := 20 * model.size) > hardware.available_ram():
        raise MemoryError(f"It would take {hardware.format_bytes(needed)} of RAM.")
    build = pytorch.torchao_step if case.contender == cases.TORCHAO else pytorch.cpu_adamw_step
    return build(model, case.batch, case.seq_len, case.micro_batches or 1), {}


def _random_like(shapes: Any) -> Any:
    """One drawn matrix serves a whole stack, so a large model needs no room for its draws."""

    def drawn(x: jax.ShapeDtypeStruct) -> jax.Array:
        matrix = 0.02 * jax.random.normal(jax.random.key(x.ndim), x.shape[-2:], x.dtype)
        return jnp.broadcast_to(matrix, x.shape)

    return jax.tree.map(jax.jit(drawn, static_argnums=0), shapes)


def run(case: Case) -> Figures:
    prepare = fine_tuning if case.micro_batches else own_step
    if case.contender in (cases.TORCH, cases.TORCHAO):
        prepare = in_pytorch
    step, figures = prepare(case, llama.SIZES[case.size])
    losses = [float(step())]  # Under `update_first`, the first step has no update to apply.
    took = timing.interleaved({"step": lambda: losses.append(float(step()))}, case.rounds)["step"]
    if not np.isfinite(losses).all():
        raise FloatingPointError(f"Its losses were {losses}.")
    return figures | {"seconds": dataclasses.asdict(took), "losses": losses}


if __name__ == "__main__":
    hardware.avoid_absent_accelerators(cpu_only=False)
    fields = json.loads(sys.argv[1])
    print(json.dumps(run(Case(**fields)) if fields else {"machine": timing.machine()}))
