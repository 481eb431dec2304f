"""Every optimizer through the TPU and CUDA compilers."""

import jax
import optax
import pytest
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt._tools.planner.targets import Target
from tests.support import optimizers
from tests.support.compiling import assert_sound, both_targets, compile_step

pytestmark = pytest.mark.compiler

# One of each shape of program. --exhaustive compiles the rest.
SAMPLE = {
    "adafactor",
    "apply_if_finite",
    "MultiSteps",
    "contrib.muon",
    "contrib.prodigy",
    "lamb",
    "sgd",
}

# Two matrices of one shape, sharded as tensor parallelism has them.
LEAVES = {
    "w": ((256, 256), P("data", "model")),
    "v": ((256, 256), P("model", "data")),
    "b": ((512,), P("model")),
}
MESHES = {1: {"data": 1, "model": 1}, 4: {"data": 2, "model": 2}}


def compile_optimizer(target_name, name, devices, mode):
    target = Target(target_name, MESHES[devices])
    tx = offload_opt.offload(optimizers.build(name), mode=mode, min_size=0)
    leaves = {
        key: target.abstract(jax.ShapeDtypeStruct(shape, "float32"), spec)
        for key, (shape, spec) in LEAVES.items()
    }
    params = optimizers.parameters(name, leaves)
    state = offload_opt.abstract_state(tx, params)

    def step(params, state):
        grads, extra = optimizers.arguments(name, params)
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    offloaded = sum(x.sharding.memory_kind == "pinned_host" for x in jax.tree.leaves(state))
    return compile_step(target, step, params, state), offloaded


@both_targets
@pytest.mark.parametrize("mode", ["host", pytest.param("stream", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("devices", [pytest.param(1, marks=pytest.mark.exhaustive), 4])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n in SAMPLE else pytest.mark.exhaustive)
        for n in optimizers.factories()
    ],
)
def test_compiles_in_place_with_local_host_code(compiler, target, name, devices, mode):
    executable, offloaded = compiler(compile_optimizer, target, name, devices, mode)
    assert len(assert_sound(executable).host_parameters()) == offloaded
