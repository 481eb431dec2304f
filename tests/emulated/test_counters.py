"""What `explain` and `plan` predict, against what the runtime really copies and pins."""

import concurrent.futures
import multiprocessing
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import offload_opt
from offload_opt import STRATEGIES
from offload_opt._hardware.need import PREALLOCATE, PROCESS_BYTES
from offload_opt._optimizer import initial
from offload_opt._state import capacity
from tests.softgpu import counters
from tests.support import runtime
from tests.support.transformer import Transformer

pytestmark = pytest.mark.emulated

GIB = 2**30
LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
LINK_COUNTERS = ("device_to_host", "host_to_device", "kernel_host_bytes")

SMALL = Transformer(4, 256, 512, 4, 2, 512, 0, gated=True, tied=False)
LARGE = Transformer(12, 1024, 3584, 8, 2, 8192, 0, gated=True, tied=False)
"""Its host arrays take between 2 and 3 GiB, where a pool that doubled would take 4."""


def optimizer(strategy):
    choice = STRATEGIES[strategy]
    # Without clipping, no gradient would have to wait.
    clipping = [optax.clip_by_global_norm(1.0)] if choice.gradients == "host" else []
    return offload_opt.offload(
        optax.chain(*clipping, optax.adamw(1e-3)),
        master_dtype="float32",
        mode=choice.state,
        gradients=choice.gradients,
        state_bits=choice.state_bits,
    )


def training_step(model, tx):
    def step(params, state, tokens):
        grads = jax.grad(model.loss)(offload_opt.to_device(params), tokens)
        return tx.apply(grads, state, params)

    return offload_opt.jit(step, donate_argnums=(0, 1))


@pytest.mark.parametrize("strategy", ["host", "stream", "gradients", "weights", "8bit"])
@pytest.mark.sampled(5)
def test_explain_counts_the_bytes_that_cross_the_link(strategy):
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: rng.normal(0, 0.05, x.shape).astype(x.dtype), SMALL.parameters(jnp.bfloat16)
    )
    params = (
        offload_opt.to_host(params)
        if STRATEGIES[strategy].weights == "host"
        else jax.device_put(params)
    )
    tx, tokens = optimizer(strategy), jnp.arange(8).reshape(1, 8)
    step, state = training_step(SMALL, tx), tx.init(params)
    predicted = offload_opt.explain(step, params, state, tokens).link_bytes

    # The first call also loads constants, and may check the XLA pass.
    params, state = jax.block_until_ready(step(params, state, tokens))
    before = sum(map(counters.read, LINK_COUNTERS))
    jax.block_until_ready(step(params, state, tokens))
    moved = sum(map(counters.read, LINK_COUNTERS)) - before

    assert predicted == pytest.approx(moved, rel=0.05)


@pytest.fixture
def in_new_process(monkeypatch):
    """Calls a function under given variables. A process reads them once, and never unpins."""

    def call(environment, fn, *args):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as process:
            return process.submit(fn, *args).result()

    return call


def large_weights(strategy):
    """`LARGE`, sharded over all devices as `plan` shards it."""
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))

    # The XLA pass checks itself on first use, which needs kernels. After that, none must run.
    offload_opt.offload(optax.adam(1e-3)).init(jnp.ones((512, 512)))
    os.environ["SOFTGPU_SKIP_KERNELS"] = "1"

    def load(x):
        spec = jax.P(*[None] * np.argmax(x.shape), "data")
        kind = (
            "pinned_host"
            if STRATEGIES[strategy].weights == "host" and x.size >= 2**16
            else "device"
        )
        sharding = jax.NamedSharding(mesh, spec, memory_kind=kind)
        return jax.device_put(np.zeros(x.shape, x.dtype), sharding).block_until_ready()

    return jax.tree.map(load, LARGE.parameters(jnp.bfloat16)), mesh


def pinned_by_training(strategy):
    tx, (params, mesh) = optimizer(strategy), large_weights(strategy)
    tokens = jax.device_put(np.zeros((mesh.size, 8), "i4"), jax.NamedSharding(mesh, jax.P("data")))
    training = offload_opt.UpdateFirst(jax.value_and_grad(LARGE.loss), tx, params, tx.init(params))
    for _ in range(3):  # Queued together, as a training loop does.
        training.step(tokens)
    jax.block_until_ready(training.state)  # As for a checkpoint.
    return counters.read("pinned_allocated")


@pytest.mark.parametrize(("strategy", "devices"), [("gradients", 1), ("weights", 2)])
@pytest.mark.sampled(2)
def test_plan_counts_the_memory_that_its_settings_pin(in_new_process, strategy, devices):
    (estimate,) = offload_opt.plan(
        LARGE.loss,
        LARGE.parameters(jnp.bfloat16),
        optimizer(strategy),
        jax.ShapeDtypeStruct((devices, 8), "i4"),
        target="H100",
        devices=devices,
        strategy=strategy,
    ).strategies
    assert estimate.route.update_first
    environment = estimate.settings | {"SOFTGPU_DEVICES": str(devices)}
    pinned = in_new_process(environment, pinned_by_training, strategy)
    assert estimate.host_ram - PROCESS_BYTES == pytest.approx(pinned, rel=0.15)


def pinned_by_init():
    params, _ = large_weights("host")
    largest = max(x.nbytes for x in jax.tree.leaves(params))
    before = counters.read("pinned_allocated")
    optimizer("host").init(params)
    return counters.read("pinned_allocated") - before, largest


def test_init_stages_one_large_weight_at_a_time(in_new_process):
    environment = {LIMIT: "3", PREALLOCATE: "true", "SOFTGPU_DEVICES": "1"}
    pinned, largest = in_new_process(environment, pinned_by_init)
    assert largest <= pinned <= 2 * largest


@pytest.mark.parametrize("devices", [1, 2])
def test_init_in_parts_gives_the_masters(monkeypatch, devices):
    monkeypatch.setattr(initial, "SMALLEST_PART", 0)
    start = runtime.random_weights(SMALL.parameters())
    state = optimizer("host").init(runtime.placed(start, devices))
    jax.tree.map(np.testing.assert_array_equal, state.master.weights, start)
    assert not any(map(np.any, jax.device_get(jax.tree.leaves(state[0]))))


def pinned_by_placing():
    """What the runtime pins for 1.1 GiB of host arrays, and what we count as pinned."""
    arrays = offload_opt.to_host([np.zeros((140, 2**20), "i1")] * 8)
    jax.block_until_ready([arrays, jax.device_put(np.zeros(8))])
    capacity.available_ram = lambda: 0
    return counters.read("pinned_allocated"), capacity.ram_for_pools(devices=1)


@pytest.mark.parametrize(
    ("settings", "gib"),
    [
        pytest.param({}, 2, id="growing"),
        pytest.param({LIMIT: "3", PREALLOCATE: "true"}, 3, id="our preallocation"),
        pytest.param({LIMIT: "3", "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE": "true"}, 6, id="XLA's"),
    ],
)
def test_the_count_follows_the_users_settings(in_new_process, settings, gib):
    pinned, counted = in_new_process(settings | {"SOFTGPU_DEVICES": "1"}, pinned_by_placing)
    assert pinned == pytest.approx(gib * GIB, rel=0.01)
    assert counted == pytest.approx(pinned, rel=0.01)
