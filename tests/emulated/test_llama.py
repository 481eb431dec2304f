"""A Llama with attention on XLA's CUDA runtime, against plain optax. Toy layers hide races."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import offload_opt
from offload_opt._backends import cuda, gate
from offload_opt._hlo import hook
from offload_opt._hlo.device import lifetimes
from tests.support import runtime
from tests.support.compiling import with_limits
from tests.support.transformer import Transformer

pytestmark = pytest.mark.emulated
OPTIMIZERS = {
    "adamw": runtime.ADAM,
    "clipped": runtime.CLIPPED,
    "accumulating": optax.MultiSteps(runtime.CLIPPED, 2),
    "if finite": optax.apply_if_finite(runtime.CLIPPED, 2),
}
SHAPE = (4, 256, 512, 4, 2, 256)
"""Layers, width, hidden width, heads, key heads and vocabulary."""


@dataclasses.dataclass(frozen=True)
class Run:
    optimizer: str = "adamw"
    mode: str = "host"
    gradients: str = "device"
    weights: str = "device"
    bits: int | None = None
    scanned: bool = True
    devices: int = 1
    shape: tuple[int, ...] = SHAPE

    def __str__(self):
        changed = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return " ".join(f"{f.name}={getattr(self, f.name)}" for f in changed) or "plain"


@functools.cache
def expected(shape, optimizer):
    model = Transformer(*shape, positions=0, gated=True, tied=False)
    start = runtime.random_weights(model.parameters())
    batches = np.random.default_rng(0).integers(0, model.vocab, (4, 2, 8))
    return (
        model,
        start,
        batches,
        runtime.reference(model.loss, OPTIMIZERS[optimizer], start, batches),
    )


def check(run):
    model, start, batches, want = expected(run.shape, run.optimizer)
    if not run.scanned:
        start, want = runtime.separated(start), runtime.separated(want)
    params = runtime.placed(start, run.devices)
    if run.weights == "host":
        params = offload_opt.to_host(params, min_size=4096)
    tx = offload_opt.offload(
        OPTIMIZERS[run.optimizer],
        mode=run.mode,
        min_size=4096,
        master_dtype=jnp.float32,
        gradients=run.gradients,
        state_bits=run.bits,
    )
    # So that these small stacks get the second loop, as a real model's do.
    with with_limits(smallest_group=2**18, largest_whole_leaf=2**20, smallest_piece=2**19):
        got = runtime.train(model.loss, tx, params, batches)
    runtime.assert_moved_alike(got, want, start, tolerance=0.1)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "run",
    [
        Run(),
        Run(mode="stream"),
        Run("clipped", mode="auto"),
        Run("clipped", gradients="host", weights="host"),
        Run(weights="host", shape=(5, 384, 1280, 6, 2, 768)),
        Run("clipped", gradients="host", weights="host", bits=8),
        Run("accumulating", gradients="host"),
        Run("if finite", gradients="host", weights="host"),
        Run(weights="host", devices=2),
        Run("clipped", mode="stream", gradients="host", devices=2),
        Run("clipped", gradients="host", weights="host", scanned=False),
        pytest.param(Run(bits=8, scanned=False, devices=2), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_training_is_plain_optaxs(run):
    check(run)


def test_every_order_that_frees_memory_early_is_right(monkeypatch):
    """Whether that order is used depends on XLA's own, so here it always is."""
    monkeypatch.setattr(lifetimes, "_WORTHWHILE", 1e6)
    check(Run(weights="host"))


def test_a_step_whose_schedule_fails_the_check_still_trains_rightly(monkeypatch):
    def runs_backwards(module):
        for computation in module.computations:
            computation.schedule.reverse()

    assert gate.with_pass(cuda.BACKEND, shared=False).uses_pass  # The first-use check is over.
    monkeypatch.setattr(hook, "_reschedule", runs_backwards)
    with pytest.warns(UserWarning, match="keeps XLA's order"):
        check(Run(weights="host"))


def test_compiling_prints_nothing(capfd):
    tx, params = offload_opt.offload(optax.adam(0.3)), jnp.ones((256, 256))
    offload_opt.jit(tx.apply)(params, tx.init(params), params)
    assert "stack_frame_id" not in capfd.readouterr().err


def random_run(seed):
    """Shapes decide XLA's schedule, and so which buffers it shares."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    heads = pick(2, 4, 6)
    sizes = pick(2, 3, 5, 6), heads * pick(32, 64), 128 * pick(2, 5, 10), heads, 2, 128 * pick(1, 6)
    return Run(
        pick(*OPTIMIZERS),
        pick("host", "stream", "auto"),
        pick("device", "host"),
        pick("device", "host", "host"),
        pick(None, None, 8),
        pick(True, True, False),
        pick(1, 2),
        sizes,
    )


@pytest.mark.sampled(24)
@pytest.mark.parametrize("run", list(map(random_run, range(24))), ids=str)
def test_random_shapes(run):
    check(run)
