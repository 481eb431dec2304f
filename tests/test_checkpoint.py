"""Checkpoints."""

import resource
import signal

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt import offload
from tests.support import (
    ROOT,
    assert_close,
    assert_equal,
    assert_on_host,
    count_compiles,
    gradients,
    make_mesh,
    random_tree,
    train,
)

ocp = pytest.importorskip("orbax.checkpoint").v1
from offload_opt import checkpoint  # noqa: E402

INNER = optax.chain(optax.clip(1.0), optax.adamw(0.01))
TX = offload(INNER, min_size=0)


def target(tx=TX, params=None):
    params = params or random_tree()
    return params, offload_opt.abstract_state(tx, params)


def test_resume_is_exact_and_compiles_nothing(tmp_path):
    step = jax.jit(lambda p, s: TX.apply(gradients(p), s, p))
    saved = step(*train(TX, random_tree()))
    checkpoint.save(tmp_path / "a", saved)
    restored = checkpoint.restore(tmp_path / "a", target())
    assert_on_host(restored[1])
    with count_compiles() as compiles:
        assert_equal(step(*restored), step(*saved))
    assert compiles.count == 0


def test_plain_orbax_and_optax_both_ways_onto_another_mesh_and_mode(tmp_path):
    plain = train(INNER, random_tree())
    ocp.save(tmp_path / "plain", plain)
    tx = offload(INNER, min_size=0, mode="stream")
    sharded = jax.device_put(random_tree(), NamedSharding(make_mesh(data=8), P("data")))
    params, state = checkpoint.restore(tmp_path / "plain", target(tx, sharded))
    assert_on_host(state)
    assert state[1][0].mu["w"].sharding.shard_shape((16, 8)) == (2, 8)
    checkpoint.save(tmp_path / "ours", train(tx, params, state=state))
    assert_close(ocp.load(tmp_path / "ours", plain), train(INNER, plain[0], state=plain[1]))


def test_keys_and_python_numbers(tmp_path):
    inner = optax.noisy_sgd(0.1, key=jax.random.key(1))
    tree = {"state": offload(inner).init(random_tree()), "epoch": 3}
    checkpoint.save(tmp_path / "a", tree)
    assert_equal(checkpoint.restore(tmp_path / "a", tree), tree)


def test_a_background_save_holds_the_values_from_before_a_donating_step(tmp_path):
    shapes = {"w": (1024, 1024)}
    want = train(TX, random_tree(shapes=shapes))
    carry = train(TX, random_tree(shapes=shapes))
    step = offload_opt.jit(lambda p, s: TX.apply(gradients(p), s, p), donate_argnums=(0, 1))
    step(*train(TX, random_tree(shapes=shapes)))
    with checkpoint.Manager(tmp_path) as saves:
        saves.save(1, carry, wait=False)
        for _ in range(3):
            carry = step(*carry)
        assert_equal(saves.restore(carry), want)


def test_the_latest_are_kept(tmp_path):
    with checkpoint.Manager(tmp_path, keep=2) as saves:
        assert saves.latest_step is None
        for step in range(1, 5):
            saves.save(step, {"x": jnp.full(2, step)})
        assert saves.restore({"x": jnp.zeros(2, int)}, step=3)["x"].tolist() == [3, 3]
        with pytest.raises(checkpoint.CheckpointError, match=r"steps are \[3, 4\]"):
            saves.restore({"x": jnp.zeros(2, int)}, step=1)
        with pytest.raises(TypeError, match="needs a target"):
            saves.restore(None)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            lambda: target(params=random_tree(shapes={"w": (4, 4), "v": (8, 16), "b": (8,)})),
            r"its 0.w is float32\[16, 8\], not float32\[4, 4\]",
        ),
        (lambda: target(offload(optax.sgd(0.1, 0.9))), "it has no 1.0.trace.b"),
        (
            lambda: target(offload(optax.chain(optax.clip(1.0), optax.lion(0.1)))),
            "it also has 1.1.0.nu.b",
        ),
    ],
)
def test_another_model_or_optimizer(tmp_path, other, message):
    checkpoint.save(tmp_path / "a", train(TX, random_tree()))
    with pytest.raises(checkpoint.CheckpointError, match=message):
        checkpoint.restore(tmp_path / "a", other())


@pytest.mark.parametrize("pattern", ["d/*", "_METADATA", "manifest.ocdbt"])
def test_a_truncated_checkpoint_leaves_the_earlier_one(tmp_path, pattern):
    tree = train(TX, random_tree())
    with checkpoint.Manager(tmp_path) as saves:
        saves.save(1, tree)
        saves.save(2, tree)
        for file in (tmp_path / "2").rglob(pattern):
            file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        with pytest.raises(checkpoint.CheckpointError, match="truncated or damaged"):
            saves.restore(target())
        assert_equal(saves.restore(target(), step=1), tree)


def test_a_disk_that_refuses_data_leaves_the_earlier_one(tmp_path):
    tree = train(TX, random_tree(shapes={"w": (256, 256)}))
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    with checkpoint.Manager(tmp_path, keep=1) as saves:
        saves.save(1, tree)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**17, limits[1]))
        try:
            with pytest.raises(checkpoint.CheckpointError, match="free disk space"):
                saves.save(2, tree)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        assert saves.latest_step == 1
        assert_equal(saves.restore(tree), tree)
        saves.save(2, tree)
        assert saves.latest_step == 2


def fixture_run():
    """What tests/fixtures/checkpoint-v1 holds. Never rewrite that folder: add another beside it."""
    tx = offload(optax.adam(0.25), min_size=0, master_dtype=jnp.float32)
    params = {"w": jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3)}
    params, state = tx.apply(params, tx.init(params), params)
    return {"params": params, "opt_state": state}


def test_the_first_releases_checkpoint_opens():
    want = fixture_run()
    got = checkpoint.restore(ROOT / "tests/fixtures/checkpoint-v1", want)
    assert got["params"]["w"].tolist() == [[0.0, 0.75, 1.75], [2.75, 3.75, 4.75]]
    assert_close(got, want)
    assert got["opt_state"].master.fingerprint == want["opt_state"].master.fingerprint
    assert_on_host(got["opt_state"])
