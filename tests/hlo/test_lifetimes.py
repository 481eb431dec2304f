"""The order in which a GPU runs a backward pass, and the memory that this takes."""

import jax
import jax.numpy as jnp
import optax
import pytest

import offload_opt
from offload_opt._hlo import hook
from offload_opt._hlo.device import lifetimes
from offload_opt._hlo.device.storage import Storage, Usage
from offload_opt._tools.planner.targets import Target
from tests.support import plain_apply
from tests.support.compiling import abstract_params, assert_sound, clipped_adamw, compile_step
from tests.support.xla_pass import needs_pass, order_of, parse

pytestmark = needs_pass
MIB = 2**20
TOKEN_BYTES = 65536
"""The size of one feature over a batch: 32,768 tokens in bfloat16."""
WIDE, SQUARE, HOSTED = "f32[8192,1024]", "f32[1024,1024]", "f32[1024,1024]{1,0:S(5)}"
"""32 MiB, 4 MiB, and 4 MiB of the host's."""
LINES = {
    "a": f"{WIDE} fusion(x, w), kind=kCustom, calls=forward",
    "b": f"{WIDE} fusion(x, w), kind=kCustom, calls=forward2",
    "da": f"{SQUARE} fusion(a), kind=kCustom, calls=gradient",
    "db": f"{SQUARE} fusion(b), kind=kCustom, calls=gradient2",
    "norm": "f32[] fusion(a), kind=kInput, calls=total",
    "start": f"({HOSTED}, {SQUARE}, u32[]) copy-start(da)",
    "done": f"{HOSTED} copy-done(start)",
    "call": 'f32[] custom-call(), custom_call_target="other"',
}
KERNELS = """
total{n} {{
  x = {wide} parameter(0)
  ROOT y = f32[] custom-call(x), custom_call_target="norm"
}}
forward{n} {{
  x = {wide} parameter(0)
  w = {square} parameter(1)
  ROOT y = {wide} dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
}}
gradient{n} {{
  x = {wide} parameter(0)
  ROOT y = {square} dot(x, x), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}
}}
"""


def scheduled(names):
    kernels = "".join(KERNELS.format(n=n, wide=WIDE, square=SQUARE) for n in ("", "2"))
    lines = [f"x = {WIDE} parameter(0)", f"w = {SQUARE} parameter(1)"]
    lines += [f"{name} = {LINES[name]}" for name in names.split()]
    lines += [f"ROOT results = ({SQUARE}) tuple(db)"]
    return parse(f"{kernels}\nENTRY main {{\n" + "\n".join(lines) + "\n}")


def shortened(names):
    """The order after the pass, and the peak in MiB before and after."""
    module = scheduled(names)
    usage = Usage(Storage(module), module.entry)
    before = usage.peak(module.entry.schedule)
    lifetimes.shorten(module)
    order = module.entry.schedule
    found = (i.name.partition(".")[0] for i in order)
    return " ".join(x for x in found if x in LINES), before // MIB, usage.peak(order) // MIB


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        pytest.param("a b da db start done", ("a da start b done db", 68, 36), id="late gradient"),
        pytest.param(
            "a da b start db done", ("a da b start db done", 36, 36), id="nothing to gain"
        ),
        pytest.param("a call b db norm", ("a norm call b db", 64, 32), id="late reduction"),
        pytest.param(
            "a b call da db start done", ("a b call da db start done", 68, 68), id="unknown call"
        ),
    ],
)
def test_schedules_worked_out_by_hand(given, expected):
    assert shortened(given) == expected


def test_a_program_with_no_transfer_is_left_alone():
    module = scheduled("a b da db")
    assert not hook._after_scheduling(module)
    assert order_of(module, "main")[2:6] == ["a", "b", "da", "db"]


def compile_separate_layers(name, options, dtype):
    """Rematerialized layers whose activations outweigh their weights. None is clipped SGD."""
    target = Target(name)
    sgd = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1e-3))
    masters = {"master_dtype": jnp.float32} if dtype == "bfloat16" else {}
    tx = sgd if options is None else clipped_adamw(**masters, **options)
    shapes = {"gate": (512, 2048), "up": (512, 2048), "down": (2048, 512), "gain": (512,)}
    params = [abstract_params(target, shapes, jnp.dtype(dtype))] * 6

    @jax.checkpoint
    def layer(x, w):
        h = x * w["gain"]
        return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]

    def loss(params, x):
        for w in params:
            x = layer(x, w)
        return jnp.square(x).mean()

    def step(params, state, x):
        apply = tx.apply if masters and options is not None else plain_apply(tx)
        return apply(jax.grad(loss)(params, x), state, params)

    state = (
        jax.eval_shape(tx.init, params)
        if options is None
        else offload_opt.abstract_state(tx, params)
    )
    batch = target.abstract(
        jax.ShapeDtypeStruct((TOKEN_BYTES // jnp.dtype(dtype).itemsize, 512), dtype)
    )
    return compile_step(target, step, params, state, batch)


@pytest.mark.compiler("cuda")
@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, "bfloat16"), ({"mode": "stream"}, "float32"), ({"gradients": "host"}, "bfloat16")],
    ids=str,
)
@pytest.mark.sampled(3)
def test_separate_layers_do_not_pile_up_activations(compiler, options, dtype):
    floor, found = (compiler(compile_separate_layers, "H100", x, dtype) for x in (None, options))
    one_layer = 3 * TOKEN_BYTES * 2048  # The operands of its weights' gradients.
    assert_sound(found)
    assert found.device_peak - floor.device_peak < one_layer


def test_a_fill_waits_for_its_reader():
    module = parse(f"""
    ENTRY main {{
      x = {SQUARE} parameter(0)
      zero = f32[] constant(0)
      zeros = {SQUARE} broadcast(zero), dimensions={{}}
      a = {SQUARE} negate(x)
      b = {SQUARE} negate(a)
      ROOT c = {SQUARE} add(b, zeros)
    }}""")
    lifetimes.delay_fills(module)
    assert order_of(module, "main") == ["x", "a", "b", "zero", "zeros", "c"]
