"""A stack keeps its sharding in the layer loop, where the partitioner would choose another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt._tools.planner.targets import Target
from tests.support import make_mesh
from tests.support.compiling import assert_sound, compile_step, with_limits
from tests.support.scanned import OPTIMIZERS, Model
from tests.support.xla_pass import needs_pass

# The gradient of a gain is divided like the matrix beside it, and that of "down" over "model".
SPECS = {"embed": P("data", "model"), "up": P(None, "data"), "down": P(), "gain": P()}
FSDP = {"embed": P("data"), "up": P(None, "data"), "down": P(None, "data"), "gain": P()}


@pytest.mark.accelerator
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize(
    ("name", "mode"), [("adamw", "host"), ("block rms", "stream"), ("factored", "host")]
)
def test_a_replicated_stack_is_not_divided_in_the_loop(name, mode):
    model, mesh = Model(tied=True), make_mesh(data=2, model=2)
    params = jax.tree.map_with_path(
        lambda path, x: jax.device_put(x, NamedSharding(mesh, SPECS[path[-1].key])), model.params()
    )
    tx = offload_opt.offload(OPTIMIZERS[name], min_size=0, mode=mode)
    before = params, tx.init(params)
    after = offload_opt.jit(model.step(tx))(*before, np.arange(8))[:2]
    for (path, old), new in zip(
        jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True
    ):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim), path


def compile_replicated(name, optimizer, memory, specs, micro_batches=1, **options):
    model = Model(layers=4, width=256, tied=True, dtype="bfloat16", micro_batches=micro_batches)
    target = Target(name, {"data": 2, "model": 2})
    tx = offload_opt.offload(OPTIMIZERS[optimizer], min_size=0, master_dtype=jnp.float32, **options)

    def abstract(path, x):
        sharding = NamedSharding(target.mesh, specs[path[-1].key], memory_kind=memory)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    def step(params, state, tokens):
        return tx.apply(model.gradients(offload_opt.to_device(params), tokens), state, params)

    params = jax.tree.map_with_path(abstract, model.shapes())
    tokens = target.abstract(jax.ShapeDtypeStruct((16,), jnp.int32))
    with with_limits(smallest_group=2**14, largest_whole_leaf=2**18, smallest_piece=2**17):
        return compile_step(target, step, params, offload_opt.abstract_state(tx, params), tokens)


@needs_pass
@pytest.mark.compiler("cuda")
@pytest.mark.parametrize("case", [("adamw", "pinned_host", SPECS), ("factored", "device", FSDP)])
@pytest.mark.sampled(2)
def test_a_replicated_stack_is_neither_gathered_nor_copied_on_the_host(compiler, case):
    executable = compiler(compile_replicated, "H100", *case)
    assert_sound(executable)
    assert executable.host_peak == executable.host_arguments


@needs_pass
@pytest.mark.compiler("cuda")
@pytest.mark.parametrize(("optimizer", "bits"), [("clipped", None), ("block rms", 8)])
@pytest.mark.sampled(2)
def test_a_waiting_gradient_is_sharded_like_its_state(compiler, optimizer, bits):
    specs = SPECS | {"up": P(), "down": P(None, None, "data")}
    options = {"micro_batches": 2, "gradients": "host", "state_bits": bits, "mode": "auto"}
    assert_sound(compiler(compile_replicated, "H100", optimizer, "device", specs, **options))
