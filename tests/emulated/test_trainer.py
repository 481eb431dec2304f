"""`Trainer` on XLA's CUDA runtime: each placement against plain optax, and its own search."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from offload_opt import STRATEGIES, Placement, Trainer
from offload_opt._trainer import machine
from tests.support import runtime
from tests.support.own_model import BATCHES, READING_THE_LOSS, START, expected, loss, plain_run, run

pytestmark = pytest.mark.emulated
PARTLY = Placement(state="host", weights="host", weights_on_device=START["embed"].nbytes)


def assert_plain_optaxs(trainer, tolerance=1e-3):
    losses, params, _ = run(trainer)
    np.testing.assert_allclose(losses, expected()[0], rtol=tolerance)
    runtime.assert_moved_alike(params, expected()[1], START, tolerance)


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    "strategy",
    [*STRATEGIES, PARTLY, Placement(state="host", activations="host", summed=2)],
    ids=str,
)
def test_each_placement(strategy):
    trainer = Trainer(loss, START, runtime.CLIPPED, BATCHES[0], accumulate=4, strategy=strategy)
    assert_plain_optaxs(trainer, 0.1 if trainer.placement.state_bits else 1e-3)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("name", "strategy", "accumulate"),
    [
        ("plateau", "weights", 4),
        ("polyak", Placement(state="host", summed=2), 2),
        ("momo", "stream", 1),
        ("lbfgs", "weights", 1),
    ],
    ids=str,
)
def test_an_optimizer_that_reads_the_loss(name, strategy, accumulate):
    optimizer, extra = READING_THE_LOSS[name]
    trainer = Trainer(loss, START, optimizer, BATCHES[0], accumulate=accumulate, strategy=strategy)
    (losses, params, _), want = run(trainer), plain_run(loss, START, optimizer, BATCHES, extra)
    np.testing.assert_allclose(losses, want[0], rtol=1e-3)
    runtime.assert_moved_alike(params, want[1], START, 1e-3)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("strategy", ["host", "stream", "weights"])
def test_a_line_search_on_master_weights(strategy):
    def of_rounded(params, tokens):
        return loss(optax.tree.cast(optax.tree.cast(params, jnp.bfloat16), jnp.float32), tokens)

    (lbfgs, extra), narrow = READING_THE_LOSS["lbfgs"], optax.tree.cast(START, jnp.bfloat16)
    start = optax.tree.cast(narrow, jnp.float32)
    trainer = Trainer(of_rounded, narrow, lbfgs, BATCHES[0], strategy=strategy)
    (losses, _, state), want = run(trainer), plain_run(of_rounded, start, lbfgs, BATCHES, extra)
    np.testing.assert_allclose(losses, want[0], rtol=1e-3)
    runtime.assert_moved_alike(state.master.weights, want[1], start, 1e-2)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("summed", [1, 2])
def test_outputs_for_each_row(summed):
    def with_rows(params, tokens):
        return loss(params, tokens), params["embed"][tokens[:, 0]]

    placement = dataclasses.replace(STRATEGIES["weights"], activations="host", summed=summed)
    options = {"accumulate": 4, "has_aux": True, "strategy": placement}
    trainer = Trainer(with_rows, START, runtime.CLIPPED, BATCHES[0], **options)
    losses, rows = zip(*map(trainer.step, BATCHES), strict=True)
    np.testing.assert_array_equal(rows[0], START["embed"][BATCHES[0, :, 0]])
    np.testing.assert_allclose(losses, expected()[0], rtol=1e-3)
    runtime.assert_moved_alike(jax.tree.map(np.array, trainer.params), expected()[1], START, 1e-3)


def test_host_state_is_copied_to_another_trainer():
    first, second = (
        Trainer(loss, START, runtime.CLIPPED, BATCHES[0], strategy=Placement(state="host"))
        for _ in range(2)
    )
    first.step(BATCHES[0])
    second.load(first.params, state=first.state, steps=first.steps)
    for trainer in (second, first):
        runtime.assert_moved_alike(run(trainer, BATCHES[1:])[1], expected()[1], START, 1e-3)


def test_frozen_and_trained_weights_on_the_hosts_of_two_cards():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    frozen = {name: START[name] for name in ("embed", "gain")}

    def train(strategy):
        def with_frozen(layers, frozen, tokens):
            return loss(frozen | {"layers": layers}, tokens)

        options = {"frozen": frozen, "accumulate": 2, "strategy": strategy}
        with jax.set_mesh(mesh):
            trainer = Trainer(with_frozen, START["layers"], runtime.CLIPPED, BATCHES[0], **options)
        return run(trainer)[1]

    on_the_host = dataclasses.replace(STRATEGIES["weights"], activations="host", update_first=True)
    runtime.assert_moved_alike(train(on_the_host), train(Placement()), START["layers"], 1e-3)


def test_the_search_offloads_only_when_it_has_to(monkeypatch):
    def trainer():
        return Trainer(loss, START, runtime.CLIPPED, BATCHES[0])

    roomy = trainer()
    assert (roomy.placement, len(roomy.plan.strategies)) == (Placement(), 1)
    room = roomy.plan.best.device_peak - START["layers"].nbytes // 2
    monkeypatch.setattr(machine, "least_of_any_process", lambda _, ram: (room, int(ram)))
    tight = trainer()
    assert tight.placement.offloads
    assert tight.plan.best.device_peak <= room
    assert_plain_optaxs(tight)
    room = 1024
    with pytest.raises(MemoryError, match=r"Nothing fits.*short of device memory"):
        trainer()


def test_a_gelu_that_xla_gives_to_cublas():
    def with_gelu(w, x):
        return jax.nn.gelu(x @ w).mean()

    w, x = START["layers"][0], START["embed"] * 20
    trainer = Trainer(with_gelu, w, runtime.ADAM, x, strategy=Placement())
    want = plain_run(with_gelu, w, runtime.ADAM, [x, x])[0]
    np.testing.assert_allclose([trainer.step(x), trainer.evaluate(x)], want, rtol=1e-4)
