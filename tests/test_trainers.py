"""Flax NNX, Flax Linen and Equinox."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import offload_opt
from tests.support import (
    HOST,
    assert_close,
    assert_on_host,
    count_compiles,
    import_nnx,
    kinds,
    make_mesh,
)

nnx = import_nnx()
nn = pytest.importorskip("flax.linen")
eqx = pytest.importorskip("equinox")
import offload_opt.linen  # noqa: E402
import offload_opt.nnx  # noqa: E402

pytestmark = pytest.mark.accelerator
X = jnp.linspace(-1, 1, 8 * 16).reshape(8, 16)
INNER = optax.adamw(0.01)
TX = offload_opt.offload(INNER, min_size=0)


class Net(nnx.Module):
    def __init__(self, sharded=False):
        rngs, init = nnx.Rngs(0), nnx.initializers.normal()
        init = nnx.with_partitioning(init, (None, "data")) if sharded else init
        self.linear = nnx.Linear(16, 16, kernel_init=init, rngs=rngs)
        self.norm = nnx.BatchNorm(16, use_bias=False, rngs=rngs)
        self.lora = nnx.LoRA(16, 2, 16, rngs=rngs)

    def __call__(self, x):
        return self.norm(jnp.tanh(self.linear(x))) + self.lora(x)


def nnx_step(model, optimizer, x):
    def loss_of(model):
        return jnp.mean((model(x) - x) ** 2)

    loss, grads = nnx.value_and_grad(loss_of, argnums=nnx.DiffState(0, optimizer.wrt))(model)
    optimizer.update(model, grads)
    return loss


def train_nnx(make, tx, jit, model=None, wrt=nnx.Param):
    model = model or Net()
    optimizer = make(model, tx, wrt=wrt)
    step = jit(nnx_step, donate_argnums=(0, 1))
    losses = [step(model, optimizer, X) for _ in range(3)]
    return losses, jax.tree.leaves(nnx.state(model)), jax.tree.leaves(optimizer.opt_state)


@pytest.mark.parametrize("wrt", [nnx.Param, nnx.LoRAParam])
@pytest.mark.parametrize(
    ("make", "jit"),
    [
        (nnx.Optimizer, lambda f, **_: nnx.jit(f)),
        (nnx.Optimizer, lambda f, **_: nnx.jit(f, donate_argnums=1)),
        (nnx.Optimizer, offload_opt.nnx.jit),
        (offload_opt.nnx.Optimizer, offload_opt.nnx.jit),
    ],
)
def test_nnx(make, jit, wrt):
    got = train_nnx(make, TX, jit, wrt=wrt)
    assert_close(got, train_nnx(nnx.Optimizer, INNER, nnx.jit, wrt=wrt), atol=1e-5)
    assert_on_host(got[2])


@pytest.mark.parametrize("explicit", [False, True])
def test_nnx_annotated_parameters_on_a_mesh(explicit):
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: (m.linear.kernel[...] ** 2).sum())(model))

    with jax.set_mesh(make_mesh(explicit, data=8)):
        model = Net(sharded=True)
        optimizer = offload_opt.nnx.Optimizer(model, TX, wrt=nnx.Param)
        assert_on_host(optimizer.opt_state)
        jitted = offload_opt.nnx.jit(step, donate_argnums=(0, 1))
        jitted(model, optimizer)
        with count_compiles() as compiles:
            jitted(model, optimizer)
        assert offload_opt.audit(jitted.lower(model, optimizer).compile(), min_size=0).ok
    assert (compiles.count, optimizer.step[...]) == (0, 2)
    assert_on_host(optimizer.opt_state)
    assert optimizer.opt_state[0].mu["linear"]["kernel"].get_value().sharding.shard_shape(
        (16, 16)
    ) == (16, 2)


def test_nnx_optimizer_restored_like_itself_steps_on_a_mesh():
    with jax.set_mesh(mesh := make_mesh(data=8)):
        model = Net(sharded=True)
    optimizer = offload_opt.nnx.Optimizer(model, TX, wrt=nnx.Param)
    # A restore gives each array the sharding of its target, and binds it there.
    restored = jax.tree.map(lambda x: jax.device_put(np.array(x), x.sharding), nnx.state(optimizer))
    nnx.update(optimizer, restored)
    offload_opt.nnx.jit(nnx_step, donate_argnums=1)(model, optimizer, X)
    assert (optimizer.step[...], optimizer.step[...].sharding.mesh) == (1, mesh)


def test_nnx_with_master_weights():
    model = Net()
    model.linear.kernel.set_value(model.linear.kernel[...].astype(jnp.bfloat16))
    tx = offload_opt.offload(INNER, min_size=0, master_dtype=jnp.float32)
    losses, _, state = train_nnx(offload_opt.nnx.Optimizer, tx, offload_opt.nnx.jit, model)
    assert_close(losses, train_nnx(nnx.Optimizer, INNER, nnx.jit)[0], rtol=0.02)
    assert model.linear.kernel.dtype == jnp.bfloat16
    assert_on_host(state)


DENSE = nn.Dense(16, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "data")))


def linen_state(cls, tx):
    return cls.create(apply_fn=DENSE.apply, params=DENSE.init(jax.random.key(0), X), tx=tx)


def linen_step(state):
    return state.apply_gradients(
        grads=jax.grad(lambda p: (state.apply_fn(p, X) ** 2).mean())(state.params)
    )


def test_linen_with_boxes_and_out_shardings():
    def create():
        return linen_state(offload_opt.linen.TrainState, TX)

    shardings = offload_opt.linen.get_sharding(jax.eval_shape(create), make_mesh(data=8))
    state = jax.jit(create, out_shardings=shardings)()
    state = offload_opt.jit(linen_step, donate_argnums=0, out_shardings=shardings)(state)
    want = linen_step(linen_state(offload_opt.linen.train_state.TrainState, INNER))
    assert_close((state.params, state.opt_state), (want.params, want.opt_state))
    assert_on_host(state.opt_state)
    moment = state.opt_state[0].mu["params"]["kernel"]
    assert isinstance(moment, nn.Partitioned)
    assert moment.value.sharding.spec == P(None, "data")


def test_linen_fp8_collection_bypasses_the_optimizer():
    name = offload_opt.linen.OVERWRITE_WITH_GRADIENT
    params = {"params": {"w": X}, name: {"scale": jnp.ones(3)}}
    state = offload_opt.linen.TrainState.create(apply_fn=None, params=params, tx=TX)
    state = state.apply_gradients(grads={"params": {"w": X}, name: {"scale": jnp.full(3, 7.0)}})
    assert state.params[name]["scale"].tolist() == [7.0] * 3
    assert kinds(state.opt_state).count(HOST) == 2


def test_equinox():
    def run(tx, apply):
        model = eqx.nn.MLP(16, 16, 8, 1, key=jax.random.key(0))
        state = tx.init(eqx.filter(model, eqx.is_array))

        @eqx.filter_jit
        def step(model, state):
            return apply(
                eqx.filter_grad(lambda m: (jax.vmap(m)(X) ** 2).mean())(model), state, model
            )

        model, state = step(*step(model, state))
        return eqx.filter(model, eqx.is_array), state

    def through_update(tx):
        def apply(grads, state, model):
            updates, state = tx.update(
                grads, state, eqx.filter(model, eqx.is_array) if tx is INNER else model
            )
            return eqx.apply_updates(model, updates), state

        return apply

    want = run(INNER, through_update(INNER))
    for apply in (TX.apply, through_update(TX)):
        got = run(TX, apply)
        assert_close(got, want)
        assert_on_host(got[1])


class Counter(nnx.Module):
    def __init__(self):
        self.count = nnx.Variable(jnp.zeros(()))


def bump(counter):
    counter.count[...] += 1


def in_containers(jit):
    a, b, c = Counter(), Counter(), Counter()
    jit(lambda x, *, y: [bump(x[0][0]), bump(x[1]["k"]), bump(y[0])])(([a], {"k": b}), y=(c,))
    return a, b, c


def shared_between_arguments(jit):
    a, b = Counter(), Counter()
    b.count = a.count
    jit(lambda x, y: [bump(x), bump(y[0]), bump(y[1])], donate_argnums=0)(a, [a, b])
    return a, b, a.count is b.count


def bare_variables_and_state(jit):
    def step(variables, state):
        variables[0][...] += 1
        state["count"][...] += 2

    a, state = Counter(), nnx.state(Counter())
    jit(step)([a.count], state)
    return a, state


def returned_objects(jit):
    a = Counter()
    same, new = jit(lambda x: (x, {"new": Counter()}))(a)
    bump(new["new"])
    return same is a, new


def changed_structure(jit):
    def step(x):
        x.extra, x.name = nnx.Param(x.count[...] + 3), "grown"
        del x.count

    a = Counter()
    jit(step)(a)
    return a.extra, a.name, hasattr(a, "count")


def as_a_method(jit):
    class Stepper(Counter):
        step = jit(bump)

    a = Stepper()
    a.step()
    return a.count


def ahead_of_time(jit):
    a, step = Counter(), jit(bump)
    step.eval_shape(a)
    step.lower(a).compile()(a)
    return a


def with_shardings(jit):
    whole = jax.NamedSharding(make_mesh(data=8), P())
    given, a = (nnx.StateSharding({...: whole}), None), Counter()
    step = jit(lambda x, y: (bump(x), 2 * y)[1], in_shardings=given, out_shardings=whole)
    return step(a, jnp.ones(())), a, a.count[...].sharding.num_devices


def not_jitted(jit):
    a = Counter()
    with jax.disable_jit():
        jit(lambda x: (float(x.count[...]), bump(x))[0])(a)
    return a


@pytest.mark.parametrize(
    "use",
    [
        in_containers,
        shared_between_arguments,
        bare_variables_and_state,
        returned_objects,
        changed_structure,
        as_a_method,
        ahead_of_time,
        with_shardings,
        not_jitted,
    ],
)
def test_our_nnx_jit_does_what_flaxs_does(use):
    got, want = (jax.tree.leaves(use(jit)) for jit in (offload_opt.nnx.jit, nnx.jit))
    assert got == want
