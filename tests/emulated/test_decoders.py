"""The step of `finetune` on XLA's CUDA runtime, against plain optax on the CPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import offload_opt
from offload_opt.llm.models import configs, grouped
from offload_opt.llm.models.config import Experts
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.training import Rows, Training
from tests.support import ROOT, assert_close, runtime

pytestmark = pytest.mark.emulated
DENSE = Decoder(4, 64, 128, 2, 1, 96, tied=False).run_with(piece_logits=32 * 96)
# Every token goes to every expert, so rounding cannot change a router's choice.
MIXTURE = dataclasses.replace(DENSE, layers=2, experts=Experts(4, 4, 32))


def batches(rows):
    random = np.random.default_rng(0)
    segments = np.broadcast_to(np.int32(np.arange(rows.length + 1) >= 5), (rows.count, 17))
    for _ in range(3):
        tokens = random.integers(0, DENSE.vocab, segments.shape, np.int32)
        yield tokens, np.float32(rows.length - 1), segments


def case(name, model, strategy, devices=1, tolerance=0.1, dtype=jnp.bfloat16, marks=()):
    return pytest.param(model, strategy, devices, tolerance, dtype, id=name, marks=marks)


def family(name, strategy, **options):
    """A fixture's kinds of layers, at the width of the others, and with every expert active."""
    model = configs.find(str(ROOT / "tests/fixtures/models" / name))
    experts = model.experts and dataclasses.replace(model.experts, active=model.experts.count)
    sizes = {"width": DENSE.width, "vocab": DENSE.vocab, "head_width": model.head}
    model = dataclasses.replace(model, experts=experts, execution=DENSE.execution, **sizes)
    return case(name, model, strategy, marks=pytest.mark.exhaustive, **options)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("model", "strategy", "devices", "tolerance", "dtype"),
    [
        case("saved results", DENSE.run_with(saved=("gate", "k", "attention")), "weights"),
        case("blocks of attention", DENSE.run_with(attention_block=4), "stream-weights"),
        # A value that rounds the other way moves by an eighth, and a gradient by a quarter.
        case("fp8", DENSE.run_with(fp8=True, saved=("q",)), "stream-gradients", tolerance=0.25),
        case("experts", MIXTURE, "stream-weights"),
        case("experts on two cards", MIXTURE, "weights", devices=2),
        family("phi3", "weights"),
        family("gpt_oss", "stream-weights"),
        # From random weights, noise as small as bfloat16's sends Qwen3.5 a wholly other way.
        family("qwen3_5_moe", "stream-weights", dtype=jnp.float32, tolerance=0.01),
        family("gemma4_small", "weights", dtype=jnp.float32, tolerance=0.01),
    ],
)
def test_training_is_plain_optaxs(model, strategy, devices, tolerance, dtype):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("data",))
    rows = Rows(devices, 16, 8 // devices, packed=True)
    training = Training.of(model, rows, dtype, mesh)
    start = runtime.random_weights(model.parameters())
    placement = dataclasses.replace(
        offload_opt.STRATEGIES[strategy], activations="host", update_first=True
    )
    is_narrow = dtype == jnp.bfloat16
    master_dtype = jnp.float32 if is_narrow else None
    tx = offload_opt.offload(runtime.CLIPPED, min_size=1024, master_dtype=master_dtype)
    # As users run bfloat16: the matmuls add to the sums.
    with jax.default_matmul_precision(None if is_narrow else "highest"):
        trainer = training.trainer(tx, strategy=placement, progress=None)
        trainer.load(jax.tree.map(lambda x: x.astype(dtype), start))
        for batch in batches(rows):
            trainer.step(*batch)
        got = runtime.masters(trainer.params, trainer.state)

    plain = Training.of(model.run_with(saved=(), attention_block=None), rows, jnp.float32, mesh)
    want = runtime.reference(lambda p, x: plain.loss(p, *x), runtime.CLIPPED, start, batches(rows))
    runtime.assert_moved_alike(got, want, start, tolerance)


@pytest.mark.exhaustive
def test_an_expert_with_no_token_and_one_with_all_of_them():
    def expert(x, shares, own):
        return shares[:, None] * jnp.tanh(x @ own["up"])

    def loss(weights, x):
        chosen = jnp.stack([jnp.zeros(len(x), int), 2 + jnp.arange(len(x)) % 2], axis=1)
        return jnp.sin(grouped.apply(expert, (x, chosen, x[:, :2]), weights)).sum()

    random = np.random.default_rng(0)
    given = {"up": np.float32(random.normal(size=(4, 16, 16)))}, np.float32(random.random((45, 16)))
    got = jax.jit(jax.grad(loss, (0, 1)))(*given)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(got, jax.jit(jax.grad(loss, (0, 1)))(*given), atol=1e-4)
    assert not got[0]["up"][1].any()
