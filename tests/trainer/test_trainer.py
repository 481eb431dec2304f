"""`Trainer` gives plain optax's numbers under every placement."""

import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from offload_opt import Placement, Trainer, checkpoint, offload
from offload_opt._trainer import handover
from offload_opt._trainer.placement import STRATEGIES, name_of
from tests.support import HOST, assert_close, count_compiles, kinds, make_mesh, runtime
from tests.support.own_model import BATCHES, START, expected, loss, plain_run, run
from tests.support.runtime import CLIPPED

EXACT = [name for name, x in STRATEGIES.items() if not x.state_bits]


def trainer_for(strategy=None, params=START, **options):
    return Trainer(loss, params, CLIPPED, BATCHES[0], strategy=strategy, **options)


def assert_plain_optaxs(got, want=None):
    assert_close(got, expected() if want is None else want, rtol=1e-4, atol=1e-5)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("strategy", EXACT)
def test_each_strategy(strategy, accumulate):
    trainer = trainer_for(strategy, accumulate=accumulate)
    assert_plain_optaxs(run(trainer))
    assert (HOST in kinds(trainer.state)) == trainer.placement.offloads
    assert (HOST in kinds(trainer.params)) == strategy.endswith("weights")


def test_a_big_step_goes_layer_by_layer_and_says_so(capsys):
    trainer = trainer_for("gradients", accumulate=4, logs_norm=True)
    said = "state, gradients and activations on the host, update first"
    assert said in capsys.readouterr().err
    trainer.step(BATCHES[0])
    want = optax.tree.norm(jax.grad(loss)(START, BATCHES[0]))
    assert float(trainer.gradient_norm) == pytest.approx(float(want), rel=1e-4)


def test_a_few_big_steps_are_summed():
    placement = Placement(state="host", activations="host", summed=2)
    assert_plain_optaxs(run(trainer_for(placement, accumulate=4)))


def test_some_leaves_stay_on_the_device():
    budget = START["embed"].nbytes + 1
    trainer = trainer_for(Placement(state="host", weights="host", weights_on_device=budget))
    assert_plain_optaxs(run(trainer))
    assert kinds([trainer.params["embed"], trainer.params["layers"]]) == ["device", HOST]
    assert trainer.placement.weights_on_device == budget - 1


@pytest.mark.parametrize("explicit", [False, True])
def test_on_a_mesh(explicit):
    mesh = make_mesh(explicit, data=2)
    spec = jax.P() if explicit else jax.P(None, "data")
    sharded = jax.device_put(START["layers"], jax.NamedSharding(mesh, spec))
    trainer = trainer_for("weights", START | {"layers": sharded}, accumulate=2)
    assert_plain_optaxs(run(trainer))
    assert trainer.params["layers"].sharding.shard_shape(sharded.shape)[1] == 128 * (1 + explicit)


def test_sixteen_bit_weights_get_masters():
    narrow, tiny_steps = optax.tree.cast(START, jnp.bfloat16), optax.sgd(1e-6)
    trainer = Trainer(loss, narrow, tiny_steps, BATCHES[0])
    trainer.step(BATCHES[0])
    assert trainer.params["gain"].dtype == jnp.bfloat16
    assert not np.array_equal(trainer.state.master.weights["embed"], START["embed"])


def test_an_offloaded_optimizer_keeps_its_options():
    tx = offload(CLIPPED, state_bits=8)
    trainer = Trainer(loss, START, tx, BATCHES[0], strategy="host")
    assert trainer.placement.state_bits == 8
    runtime.assert_moved_alike(run(trainer)[1], expected()[1], START, 0.1)


@pytest.mark.parametrize("strategy", ["resident", "weights"])
def test_auxiliary_outputs_and_frozen_weights(strategy):
    def with_frozen(params, frozen, tokens):
        value = loss(frozen | {"layers": params}, tokens)
        return value, {"first token": tokens[:, 0].mean()}

    start, others = START["layers"], {name: jnp.array(START[name]) for name in ("embed", "gain")}
    options = {"has_aux": True, "frozen": others, "accumulate": 2, "strategy": strategy}
    trainer = Trainer(with_frozen, start, CLIPPED, BATCHES[0], **options)
    found = [trainer.step(batch) for batch in BATCHES]
    want = plain_run(lambda p, x: with_frozen(p, others, x)[0], start, CLIPPED, BATCHES)
    assert_plain_optaxs(([float(x) for x, _ in found], np.array(trainer.params)), want[:2])
    assert float(found[1][1]["first token"]) == BATCHES[1, :, 0].mean()
    memory = HOST if strategy == "weights" else "device"
    assert kinds([trainer.params, trainer.frozen["embed"]]) == [memory] * 2


def test_evaluation_reads_host_weights_and_changes_nothing():
    trainer = trainer_for("weights", accumulate=4)
    for batch, want in zip(BATCHES, expected()[0], strict=True):
        assert float(trainer.evaluate(batch)) == pytest.approx(want, rel=1e-5)
        trainer.step(batch)
    weights, odd = expected()[1], BATCHES[0, :3]
    assert float(trainer.evaluate(odd)) == pytest.approx(float(loss(weights, odd)), rel=1e-5)
    rows = trainer.evaluate(odd[0], fn=lambda params, tokens: params["embed"][tokens])
    assert_plain_optaxs(rows, weights["embed"][odd[0]])


def test_each_micro_batch_has_its_own_random_numbers_and_all_of_a_scalar():
    def noisy(params, x, key, scale):
        return (params * x).sum(), scale * jax.random.uniform(key)

    batch = np.ones(4, "f4"), jax.random.key(0), 2.0
    trainer = Trainer(noisy, np.float32(1), optax.sgd(0.1), *batch, has_aux=True, accumulate=4)
    want = 2 * jax.vmap(jax.random.uniform)(jax.random.split(batch[1], 4)).mean()
    assert float(trainer.step(*batch)[1]) == pytest.approx(float(want))


@pytest.mark.parametrize("strategy", ["resident", "gradients"])
def test_later_steps_compile_nothing(strategy):
    trainer = trainer_for(strategy, accumulate=2)
    for batch in BATCHES[:2]:
        trainer.step(batch)
    with count_compiles() as compiles:
        trainer.step(BATCHES[2])
    assert compiles.count == 0


def test_a_run_resumes_under_another_placement(tmp_path):
    first = trainer_for("weights", accumulate=2)
    assert first.restore(tmp_path) == 0
    losses = [float(first.step(batch)) for batch in BATCHES[:2]]
    for _ in range(2):  # As a loop does that saves every few steps, and at its end.
        first.save(tmp_path)
    with pytest.raises(ValueError, match="is one checkpoint"):
        first.restore(tmp_path / "2")
    second = trainer_for("resident", jax.eval_shape(lambda: START))
    assert second.restore(tmp_path) == 2
    later, *arrays = run(second, BATCHES[2:])
    assert_plain_optaxs((losses + later, *arrays))
    assert second.steps == 3


@pytest.mark.parametrize("strategy", ["resident", "host"])
def test_saving_a_step_again_never_drops_an_edit(tmp_path, strategy):
    tx = optax.chain(CLIPPED, optax.inject_hyperparams(optax.scale)(1.0))
    trainer = Trainer(loss, START, tx, BATCHES[0], strategy=strategy)
    trainer.step(BATCHES[0])
    trainer.save(tmp_path)
    trainer.restore(tmp_path)
    trainer.save(f"{tmp_path}/")
    trainer.state[1].hyperparams["step_size"] = jnp.float32(0.5)
    with pytest.raises(checkpoint.CheckpointError, match="already has steps"):
        trainer.save(tmp_path)


def test_a_small_run_can_be_copied_to_another_trainer():
    first, second = trainer_for("host"), trainer_for("host")
    losses = [float(first.step(BATCHES[0]))]
    second.load(first.params, state=first.state, steps=np.int64(first.steps))
    for trainer in (second, first):
        later, *arrays = run(trainer, BATCHES[1:])
        assert_plain_optaxs((losses + later, *arrays))
        assert trainer.steps == 3


def test_a_refused_restore_leaves_large_weights_alone(monkeypatch, tmp_path):
    other = Trainer(lambda w, x: (w * x).sum(), np.ones(2, "f4"), CLIPPED, np.ones(2, "f4"))
    other.save(tmp_path)
    monkeypatch.setattr(handover, "_COPIED", 0)
    trainer = trainer_for()
    for step in (None, 7):  # Of another model, and absent.
        with pytest.raises(checkpoint.CheckpointError):
            trainer.restore(tmp_path, step)
    assert_close(trainer.params, START, 0, 0)


def test_abstract_weights_show_where_to_load_them():
    trainer = trainer_for("weights", jax.eval_shape(lambda: START))
    assert trainer.params["layers"].sharding.memory_kind == HOST
    with pytest.raises(RuntimeError, match="no weights yet"):
        trainer.step(BATCHES[0])
    with pytest.raises(ValueError, match=r"not the arrays.*gain"):
        trainer.load(START | {"gain": np.ones(3)})
    trainer.load(START)
    assert_plain_optaxs(run(trainer))


@pytest.mark.parametrize("strategy", ["resident", "weights"])
@pytest.mark.parametrize("is_large", [False, True])
def test_only_large_arrays_are_taken_over(monkeypatch, strategy, is_large):
    monkeypatch.setattr(handover, "_COPIED", 0 if is_large else 2**28)
    given = jax.tree.map(jnp.array, START)
    trainer = trainer_for(strategy, given)
    assert_plain_optaxs(run(trainer))
    if not is_large:
        assert_close(given, START, 0, 0)
    elif strategy == "weights":
        assert given["layers"].is_deleted()


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("strategy", ["resident", "gradients"])
def test_ctrl_c_leaves_whole_steps(interruptible, strategy):
    trainer = trainer_for(strategy, accumulate=2)
    run(trainer)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            for number in range(5000):
                if number % 1000 == 0:  # Python drops one that lands in a garbage collector's hook.
                    threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
                trainer.step(BATCHES[0])
        assert int(optax.tree.get(trainer.state, "count")) == trainer.steps


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"accumulate": 3}, ValueError, "multiple of 3"),
        ({"accumulate": 0}, ValueError, "whole number"),
        ({"strategy": "hosts"}, ValueError, "must be one of resident"),
        ({"has_aux": True}, TypeError, "must return a pair"),
        ({"strategy": Placement(summed=2)}, ValueError, "same accumulate"),
        ({"params": {"ids": np.arange(3)}}, TypeError, "floating-point"),
    ],
)
def test_bad_arguments_say_what_to_do(options, error, words):
    with pytest.raises(error, match=words):
        trainer_for(**options)


def test_a_bad_batch_loses_nothing():
    trainer = trainer_for("gradients", accumulate=4)
    first = float(trainer.step(BATCHES[0]))
    with pytest.raises(ValueError, match="Pad a short batch"):
        trainer.step(BATCHES[1, :3])
    with pytest.raises(ValueError, match="no rows"):
        trainer.step(BATCHES[1, :0])
    with pytest.raises(TypeError, match="like the example"):
        trainer.step(BATCHES[1], 2)
    losses, *arrays = run(trainer, BATCHES[1:])
    assert_plain_optaxs(([first, *losses], *arrays))


def test_each_strategy_is_named_after_its_placement():
    assert [name_of(x) for x in STRATEGIES.values()] == list(STRATEGIES)
