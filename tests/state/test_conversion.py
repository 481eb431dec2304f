"""`place` and `restore` convert 8-bit state wherever a wrapper holds it."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import offload_opt
from tests import support

SHAPES = {"w": (16, 32), "v": (8, 64), "b": (8,)}
LABELS = {"w": "first", "v": "second", "b": "rest"}


def adam(bits, master=jnp.float32):
    return offload_opt.offload(optax.adam(0.01), min_size=0, state_bits=bits, master_dtype=master)


def partition(first, second):
    return optax.partition({"first": first, "second": second, "rest": optax.sgd(0.1)}, LABELS)


WRAPPERS = {
    "chain": lambda bits: optax.chain(optax.clip(1.0), adam(bits)),
    "no masters": lambda bits: optax.named_chain(("adam", optax.chain(adam(bits, None)))),
    "masked": lambda bits: optax.masked(adam(bits), {"w": True, "v": False, "b": True}),
    "partition": lambda bits: partition(adam(bits), adam(bits)),
    "opposite ways": lambda bits: partition(adam(bits), adam(None if bits else 8)),
}


def assert_same_state(got, want):
    """To the rounding of the codes, and of the parameters' type."""
    got, want = (offload_opt.to_device(x) for x in (got, want))
    for x, y in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        if x.ndim:  # Counters are compared by the steps that follow.
            assert jnp.abs(jnp.float32(x) - y).max() <= jnp.abs(y).max() / 50


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrapped_state_goes_to_8_bits_and_back(name):
    wide, narrow = WRAPPERS[name](None), WRAPPERS[name](8)
    params, state = support.train(wide, support.random_tree(dtype=jnp.bfloat16, shapes=SHAPES))
    small = offload_opt.place(narrow, state, params)
    back = offload_opt.place(wide, small, params)
    assert jax.tree.structure(small) == jax.tree.structure(narrow.init(params))
    assert_same_state(back, state)
    masters = (optax.tree.get_all_with_path(x, "weights") for x in (back, state))
    support.assert_equal(*([weights for _, weights in found] for found in masters))
    want = support.train(wide, params, 1, state)[0]
    assert_same_state(support.train(narrow, params, 1, small)[0], want)


def test_a_checkpoint_of_wrapped_state_changes_its_blocks_and_then_its_bits(tmp_path):
    checkpoint = pytest.importorskip("offload_opt.checkpoint")
    wide, narrow = WRAPPERS["partition"](None), WRAPPERS["partition"](8)
    params, state = support.train(narrow, support.random_tree(dtype=jnp.bfloat16, shapes=SHAPES))
    want = jax.device_get(offload_opt.place(wide, state, params))
    checkpoint.save(tmp_path / "state", state)
    mesh = support.make_mesh(False, x=4)
    specs = {"w": P(None, "x"), "v": P(None, "x"), "b": P()}
    params = {
        name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in params.items()
    }
    restored = checkpoint.restore(tmp_path / "state", offload_opt.abstract_state(narrow, params))
    assert_same_state(jax.device_get(offload_opt.place(wide, restored, params)), want)
    # One optimizer changes its bits, and the other only its blocks.
    mixed = offload_opt.place(partition(adam(8), adam(None)), state, params)
    assert_same_state(jax.device_get(offload_opt.place(wide, mixed, params)), want)


def test_the_error_names_the_optimizer_that_differs():
    params = support.random_tree(dtype=jnp.bfloat16, shapes=SHAPES)
    state = optax.chain(optax.clip(1.0), adam(None, None)).init(params)
    with pytest.raises(ValueError, match=r"state\[1\] cannot be converted.*master weights"):
        offload_opt.place(WRAPPERS["chain"](8), state, params)


def test_masters_of_rearranged_parameters_are_refused():
    params = {"w": jnp.ones((8, 32), jnp.bfloat16)}
    state = optax.flatten(adam(None)).init(params)
    with pytest.raises(ValueError, match="that optimizer alone"):
        offload_opt.place(optax.flatten(adam(8)), state, params)
