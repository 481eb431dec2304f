"""On a GPU, `init` runs as several programs. They must build what one program does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import offload_opt
from offload_opt._optimizer import initial
from offload_opt._state import capacity

SHAPES = {"small": (8, 16), "stack": (4, 16, 32), "a": (32, 32), "b": (32, 32), "c": (16, 32)}
TABLE = np.arange(32.0)


def from_all_weights():
    def init(params):
        norm = optax.tree.norm(params)
        return jax.tree.map(lambda x: x / norm + TABLE[: x.shape[-1]], params), params, norm

    return optax.GradientTransformation(init, lambda updates, state, params=None: (updates, state))


OPTIMIZERS = {
    "masters": (optax.adamw(0.1), {"master_dtype": "float32"}),
    "a copy of the weights": (optax.contrib.schedule_free_adamw(0.1), {}),
    "a copy beside 8 bits": (optax.contrib.schedule_free_adamw(0.1), {"state_bits": 8}),
    "from all weights": (from_all_weights(), {}),
}


def on_two_devices(axes):
    def place(params):
        mesh = jax.make_mesh((2,), ("data",), axis_types=(axes,))
        return jax.device_put(params, jax.NamedSharding(mesh, jax.P(None, "data")))

    return place


PLACES = {
    "one device": jax.device_put,
    "NumPy": lambda params: params,
    "partly on the host": lambda params: offload_opt.to_host(params, min_size=2048),
    "Auto axes": on_two_devices(AxisType.Auto),
    "Explicit axes": on_two_devices(AxisType.Explicit),
}


def weights(place="one device"):
    random = np.random.default_rng(0)
    params = {name: random.normal(size=x).astype(jnp.bfloat16) for name, x in SHAPES.items()}
    return PLACES[place](params)


@pytest.fixture
def init_as_on_a_gpu(monkeypatch):
    """Gives the state, and the bytes of weights that each of its programs read."""

    def init(tx, params):
        read, only = [], initial._only

        def noting(*args):
            part = only(*args)
            read.append(sum(x.nbytes for x in part.inputs[0].arrays if x in part.read))
            return part

        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: "gpu")
            patch.setattr(capacity, "require_room", lambda *_, **__: None)
            patch.setattr(initial, "SMALLEST_PART", 0)
            patch.setattr(initial, "_only", noting)
            return tx.init(params), read

    return init


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_parts_make_the_same_state(init_as_on_a_gpu, name, place):
    inner, options = OPTIMIZERS[name]
    tx, params = offload_opt.offload(inner, min_size=256, **options), weights(place)
    whole, (in_parts, read) = tx.init(params), init_as_on_a_gpu(tx, params)
    assert len(read) > 1
    assert jax.tree.structure(in_parts) == jax.tree.structure(whole)
    for got, want in zip(jax.tree.leaves(in_parts), jax.tree.leaves(whole), strict=True):
        assert (jax.typeof(got), got.sharding) == (jax.typeof(want), want.sharding)
        np.testing.assert_array_equal(got, want)


def test_a_part_reads_no_more_than_the_largest_weight(init_as_on_a_gpu):
    tx, params = offload_opt.offload(optax.contrib.schedule_free_adamw(0.1), min_size=0), weights()
    _, read = init_as_on_a_gpu(tx, params)
    assert max(read) == read[0] == params["stack"].nbytes
    assert sum(read) == sum(x.nbytes for x in params.values())


def test_state_that_reads_no_weights_takes_one_program(init_as_on_a_gpu):
    _, read = init_as_on_a_gpu(offload_opt.offload(optax.adam(0.1), min_size=0), weights())
    assert read == []
