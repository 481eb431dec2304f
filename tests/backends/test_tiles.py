"""The view in which a TPU's host sees arrays, executed on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from offload_opt import offload
from offload_opt._backends import tiles
from tests.support import as_tpu, assert_close, assert_on_host, make_mesh, random_tree, train

SHAPES = {"w": (32, 512), "stack": (2, 32, 512), "odd": (36, 512), "narrow": (32, 128), "b": (512,)}


@pytest.fixture
def viewed(monkeypatch):
    """The shapes that are viewed in tiles, with every program taken to be for a TPU."""
    shapes, view = set(), tiles.view
    as_tpu(monkeypatch)
    monkeypatch.setattr(tiles, "view", lambda x: shapes.add(x.shape) or view(x))
    return shapes


def test_the_view_lists_one_tile_after_another():
    x = jnp.arange(16 * 256).reshape(16, 256)
    listed = [x[r : r + 8, c : c + 128].ravel() for r in (0, 8) for c in (0, 128)]
    np.testing.assert_array_equal(tiles.view(x).ravel(), jnp.concatenate(listed))
    np.testing.assert_array_equal(tiles.unview(tiles.view(x)), x)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("axis", [-2, -1])
def test_numbers_are_plain_optaxs_and_no_shard_cuts_a_tile(viewed, explicit, axis):
    mesh, inner = make_mesh(explicit, data=4), optax.chain(optax.rprop(0.1), optax.adam(0.1))

    def shard(x):
        spec = P(*[None] * (x.ndim + axis), "data") if x.ndim > 1 else P()
        return jax.device_put(x, NamedSharding(mesh, spec))

    params = random_tree(shapes=SHAPES)
    with jax.set_mesh(mesh):
        got = train(offload(inner, min_size=0), jax.tree.map(shard, params))
    assert_close(got, train(inner, params))
    assert_on_host(got[1])
    # Only Explicit axes show that the narrow leaf's columns are not the ones sharded.
    narrow = [SHAPES["narrow"]] if explicit and axis == -2 else []
    assert viewed == {SHAPES["w"], SHAPES["stack"], *narrow}


def test_narrow_state_is_not_viewed(viewed):
    train(offload(optax.adam(0.1, mu_dtype=jnp.bfloat16), min_size=0), random_tree(shapes=SHAPES))
    assert not viewed
