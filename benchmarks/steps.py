"""One case of the timed suite: every contender on one model, sequence length and clipping."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import offload_opt
from benchmarks import contenders, pytorch, timing
from offload_opt._planner import models
from offload_opt._planner.targets import Executable

CONTENDERS: dict[str, Callable[[Any], contenders.Contender]] = {
    "optax": contenders.plain,
    "guide streaming": contenders.guide_streaming,
    "one region": contenders.one_region,
    **{
        f"ours: {mode}": functools.partial(contenders.ours, mode=mode)
        for mode in ("host", "stream", "auto")
    },
}


@dataclasses.dataclass(frozen=True)
class Case:
    layers: int
    width: int
    batch: int
    seq_len: int
    """0 times the update alone."""
    clip: bool

    @property
    def model(self) -> models.Transformer:
        return models.gpt2(self.layers, self.width, self.width // 64, vocab=2 * self.width)

    @property
    def workload(self) -> str:
        kind = f"step of {self.batch} x {self.seq_len} tokens" if self.seq_len else "update alone"
        return kind + ", clipped" * self.clip


def _prepare(
    case: Case, contender: contenders.Contender, given: Any
) -> tuple[Callable[[], None], dict[str, Any]]:
    def step(params: Any, state: Any, given: Any) -> tuple[Any, Any]:
        grads = jax.grad(case.model.loss)(params, given) if case.seq_len else given
        return contender.apply(grads, state, params)

    params = _filled(case, 0.02)
    carry = params, contender.tx.init(params)
    began = time.perf_counter()
    compiled = offload_opt.jit(step, donate_argnums=(0, 1)).lower(*carry, given).compile()
    figures: dict[str, Any] = {"compile_seconds": time.perf_counter() - began}
    memory = Executable.of(compiled.runtime_executable())
    placed = jax.default_backend() != "cpu"  # The CPU backend has one memory.
    figures |= {
        "device_peak": memory.device_peak if placed else None,
        "host_peak": memory.host_peak if placed else None,
    }
    return timing.looping(lambda c: compiled(*c, given), carry), figures


def _filled(case: Case, scale: float) -> Any:
    shapes = case.model.parameters(stacked=False)
    return jax.tree.map(
        lambda x: scale * jax.random.normal(jax.random.key(x.size), x.shape), shapes
    )


def run(case: Case, rounds: int) -> list[dict[str, Any]]:
    tokens = jnp.arange(case.batch * case.seq_len).reshape(case.batch, -1 if case.seq_len else 0)
    given = tokens % case.model.vocab if case.seq_len else _filled(case, 1e-3)
    calls, figures = {}, {}
    for name, make in CONTENDERS.items():
        try:
            calls[name], figures[name] = _prepare(case, make(contenders.adamw(case.clip)), given)
            calls[name]()
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            calls.pop(name, None)
            figures[name] = {"error": str(error).partition("\n")[0][:200]}
    if not (case.seq_len or case.clip):
        calls |= pytorch.contenders([x.shape for x in jax.tree.leaves(given)])
    times = {name: dataclasses.asdict(t) for name, t in timing.interleaved(calls, rounds).items()}
    shared = {"workload": case.workload, "parameters": case.model.size}
    return [
        shared | {"contender": name, "seconds": times.get(name)} | figures.get(name, {})
        for name in figures | times
    ]
