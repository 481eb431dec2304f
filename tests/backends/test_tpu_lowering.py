"""What a TPU relies on, read from the lowered program. This needs no TPU compiler."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import offload_opt
from offload_opt import offload
from tests.support.scanned import OPTIMIZERS, Model

HOST_CALL = '_xla_compute_type = "host"'


def lower(tx, shapes, step=None, devices=1, spec=None):
    mesh = AbstractMesh((devices,), ("data",), axis_types=(AxisType.Auto,))
    sharding = NamedSharding(mesh, jax.P(*spec or ()))
    params = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes
    )
    step = step or (lambda p, s, _: tx.apply(jax.tree.map(jnp.sin, p), s, p))
    tokens = jax.ShapeDtypeStruct((8,), jnp.int32)
    traced = offload_opt.jit(step, donate_argnums=(0, 1)).trace(
        params, offload_opt.abstract_state(tx, params), tokens
    )
    return traced.lower(lowering_platforms=("tpu",)).as_text()


def signature(text):
    arguments, results = re.search(r"@main\((.*?)\) -> \((.*)\) \{\n", text).groups()
    return re.split(r", (?=%arg)", arguments), re.split(r", (?=tensor<)", results)


def leaf(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("name", ["adamw", "clipped", "if finite"])
def test_state_is_on_the_host_donated_and_updated_there_in_tiles(name, devices):
    text = lower(offload(OPTIMIZERS[name]), {"w": leaf(256, 512)}, devices=devices, spec=["data"])
    arguments, results = signature(text)
    state = [x for x in arguments if "pinned_host" in x]
    partners = [results[int(re.search(r"aliasing_output = (\d+)", x)[1])] for x in state]
    assert len(state) == 2 == sum("pinned_host" in x for x in results)
    assert all("pinned_host" in x for x in partners)
    (call,) = (line for line in text.splitlines() if HOST_CALL in line)
    assert "tensor<32x32x128xf32>" in call
    assert "tensor<256x512xf32>" not in call


def test_streaming_makes_no_host_call():
    text = lower(offload(optax.adam(0.1), mode="stream"), {"w": leaf(256, 512)})
    assert HOST_CALL not in text
    assert text.count('_xla_buffer_placement = "pinned_host"') >= 2


def test_a_huge_leaf_is_written_a_piece_at_a_time_inside_its_host_call():
    text = lower(offload(optax.adam(0.1)), {"w": leaf(32, 4096, 4096)})
    (callee,) = re.findall(rf"call (@\w+).*{HOST_CALL}", text)
    assert (
        text.partition(f"private {callee}(")[2]
        .partition("func.func")[0]
        .count("dynamic_update_slice")
        == 2
    )


def test_master_weights_of_a_huge_leaf_carry_no_hashes():
    tx = offload(optax.adam(0.1), master_dtype=jnp.float32)
    loops = re.findall(r"stablehlo.while.*", lower(tx, leaf(32, 4096, 4096, dtype=jnp.bfloat16)))
    assert loops
    assert not any(re.search(r"xui(16|32)>", line) for line in loops)


def test_the_rewrites_of_the_whole_step_are_off():
    model, tx = Model(width=256), offload(OPTIMIZERS["adamw"])
    text = lower(tx, model.shapes(), model.step(tx))
    main = text[: text.index("func.func private")]
    assert HOST_CALL in main[main.rindex("stablehlo.while") :]
    assert main.count(HOST_CALL) == text.count(HOST_CALL)  # None is in the scan's body.
    with pytest.warns(UserWarning, match="not on yet for the tpu backend"):
        lower(offload(OPTIMIZERS["clipped"], gradients="host"), leaf(256, 512))
