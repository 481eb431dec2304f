"""The lines of docs/guide.md, against the real Tunix. REQUIRE_TUNIX makes its absence fail."""

import contextlib
import importlib.util
import os
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import offload_opt
from tests.support import (
    ROOT,
    assert_close,
    assert_equal,
    assert_on_host,
    count_compiles,
    make_mesh,
)

if not (os.environ.get("REQUIRE_TUNIX") or importlib.util.find_spec("tunix")):
    pytest.skip("Tunix is not installed", allow_module_level=True)

from flax import nnx
from orbax.checkpoint import v1 as ocp
from tunix.sft.checkpoint_options import TunixCheckpointingOptions
from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig

# Tunix finds its mesh only in `with mesh:`.
pytestmark = pytest.mark.filterwarnings("ignore:`with mesh:DeprecationWarning")
PAGE = (ROOT / "docs/guide.md").read_text().partition("### Tunix\n")[2]
SUBCLASS, USE = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
INNER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))
TX = offload_opt.offload(INNER, min_size=0)
BATCHES = [{"x": x} for x in np.random.default_rng(0).normal(size=(4, 8, 16)).astype(np.float32)]
on_one_device_and_a_mesh = pytest.mark.parametrize("sharded", [False, True], ids=["one", "mesh"])


@pytest.fixture(scope="module")
def adapted():
    names = {}
    exec(SUBCLASS, names)
    return names["OffloadedTrainer"]


class Net(nnx.Module):
    def __init__(self, sharded, lora, dtype):
        rngs, init = nnx.Rngs(0), nnx.initializers.normal(0.3)
        init = nnx.with_partitioning(init, ("fsdp", "tp")) if sharded else init
        self.linear = nnx.Linear(16, 16, kernel_init=init, param_dtype=dtype, rngs=rngs)
        self.lora = lora and nnx.LoRA(16, 4, 16, a_initializer=init, b_initializer=init, rngs=rngs)

    def __call__(self, x):
        return jnp.tanh(self.linear(x)) + (self.lora(x) if self.lora else 0)


@contextlib.contextmanager
def building(cls, tx, sharded, lora=False, dtype=jnp.float32, **config):
    with contextlib.ExitStack() as stack:
        if sharded:
            mesh = make_mesh(fsdp=4, tp=2)
            stack.enter_context(jax.set_mesh(mesh))
            stack.enter_context(mesh)
            stack.enter_context(nnx.use_eager_sharding(True))  # Importing Tunix turns it off.
        trainer = cls(Net(sharded, lora, dtype), tx, TrainingConfig(eval_every_n_steps=2, **config))
        yield trainer.with_loss_fn(lambda model, x: jnp.mean((model(x) - x) ** 2))


def state_of(trainer):
    return jax.tree.leaves(trainer.optimizer.opt_state)


def train(*args, **options):
    with building(*args, **options) as trainer:
        trainer.train(BATCHES)
    return jax.tree.leaves(nnx.state(trainer.model)), state_of(trainer)


def test_the_example_runs():
    names = {}
    exec(SUBCLASS + USE, names)
    assert names["trainer"].train_steps == 3


@on_one_device_and_a_mesh
@pytest.mark.parametrize(
    "options", [{}, {"lora": True, "gradient_accumulation_steps": 2}], ids=["full", "lora-summed"]
)
def test_it_gives_plain_optaxs_numbers(adapted, sharded, options):
    with building(adapted, TX, sharded, **options) as trainer:
        assert_on_host(state_of(trainer))
        trainer.train(BATCHES, eval_ds=BATCHES[:1])
    got = jax.tree.leaves(nnx.state(trainer.model)), state_of(trainer)
    want = train(PeftTrainer, INNER, sharded, **options)
    assert_close(got, want, atol=1e-5)
    assert_on_host(got[1])
    name, leaf = ("lora", "lora_a") if options else ("linear", "kernel")
    moment = trainer.optimizer.opt_state[1][0].mu[name][leaf].get_value()
    assert moment.addressable_data(0).size == moment.size // (8 if sharded else 1)


def test_later_steps_compile_nothing_and_update_the_state_in_place(adapted):
    def buffers():
        arrays = (x for x in state_of(trainer) if x.ndim)
        return [part.data.unsafe_buffer_pointer() for x in arrays for part in x.addressable_shards]

    with building(adapted, TX, True, gradient_accumulation_steps=2) as trainer:
        trainer.is_managed_externally = True
        trainer.train(BATCHES[:1])
        before = buffers()
        with count_compiles() as compiles:
            trainer.train(BATCHES[1:])
    assert (trainer.train_steps, compiles.count, buffers()) == (2, 0, before)


@on_one_device_and_a_mesh
def test_masters_follow_a_float32_run(adapted, sharded):
    tx = offload_opt.offload(INNER, min_size=0, master_dtype=jnp.float32)
    with building(adapted, tx, sharded, dtype=jnp.bfloat16) as trainer:
        start = jax.tree.map(lambda x: x.astype(jnp.float32), nnx.state(trainer.model))
        trainer.train(BATCHES)
    with building(PeftTrainer, INNER, sharded) as wide:
        nnx.update(wide.model, start)
        wide.train(BATCHES)
    masters = jax.tree.leaves(trainer.optimizer.opt_state.master.weights)
    assert_close(masters, jax.tree.leaves(nnx.state(wide.model)), atol=2e-3)
    rounded = [np.asarray(x).astype(jnp.bfloat16) for x in masters]
    assert_equal(jax.tree.leaves(nnx.state(trainer.model)), rounded)
    assert_on_host(state_of(trainer))


@on_one_device_and_a_mesh
def test_a_resumed_run_equals_one_that_never_stopped(adapted, sharded, tmp_path):
    tx = offload_opt.offload(INNER, min_size=0, master_dtype=jnp.float32)
    every_step = ocp.training.save_decision_policies.FixedIntervalPolicy(1)
    options = {
        "dtype": jnp.bfloat16,
        "gradient_accumulation_steps": 2,
        "checkpoint_root_directory": str(tmp_path),
        "checkpointing_options": TunixCheckpointingOptions(save_decision_policy=every_step),
    }
    want = train(adapted, tx, sharded, **options)
    shutil.rmtree(tmp_path / "2")  # Step 1 was written in the background as its state was donated.
    with building(adapted, tx, sharded, **options) as trainer:
        assert trainer.train_steps == 1
        assert_on_host(state_of(trainer))
        trainer.train(BATCHES)
    assert_equal((jax.tree.leaves(nnx.state(trainer.model)), state_of(trainer)), want)


def test_unadapted_on_one_device_it_trains():
    got = train(PeftTrainer, TX, False)
    assert_close(got, train(PeftTrainer, INNER, False), atol=1e-5)
    assert_on_host(got[1])


def test_unadapted_on_a_mesh_it_warns_or_raises():
    with pytest.warns(UserWarning, match="Offloaded state is in device memory"):
        got = train(PeftTrainer, TX, True)
    assert_close(got, train(PeftTrainer, INNER, True), atol=1e-5)
    assert_on_host(got[1])
    with pytest.raises(TypeError, match="cond branches must have equal output types"):
        train(PeftTrainer, TX, True, gradient_accumulation_steps=2)
