"""`on_host`, control flow and callbacks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import offload_opt
from tests.support import HOST, assert_close, kinds, make_mesh, programs, random_tree, train


@pytest.mark.accelerator
@pytest.mark.filterwarnings("ignore:This .* cannot run inside")
@pytest.mark.parametrize("control_flow", ["auto", "inside"])
@pytest.mark.parametrize("name", programs.ALL)
def test_matches_plain_jax(name, control_flow):
    fn = programs.ALL[name]
    split, plain = offload_opt.on_host(fn, control_flow), jax.jit(fn)
    got = want = (None, random_tree()["w"])
    for level in (0.7, -0.3, 1.2):
        x = level + 0.1 * random_tree(1)["w"]
        got, want = split(x, got[1]), plain(x, want[1])
        assert_close(got, want, rtol=1e-4)
        assert kinds(got) == ["device", HOST]


@pytest.mark.accelerator
@pytest.mark.parametrize("gradient", [2.0, 0.5])
@pytest.mark.parametrize("variant", ["inside", "optax"])
def test_a_conditional_update(variant, gradient):
    ones = offload_opt.on_host(lambda _, s: (None, s))(None, jnp.ones(2**20))[1]
    step = offload_opt.jit(programs.conditional_as(variant), donate_argnums=(0, 1))
    delta, state = step(jnp.full(2**20, gradient, jnp.float32), ones)
    g = np.log(gradient)
    want = ((1 + np.sin(g)) * g, 1 + np.sin(g)) if g > 0 else (g, 1)
    np.testing.assert_allclose(np.asarray(delta), want[0], rtol=1e-5)
    np.testing.assert_allclose(np.asarray(state), want[1], rtol=1e-5)
    assert kinds((delta, state)) == ["device", HOST]


def test_inside_warns_when_it_cannot_be_honoured():
    def sorting(x, s):
        return jax.lax.cond(x[0] > 0, lambda: (x, jnp.sort(s) + s), lambda: (x, s))

    with pytest.warns(UserWarning, match="holds sort"):
        offload_opt.on_host(sorting, "inside")(jnp.ones(4), jnp.ones(4))


def test_wrong_input():
    with pytest.raises(ValueError, match="control_flow='outside'"):
        offload_opt.on_host(programs.branch, control_flow="outside")
    with pytest.raises(TypeError, match="pair"):
        offload_opt.on_host(lambda x, s: x + s)(jnp.ones(2), jnp.ones(2))


def test_norms_of_the_state():
    _, state = train(offload_opt.offload(optax.adam(0.1), min_size=0), random_tree())
    norms = offload_opt.on_host(lambda _, s: (jax.tree.map(jnp.linalg.norm, s), ()))
    got, _ = norms(None, state[0].mu)
    assert_close(got, jax.tree.map(jnp.linalg.norm, offload_opt.to_device(state[0].mu)))


def with_callbacks(seen, ordered):
    def fn(x, s):
        def double(name, value):
            def callback(array):
                seen.append((name, array.shape))
                return 2 * np.asarray(array)

            return io_callback(
                callback, jax.ShapeDtypeStruct(value.shape, value.dtype), value, ordered=ordered
            )

        s = s + x
        doubled = double("state", s)
        jax.debug.print("sum {}", s.sum(), ordered=ordered)
        double("gradient", x)
        return doubled, s + doubled

    return fn


def test_callbacks_keep_their_order(capsys):
    seen = []
    got = jax.jit(offload_opt.on_host(with_callbacks(seen, True)))(jnp.ones(4), jnp.ones(4))
    jax.effects_barrier()
    assert_close(got, (jnp.full(4, 4.0), jnp.full(4, 6.0)))
    assert seen == [("state", (4,)), ("gradient", (4,))]
    assert capsys.readouterr().out == "sum 8.0\n"


def test_callbacks_keep_their_order_through_control_flow():
    seen = []

    def note(name, x):
        jax.debug.callback(lambda _: seen.append(name), x, ordered=True)
        return x

    def fn(x, s):
        s = note("before", jnp.sort(s + x))
        y = jax.lax.fori_loop(0, 2, lambda _, y: note("inside", y + 1), x)
        return note("after", x) + y, s

    jax.block_until_ready(offload_opt.on_host(fn)(jnp.ones(4), jnp.ones(4)))
    jax.effects_barrier()
    assert seen == ["before", "inside", "inside", "after"]


@pytest.mark.parametrize("face", ["on_host", "optimizer"])
def test_callbacks_run_once_a_shard(capsys, face):
    seen, mesh = [], make_mesh(data=8)
    fn = with_callbacks(seen, False)
    inner = optax.GradientTransformation(jnp.zeros_like, lambda g, s, p=None: fn(g, s))
    split = (
        offload_opt.on_host(fn)
        if face == "on_host"
        else offload_opt.offload(inner, min_size=0).update
    )
    x, s = (
        jax.device_put(np.ones((16, 4), np.float32), NamedSharding(mesh, P("data"), memory_kind=k))
        for k in ("device", HOST)
    )
    got = jax.jit(jax.shard_map(split, mesh=mesh, in_specs=P("data"), out_specs=P("data")))(x, s)
    jax.block_until_ready(got)
    jax.effects_barrier()
    assert_close(got, (jnp.full((16, 4), 4.0), jnp.full((16, 4), 6.0)))
    assert kinds(got) == ["device", HOST]
    assert sorted(seen) == [("gradient", (2, 4))] * 8 + [("state", (2, 4))] * 8
    assert capsys.readouterr().out.count("sum 16.0") == 8
