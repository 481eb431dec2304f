"""The passes, one at a time."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt import _compat
from offload_opt._backends import cpu, tpu
from offload_opt._compiler.analysis import readiness
from offload_opt._compiler.ir.schedule import Loop, Pieces, Region
from offload_opt._compiler.ir.update import Facts, Limits, Ports, Strategy, Update
from offload_opt._compiler.passes import emit, pipeline, rewrite
from offload_opt._compiler.passes.order import order
from offload_opt._compiler.passes.pin import pin
from offload_opt._compiler.tracing.trace import trace
from offload_opt._hlo import hook, view
from offload_opt._tools import traffic
from tests.support import assert_close, make_mesh, random_tree

X = jnp.ones((8, 128))


def schedule(graph, ports, strategy, ready=(), backend=cpu.BACKEND, host_typed=frozenset()):
    update = Update(
        graph,
        ports,
        strategy,
        Facts(on_host=host_typed),
        ready=dict(zip(graph.inputs, ready or (), strict=False)),
    )
    return pipeline.schedule(update, backend)


def moved_by(schedule):
    return traffic.count(order(schedule, cpu.BACKEND), cpu.BACKEND, in_update=True)


def names(nodes):
    return [node.name for node in nodes]


def work_of(program):
    return [work for group in program.groups for work in group.work]


def regions(program):
    return [step for step in work_of(program) if isinstance(step, Region)]


def scheduled(fn, **strategy):
    """`fn(x, s) -> (y, s)`, with `s` on the host."""
    graph, ports = trace(fn, [X, X]), Ports([False, True], [False, True])
    return schedule(graph, ports, Strategy(**strategy), host_typed={graph.inputs[1]})


def test_tracing_inlines_calls_and_drops_dead_code():
    graph = trace(lambda x: [jax.jit(lambda y: (jnp.cos(y), jax.jit(lax.sin)(y)))(x)[1]], [X])
    assert str(graph) == "in v0\nv1 = sin v0\nout v1"


def test_each_reader_gets_its_own_fill():
    def fn(x):
        ones = jnp.ones_like(x)
        return [x + ones, x * ones]

    assert names(rewrite.copy_cheap_nodes(trace(fn, [X])).nodes).count("broadcast_in_dim") == 2


def test_only_work_that_needs_the_state_goes_to_the_host():
    def fn(x, s):
        s = 0.5 * s + jnp.exp(x) / x.sum()
        return jnp.cos(s * s), s

    (region,) = regions(scheduled(fn))
    assert sorted(names(region.nodes)) == ["add", "mul", "mul"]


def test_the_cut_falls_where_fewest_bytes_cross():
    def fn(x, s):
        s = s + jnp.sin(x) + jnp.cos(x)
        return s > 0, s

    moved = moved_by(scheduled(fn))
    assert (moved.to_host, moved.to_device) == (4 * X.size, X.size)


def test_a_primitive_with_no_rule_runs_on_the_device():
    program = scheduled(lambda x, s: (x, jnp.sort(s)))
    assert not regions(program)
    assert moved_by(program).streamed == 4 * X.size


def test_unchanged_state_goes_around_regions():
    (region,) = regions(scheduled(lambda x, s: (x, s + x)))
    assert not region.to_device
    assert not work_of(scheduled(lambda x, s: (x, s)))


def test_work_after_a_cond_moves_into_its_branches():
    def fn(x, s):
        y, s = lax.cond(x[0, 0] > 0, lambda: (s * x, s + x), lambda: (x, s))
        return jnp.tanh(y), s

    cond = scheduled(fn).update.graph.nodes[-1]
    assert [names(body.nodes)[-1] for body in cond.bodies] == ["tanh", "tanh"]


@pytest.mark.parametrize(("ready", "sunk"), [(0, True), (1, False)])
def test_a_cond_does_not_come_to_wait_for_a_later_input(ready, sunk):
    def fn(x, later, s):
        y, s = lax.cond(x[0, 0] > 0, lambda: (s * x, s + x), lambda: (x, s))
        return y + later, s

    ports = Ports([False, False, True], [False, True])
    program = schedule(trace(fn, [X] * 3), ports, Strategy(), [0, ready, 0])
    assert (program.update.graph.nodes[-1].name == "cond") == sunk


@pytest.mark.parametrize(("decay", "guarded"), [(0.0, True), (0.9, False), (1 - 1e-9, True)])
def test_only_results_that_could_become_an_operand_are_guarded(decay, guarded):
    def fn(x, s):
        s = decay * s + x
        return s / (s * s + 1), s

    (region,) = regions(scheduled(fn))
    assert region.guarded == set(region.to_host if guarded else ())


@pytest.mark.parametrize("weak", [False, True])
@pytest.mark.parametrize("setting", ["on", "off"])
def test_adam_makes_the_fewest_passes_and_no_copy(monkeypatch, weak, setting):
    monkeypatch.setenv(hook.VARIABLE, setting)
    tx = offload_opt.offload(optax.scale_by_adam())
    grads = jnp.full((256, 256), 0.5, None if weak else jnp.float32)
    step = offload_opt.jit(tx.update, donate_argnums=(0, 1)).lower(grads, tx.init(grads))
    module = view.Module.of(step.compile().runtime_executable())
    moves_nothing = ("parameter", "tuple", "get-tuple-element")
    work = [i for i in module.entry.instructions if i.op not in moves_nothing]
    passes = [i.op for i in work if (256, 256) in [a.dims for a in i.results]]
    assert passes == ["fusion"] * (1 if hook.is_wanted() else 3)


@pytest.mark.parametrize(
    ("count", "pending", "windows"),
    [
        (4, False, [1] * 4),
        (16, False, [1, 1] + [2] * 14),
        (16, True, [1] * 16),
        (64, True, [1] + [2] * 63),
    ],
)
def test_two_host_calls_run_at_once_only_if_memory_allows(count, pending, windows):
    program = accumulate(2**22, count, [pending] * count + [0] * count)
    assert [group.in_flight for group in program.groups if group.hosted] == windows


def accumulate(size, count, ready=None):
    leaves = [jax.ShapeDtypeStruct((size,), jnp.float32)] * (2 * count)
    graph = trace(lambda *a: [x + s for x, s in zip(a[:count], a[count:], strict=True)], leaves)
    ports = Ports([False] * count + [True] * count, [True] * count)
    return schedule(graph, ports, Strategy(), ready)


def test_small_leaves_share_a_call_and_large_ones_do_not():
    def calls(size, count):
        return len(regions(accumulate(size, count)))

    assert (calls(2**10, 100), calls(2**22, 10), calls(2**18, 640)) == (1, 10, 64)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_backward_order_comes_from_the_program_not_the_keys(wrap):
    def loss(params):
        x = X
        for name in ("b", "c", "a"):
            x = jnp.tanh(x @ params[name])
        return x.sum()

    def probe(params):
        grads = jax.tree.map(lambda g: 0.5 * g, jax.grad(wrap(loss))(params))
        values, nodes, _ = readiness.history(list(grads.values()))
        depths = dict(zip(grads, map(readiness.depths(nodes).get, values), strict=True))
        assert sorted(depths, key=depths.get) == ["a", "c", "b"]

    jax.make_jaxpr(probe)({name: jnp.ones((128, 128)) for name in "abc"})


@pytest.mark.parametrize(
    ("hosted", "shape"),
    [(False, (128, 16)), (True, (128, 64)), (True, (128, 512)), (True, (128, 24, 8))],
)
@pytest.mark.parametrize("spec", [None, P("data"), P(None, "data")])
@pytest.mark.parametrize("explicit", [False, True])
def test_pieces_give_the_whole_leafs_result(hosted, shape, spec, explicit):
    backend = tpu.BACKEND if hosted else cpu.BACKEND
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.lamb(0.1))
    args = list(random_tree(shapes=dict.fromkeys("gmvp", shape)).values())

    def fn(g, m, v, p):
        state = optax.tree.set(inner.init(p), mu=m, nu=v * v)
        updates, state = inner.update(g, state, p)
        return [p + updates, state[1][0].mu, state[1][0].nu]

    want, on_host = fn(*args), [False, True, True, False]
    mesh = make_mesh(explicit, data=4)
    for index, flag in enumerate(on_host):
        sharding = args[index].sharding if spec is None else NamedSharding(mesh, spec)
        args[index] = jax.device_put(
            args[index], sharding.with_memory_kind(_compat.HOST_KIND if flag else "device")
        )

    def pieced(*args):
        limits = Limits(smallest_group=1024, largest_whole_leaf=1024, smallest_piece=2048)
        graph, ports = trace(fn, args), Ports(on_host, [False, True, True])
        typed = set(graph.inputs[1:3])
        program = schedule(graph, ports, Strategy(limits=limits), backend=backend, host_typed=typed)
        order_is_hidden = hosted and spec is not None and not explicit and shape[-1] < 512
        work = work_of(program)
        looped = (
            any(isinstance(x, Pieces) and x.hosted for x in work)
            if hosted
            else any(isinstance(x, Loop) for x in work)
        )
        assert looped != order_is_hidden
        return emit.emit(pin(order(program, backend), backend), args)

    with jax.set_mesh(None if spec is None else mesh):
        assert_close(jax.jit(pieced)(*args), want)
