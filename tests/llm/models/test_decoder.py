"""The decoder in pieces, against the same one with no pieces and no rematerialization."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from offload_opt._trainer import cost
from offload_opt.llm.models import configs, families, lora, presets
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.models.families import llama, qwen, sketches
from offload_opt.llm.models.rotation import Rotation
from tests.support import assert_close, make_mesh
from tests.support.decoders import loss_of
from tests.support.runtime import random_weights

MODEL = Decoder(2, 16, 24, 2, 1, 32, tied=True, biases=("q", "down"), head_norms=True, window=7)
WEIGHTS = random_weights(MODEL.parameters())
TOKENS = np.random.default_rng(0).integers(-32, 32, (6, 13), np.int32)
LLAMA = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 32}
LLAMA |= {"num_key_value_heads": 2}


@functools.cache
def naive():
    plain = MODEL.run_with(remat=False)
    return jax.jit(jax.value_and_grad(loss_of(plain)))(WEIGHTS, TOKENS)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("pieces", "devices"),
    [
        pytest.param({"piece_tokens": 48, "piece_logits": 16 * 32}, 1, id="rows, the last short"),
        pytest.param({"piece_tokens": 12, "piece_logits": 4 * 32}, 2, id="sharded rows"),
        pytest.param({"piece_tokens": 4, "attention_block": 5}, 2, id="parts of sharded rows"),
    ],
)
def test_pieces_change_nothing(pieces, devices):
    model, mesh = MODEL.run_with(**pieces), make_mesh(data=devices)
    shardings = jax.tree.map(lambda x: x.sharding, model.parameters(mesh=mesh))
    given = jax.device_put((WEIGHTS, TOKENS), (shardings, jax.NamedSharding(mesh, jax.P("data"))))
    assert_close(jax.jit(jax.value_and_grad(loss_of(model)))(*given), naive())


def test_log_probs_are_those_of_the_whole_logits():
    tokens = abs(TOKENS) % MODEL.vocab
    every = jax.nn.log_softmax(jax.jit(MODEL.logits)(WEIGHTS, tokens[:, :-1]))
    want = np.take_along_axis(every, tokens[:, 1:, None], -1)[..., 0]
    in_pieces = MODEL.run_with(piece_tokens=24, piece_logits=16 * MODEL.vocab)
    assert_close(jax.jit(in_pieces.log_probs)(WEIGHTS, tokens), want)


def test_packed_log_probs_are_each_records_own_with_zero_between():
    row, log_probs = abs(TOKENS[:1]) % MODEL.vocab, jax.jit(MODEL.log_probs)
    apart = [log_probs(WEIGHTS, row[:, :6]), np.zeros((1, 1)), log_probs(WEIGHTS, row[:, 6:])]
    packed = log_probs(WEIGHTS, row, np.repeat([1, 2], [6, 7])[None])
    assert_close(packed, np.concatenate(apart, axis=1, dtype=np.float32))


def test_the_gradient_of_log_probs_never_holds_whole_logits():
    model = Decoder(1, 16, 16, 2, 1, 4096).run_with(piece_logits=64 * 4096)
    tokens = jax.ShapeDtypeStruct((32, 65), jnp.int32)
    gradient = jax.jit(jax.grad(lambda params, tokens: model.log_probs(params, tokens).sum()))
    memory = gradient.lower(model.parameters(), tokens).compile().memory_analysis()
    whole_logits = 32 * 64 * model.vocab * 4
    assert memory.temp_size_in_bytes < whole_logits / 3


def test_separate_layers_are_the_stacked_ones():
    layers = [jax.tree.map(lambda x, n=n: x[n], WEIGHTS["layers"]) for n in range(MODEL.layers)]
    separate = WEIGHTS | {"layers": layers}
    assert jax.tree.structure(separate) == jax.tree.structure(MODEL.parameters(stacked=False))
    assert_close(jax.jit(loss_of(MODEL))(separate, TOKENS), naive()[0])


def test_cutting_long_rows_recomputes_only_the_projections_before_attention():
    def flops(piece):
        model = MODEL.run_with(piece_tokens=piece)
        return cost.matmul_flops(jax.make_jaxpr(jax.grad(loss_of(model)))(WEIGHTS, TOKENS))

    projections = sum(WEIGHTS["layers"][name].size for name in "qkv")
    assert flops(None) == flops(12) <= flops(4) <= flops(12) + 2 * 6 * 12 * projections


def test_a_common_tokens_gradient_keeps_growing_in_a_big_step():
    model, tokens = MODEL.run_with(piece_tokens=8), jnp.zeros((64, 16), int)
    total = jax.grad(lambda table: model.execution.look_up(table, tokens).sum())
    assert total(jnp.ones((2, 4), jnp.bfloat16))[0, 0] == tokens.size


def test_the_parameters_are_those_that_run_folders_hold():
    matrices = {"q": (128, 128), "k": (128, 64), "v": (128, 64), "out": (128, 128)}
    matrices |= {"gate": (128, 384), "up": (128, 384), "down": (384, 128)}
    layer = matrices | {"attention_gain": (128,), "mlp_gain": (128,)}
    made = jax.eval_shape(presets.PRESETS["tiny"].init, jax.random.key(0))
    assert jax.tree.map(lambda x: x.shape, made) == {
        "embed": (256, 128),
        "gain": (128,),
        "head": (128, 256),
        "layers": {name: (2, *shape) for name, shape in layer.items()},
    }


@pytest.mark.parametrize("kind", [*sketches.FAMILIES, *llama.FAMILIES, *qwen.FAMILIES])
def test_every_parameter_of_a_family_is_used(kind):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 4}
    experts |= {"shared_expert_intermediate_size": 4}
    settings = LLAMA | (experts if kind in ("mixtral", "qwen2_moe", "qwen3_moe") else {})
    model = families.decoder(settings | {"model_type": kind, "head_dim": 8})
    jaxpr = jax.make_jaxpr(loss_of(model.run_with(remat=False)))(
        model.parameters(stacked=False), TOKENS
    ).jaxpr
    read = {id(var) for eqn in jaxpr.eqns for var in eqn.invars}
    assert all(id(var) in read for var in jaxpr.invars)


@pytest.mark.parametrize(
    ("settings", "field", "value"),
    [
        ({"model_type": "mistral"}, "window", 4096),
        ({"model_type": "mistral", "sliding_window": None}, "window", None),
        ({"model_type": "qwen2", "sliding_window": 8}, "window", None),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 0},
            "window",
            4096,
        ),
        (
            {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2}},
            "rotation",
            Rotation(50, "linear", 2),
        ),
        ({"rope_scaling": {"type": "longrope", "long_factor": [1]}}, "rotation", Rotation()),
    ],
)
def test_settings_of_transformers_4(tmp_path, settings, field, value):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | settings))
    assert getattr(configs.find(str(tmp_path)), field) == value


@pytest.mark.parametrize(
    "change", [{"piece_tokens": 0}, {"attention_block": 2.0}, {"attention": "flash"}]
)
def test_bad_ways_to_run_are_refused(change):
    with pytest.raises(ValueError, match=f"{next(iter(change))} must be"):
        MODEL.run_with(**change)


@pytest.mark.parametrize("change", [{"window": -1}, {"head_width": 3}])
def test_bad_settings_are_refused(change):
    with pytest.raises(ValueError, match=r"whole number|even width"):
        dataclasses.replace(MODEL, **change)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("block", [1024, 5])
def test_a_packed_record_has_the_loss_that_it_has_alone(block):
    model, records = (
        MODEL.run_with(attention_block=block),
        (TOKENS[0, :4], TOKENS[1, :9]),
    )
    packed = np.concatenate([records[0], [~abs(records[1][0])], records[1][1:]])[None]
    alone = [np.concatenate([[~abs(x[0])], x[1:]])[None] for x in records]
    packed[0, 0] = alone[0][0, 0]

    def apart(weights):
        return sum(loss_of(model)(weights, x, 1) for x in alone)

    def together(weights):
        return loss_of(model)(weights, packed, 1, np.repeat([0, 1], [4, 9])[None])

    assert_close(*(jax.jit(jax.value_and_grad(fn))(WEIGHTS) for fn in (together, apart)), atol=1e-5)


def test_adapters_start_at_nothing_and_merge_into_the_weights():
    fresh, loss = lora.init(MODEL, 2, jax.random.key(0)), jax.jit(loss_of(MODEL))
    assert_close(loss(lora.joined(WEIGHTS, fresh), TOKENS), naive()[0])
    adapters, merged = random_weights(fresh, seed=1), jax.tree.map(np.array, WEIGHTS)
    for tensor in MODEL.tensors():
        leaf = tensor.leaf(merged)
        leaf[tensor.index] = lora.merged(tensor, leaf[tensor.index], adapters)
    assert_close(loss(merged, TOKENS), loss(lora.joined(WEIGHTS, adapters), TOKENS))
    assert abs(loss(merged, TOKENS) - naive()[0]) > 1e-5
