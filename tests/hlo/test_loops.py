"""Merged loops, executed. The CPU backend shares its compiler with a TPU's and a GPU's host."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.xla_metadata import set_xla_metadata

import offload_opt
from offload_opt import offload, on_host
from offload_opt._hlo import hook, proto, view
from offload_opt._hlo.host import loops
from tests.support import assert_close, assert_equal, assert_on_host, copy, random_tree
from tests.support.xla_pass import array_loops, as_text, named, needs_pass, pass_turned

pytestmark = needs_pass
SHAPE = (96, 96)


@pytest.fixture(autouse=True, scope="module")
def _usual_optimizations():
    """The suite turns LLVM's down. But a wrong promise about aliasing shows only with them on."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def run_donating(fn, inputs, state):
    """The results of a call that may overwrite every argument, and its compiled text."""
    inputs, state = copy(inputs), on_host(lambda _, s: (None, s))(None, copy(state))[1]
    compiled = offload_opt.jit(on_host(fn), donate_argnums=(0, 1)).lower(inputs, state).compile()
    return compiled(inputs, state), compiled.as_text()


def moments(g, state):
    m, v = 0.9 * state["m"] + 0.1 * g, 0.99 * state["v"] + 0.01 * g * g
    return m / (jnp.sqrt(jnp.abs(v)) + 1), {"m": m, "v": v}


def arguments(shape=SHAPE):
    state = random_tree(shapes=dict.fromkeys("gmv", shape))
    return state.pop("g"), state


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "inner",
    [
        optax.scale_by_adam(),
        optax.scale_by_adam(nesterov=True, mu_dtype=jnp.bfloat16),
        optax.scale_by_lion(),
        optax.scale_by_amsgrad(),
        optax.scale_by_stddev(),
    ],
)
def test_a_leaf_takes_one_loop_and_gives_the_same_numbers(inner, dtype):
    grads = random_tree(dtype=dtype, shapes={"a": SHAPE, "b": SHAPE})

    def two_updates():
        tx = offload(inner, min_size=0)
        state = tx.init(grads)
        update = offload_opt.jit(lambda g, s: tx.update(g, s), donate_argnums=1)
        text = update.lower(grads, state).compile().as_text()
        return update(grads, update(grads, state)[1]), array_loops(text, SHAPE)

    got, merged = two_updates()
    with pass_turned("off"):
        want, separate = two_updates()
    assert sum(" fusion(" in line for line in merged) == 2 < len(separate)
    assert_close(got, want)
    assert_on_host(got[1])


ORDERED = """HloModule m
reads {
  x = f32[8,8] parameter(0)
  ROOT y = f32[8,8] sign(x), frontend_attributes={offload_opt_pass="1"}
}
writes {
  a = f32[8,8] parameter(0)
  ROOT b = f32[8,8] negate(a), frontend_attributes={offload_opt_pass="1"}
}
ENTRY main {
  old = f32[8,8] parameter(0)
  update = f32[8,8] fusion(old), kind=kLoop, calls=reads
  turned = f32[8,8] transpose(TURNED), dimensions={1,0}
  new = f32[8,8] fusion(old), kind=kLoop, calls=writes, control-predecessors={update, turned}
  ROOT all = (f32[8,8], f32[8,8], f32[8,8]) tuple(update, turned, new)
}
"""
"""As XLA orders the readers of an array before the loop that overwrites it."""


def test_a_writer_merges_with_a_reader_and_still_waits_for_the_others():
    module = view.Module.parse(ORDERED.replace("TURNED", "old"))
    (merged,) = loops.merge(module)
    assert merged == named(module, "new.merged")
    assert named(module, "new.merged").waits_for == [named(module, "turned")]
    assert as_text(module).count(" fusion(") == 1


def test_work_that_must_come_between_two_loops_keeps_them_apart():
    module = view.Module.parse(ORDERED.replace("TURNED", "update"))
    assert loops.merge(module) == {named(module, name) for name in ("update", "new")}
    assert len(named(module, "new").waits_for) == 2


@pytest.mark.parametrize("threads", [3, 7, 224])
@pytest.mark.parametrize("shape", [(1_000_003,), (1, 1009, 997), (2, 3, 170_003), (3001, 347)])
def test_any_number_of_threads_covers_every_element_once(monkeypatch, shape, threads):
    monkeypatch.setattr(hook, "cores", lambda: threads)
    g, state = arguments(shape)
    got, text = run_donating(moments, g, state)
    (loop,) = array_loops(text, shape)
    counts = [int(n) for n in loop.split('partitions":')[1].split('"')[1::2]]
    most = min(threads, np.prod(shape) // 2**16)
    assert most / 2 < np.prod(counts) <= most
    assert_close(got, moments(g, state))


@pytest.mark.parametrize("threads", [3, 224])
@pytest.mark.parametrize("piece", [0, 2])
def test_threads_write_a_slice_in_place_and_nothing_else(monkeypatch, threads, piece):
    monkeypatch.setattr(hook, "cores", lambda: threads)
    hook.register("cpu", hook.HOST_CODE_ONLY)

    def turn(whole, g, index):
        with set_xla_metadata(**{proto.MARK: hook.version()}):
            new = 0.9 * jax.lax.dynamic_slice_in_dim(whole, index, 1, 1) + g
            return jax.lax.dynamic_update_slice_in_dim(whole, new, index, 1)

    whole, g = random_tree(shapes={"whole": (2, 3, 701, 509), "g": (2, 1, 701, 509)}).values()
    want = whole.at[:, piece].set(0.9 * whole[:, piece] + g[:, 0])
    compiled = jax.jit(turn, donate_argnums=0).lower(whole, g, piece).compile()
    (loop,) = array_loops(compiled.as_text(), whole.shape)
    assert 'partitions":["2"' in loop
    assert_close(compiled(whole, g, piece), want)


def reads_transposed(g, state):
    return 2 * g + state["v"], {"m": state["m"] + g.T, "v": 0.5 * state["v"] + g}


def sums_between(g, state):
    m = 0.9 * state["m"] + g
    return g * m / m.sum(), {"m": m, "v": state["v"] + g / jnp.abs(m).max()}


def swaps(g, state):
    return state["m"] - state["v"], {"m": state["v"] / (1 + g * g), "v": state["m"] * g}


def mixes_types(g, state):
    m = state["m"] + g
    return (m > 0, m.astype(jnp.int8), jnp.sqrt(m * m).astype(jnp.float16)), state | {"m": m}


def repeats(g, state):
    return jax.lax.fori_loop(0, 3, lambda _, carry: moments(*carry), (g, state))


def branches(g, state):
    return jax.lax.cond(g[0, 0] > 0, moments, swaps, g, state)


@pytest.mark.parametrize("fn", [reads_transposed, sums_between, swaps, mixes_types, repeats])
def test_overwritten_arguments_are_never_read_too_late(fn):
    g, state = arguments((512, 512))
    got, _ = run_donating(fn, g, state)
    assert_close(got, fn(g, state), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("fn", [moments, reads_transposed, sums_between, swaps, repeats, branches])
@pytest.mark.parametrize("crossed", [False, True])
def test_a_gpus_host_code_in_place(fn, crossed):
    """Such a module is compiled as if nothing were overwritten, and its name says otherwise."""

    def host_code(g, m, v):
        with set_xla_metadata(**{proto.MARK: hook.version()}):
            update, state = fn(g, {"m": m, "v": v})
        return update, state["m"], state["v"]

    host_code.__name__ = f"{proto.MARK}.result_1_over_{1 + crossed}.result_2_over_{2 - crossed}"
    hook.register("cpu", hook.HOST_CODE_ONLY)
    g, state = arguments((512, 512))
    want, old = host_code(g, *state.values()), [jnp.copy(x) for x in state.values()]
    addresses = [x.unsafe_buffer_pointer() for x in (old[::-1] if crossed else old)]
    compiled = jax.jit(host_code).lower(g, *old).compile()
    got = compiled(g, *old)
    assert [x.unsafe_buffer_pointer() for x in got[1:]] == addresses
    assert_close(got, want, rtol=1e-3, atol=1e-5)
    if fn is moments:
        assert len(array_loops(compiled.as_text(), g.shape)) == 1


def sliced_host_code(fn, shapes, dtypes):
    """A GPU's host code for one layer, as the pass hands it to the CPU compiler."""

    def host_code(index, g, m, v):
        with set_xla_metadata(**{proto.MARK: hook.version()}):
            old = {
                k: jax.lax.dynamic_slice_in_dim(x, index, 1, allow_negative_indices=False)
                for k, x in zip("mv", (m, v), strict=True)
            }
            update, new = fn(g, old)
            write = functools.partial(
                jax.lax.dynamic_update_slice_in_dim,
                start_index=index,
                axis=0,
                allow_negative_indices=False,
            )
            return update, write(m, new["m"].astype(m.dtype)), write(v, new["v"].astype(v.dtype))

    host_code.__name__ = f"{proto.MARK}.result_1_over_2.result_2_over_3"
    hook.register("cpu", hook.HOST_CODE_ONLY)
    arrays = random_tree(shapes={"g": (1, *shapes[1:]), "m": shapes, "v": shapes})
    return host_code, [x.astype(dtype) for x, dtype in zip(arrays.values(), dtypes, strict=True)]


def reads_old(g, state):
    return jnp.sign(state["m"] + g), {"m": 0.9 * state["m"] + g, "v": state["v"] * state["m"]}


def follows(g, state):
    # The product is exact, so a fused multiply-add cannot tip the rounding to bfloat16.
    m = 0.5 * state["m"] + g
    return (state["v"] - m).astype(jnp.bfloat16), {"m": m, "v": state["v"] - m}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "dtypes", [("f4", "f4", "f4"), ("bfloat16", "f4", "f4"), ("f4", "bfloat16", "f4")], ids=str
)
@pytest.mark.parametrize("fn", [moments, reads_old, follows, swaps])
def test_a_gpus_host_code_writes_its_slice_in_place(monkeypatch, fn, dtypes, threads):
    monkeypatch.setattr(hook, "cores", lambda: threads)
    host_code, (g, *state) = sliced_host_code(fn, (3, 701, 509), dtypes)
    want, addresses = host_code(1, g, *state), [x.unsafe_buffer_pointer() for x in state]
    compiled = jax.jit(host_code).lower(1, g, *state).compile()
    got = compiled(1, g, *state)
    assert [x.unsafe_buffer_pointer() for x in got[1:]] == addresses
    assert_close(
        got,
        want,
        rtol=2e-2 if "bfloat16" in dtypes else 1e-4,
        atol=2e-2 if "bfloat16" in dtypes else 1e-5,
    )
    if fn is not swaps:  # Each of its arrays is made from the other, so no order is safe.
        assert compiled.memory_analysis().temp_size_in_bytes < 1024
        passes = array_loops(compiled.as_text(), (3, 701, 509))
        assert all(" fusion(" in line for line in passes)
        assert len(passes) == 1 or dtypes[1] != dtypes[2]


def test_a_lone_result_stays_on_the_host():
    scale = on_host(lambda _, x: (None, 2 * x))
    x = arguments()[0]
    result = jax.jit(lambda x: scale(None, x)[1])(x)
    assert_on_host(result)
    assert_equal(result, 2 * x)


def test_other_programs_are_left_alone():
    run_donating(moments, *arguments())
    assert len(array_loops(jax.jit(moments).lower(*arguments()).compile().as_text(), SHAPE)) == 3


def test_a_failing_rewrite_names_the_way_around_it(monkeypatch):
    monkeypatch.setattr(loops, "merge", lambda *_: {}["new field"])
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"new field.*OFFLOAD_OPT_XLA_PASS=off"):
        run_donating(moments, *arguments())
    with pass_turned("off"):
        assert_close(run_donating(moments, *arguments())[0], moments(*arguments()))


def test_a_misspelt_setting_is_refused():
    with pass_turned("no"), pytest.raises(ValueError, match="Write on or off"):
        run_donating(moments, *arguments())


def test_lowering_for_a_backend_that_is_not_here():
    traced = jax.jit(on_host(moments)).trace(*arguments())
    assert "_xla_compute_type" in traced.lower(lowering_platforms=("rocm",)).as_text()


def test_vmap_with_unmapped_state_still_registers_the_pass(monkeypatch):
    platforms = []
    monkeypatch.setattr(hook, "register", lambda platform, _: platforms.append(platform))
    g, state = arguments()
    jax.jit(jax.vmap(on_host(moments), in_axes=(0, None))).lower(jnp.stack([g, g]), state)
    assert platforms == ["cpu"]
