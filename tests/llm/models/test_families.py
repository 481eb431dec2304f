"""Families with experts or with several kinds of layers. test_weights.py has their numbers."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from offload_opt.llm.models import configs, families, lora
from offload_opt.llm.models.reading import Settings
from offload_opt.llm.objectives import Balancing
from tests.support import ROOT, assert_close, make_mesh, published
from tests.support.decoders import loss_of
from tests.support.runtime import random_weights

MODELS = ROOT / "tests/fixtures/models"
EACH = pytest.mark.parametrize(
    "name",
    [
        *("gemma3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_moe_dense"),
        *("phi3", "gpt_oss", "gemma4", "gemma4_moe", "gemma4_small"),
    ],
)
FILLED = {"Qwen3.6-27B": 1.05, "Qwen3-30B-A3B with two dense layers": 1.11}
FILLED |= {"Gemma 4 31B": 1.16, "Gemma 4 E4B": 1.07}
"""The stacks over the parameters, where zeros add more than 3%. The manual has these figures."""
TOKENS = np.random.default_rng(0).integers(0, 264, (4, 13), np.int32)


def place_of(tensor):
    return *tensor.index, *map(slice, tensor.shape)


def zeros(shapes):
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def made(name):
    """With zeros wherever no tensor is."""
    model = configs.find(str(MODELS / name))
    values, weights = (
        random_weights(model.parameters()),
        zeros(model.parameters()),
    )
    for tensor in model.tensors():
        scale = 3 if len(tensor.shape) > 1 else 0.5
        tensor.leaf(weights)[place_of(tensor)] = scale * tensor.leaf(values)[place_of(tensor)]
    return model, weights


@EACH
@pytest.mark.sampled(10)
def test_packed_records_on_a_mesh_in_pieces_are_the_records_alone(name):
    (model, weights), mesh = made(name), make_mesh(data=2)
    packed, segments = TOKENS.copy(), np.tile(np.repeat([1, 2], [6, 7]), (4, 1))
    packed[:, 6] = ~packed[:, 6]
    alone = np.concatenate(
        [np.pad(TOKENS[:, :6], ((0, 0), (0, 1)), constant_values=~0), TOKENS[:, 6:]]
    )
    want = jax.jit(jax.value_and_grad(loss_of(model.run_with(remat=False))))(weights, alone)

    pieces = model.run_with(piece_tokens=4, attention_block=5)
    shardings = jax.tree.map(lambda x: x.sharding, model.parameters(mesh=mesh))
    rows = jax.device_put((packed, segments), jax.NamedSharding(mesh, jax.P("data")))
    gradient = jax.jit(jax.value_and_grad(loss_of(pieces)))
    got = gradient(jax.device_put(weights, shardings), rows[0], None, rows[1])
    assert_close(got, want, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_moe_dense", "gemma4_small"])
@pytest.mark.sampled(3)
def test_separate_layers_have_no_spare_room_and_the_same_loss(name):
    model, weights = made(name)
    separate = zeros(model.parameters(stacked=False)) | {
        key: x for key, x in weights.items() if key != "layers"
    }
    for number, layer in enumerate(separate["layers"]):
        for key, x in layer.items():
            x[...] = weights["layers"][key][number][tuple(map(slice, x.shape))]
    assert sum(x.size for x in jax.tree.leaves(separate)) == model.size
    loss = jax.jit(loss_of(model, Balancing(0.5)))
    assert_close(loss(separate, TOKENS), loss(weights, TOKENS))


@EACH
@pytest.mark.sampled(10)
def test_adapters_merge_into_layers_of_any_kind(name):
    model, weights = made(name)
    adapters = random_weights(lora.init(model, 2, jax.random.key(0)), seed=1)
    merged = jax.tree.map(np.array, weights)
    for tensor in model.tensors():
        leaf = tensor.leaf(merged)
        leaf[place_of(tensor)] = lora.merged(tensor, leaf[place_of(tensor)], adapters)
    loss = jax.jit(loss_of(model))
    assert_close(loss(merged, TOKENS), loss(lora.joined(weights, adapters), TOKENS))
    assert abs(loss(merged, TOKENS) - loss(weights, TOKENS)) > 1e-4


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("qwen3_moe", {"mlp_only_layers": "0"}, "mlp_only_layers must be a list"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step must be"),
        ("qwen3_moe", {"num_experts_per_tok": 6}, "num_experts_per_tok must be .* to 5"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("qwen3", {"num_experts": 4}, "num_experts"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ("qwen3_5", {"attention_bias": True}, "attention_bias"),
        ("qwen3_5", {"layer_types": ["full_attention"]}, "an entry for each layer"),
        ("qwen3_5_moe", {"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("phi3", {"resid_pdrop": 0.1}, "resid_pdrop"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("phi3", {"rope_parameters": {"rope_type": "longrope"}}, "short_factor must be a list"),
        ("phi3", {"head_dim": 16}, "factors must have 6, not 3"),
        ("gpt_oss", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "'skip' in per_layer_config"),
        ("gemma4", {"num_kv_shared_layers": 1}, "no keys of their kind to share"),
        ("gemma4_moe", {"use_double_wide_mlp": True}, "use_double_wide_mlp"),
        ("gemma4_small", {"vocab_size_per_layer_input": 8}, "vocab_size_per_layer_input"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, change, message):
    config = json.loads((MODELS / name / "config.json").read_text())
    config.get("text_config", config).update(change)
    with pytest.raises(ValueError, match=message):
        families.exact_decoder(config)


def test_quantized_weights_are_refused_beside_a_text_config():
    config = json.loads((MODELS / "gemma3/config.json").read_text())
    with pytest.raises(ValueError, match="quantization_config"):
        families.exact_decoder(config | {"quantization_config": {"bits": 4}})


def test_gemmas_settings_of_transformers_4_give_the_same_model():
    config = json.loads((MODELS / "gemma3/config.json").read_text())
    text = {key: x for key, x in config["text_config"].items() if "rope" not in key}
    text |= {"layer_types": None, "sliding_window_pattern": 2}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    older, newer = families.exact_decoder(config | {"text_config": text}), families.decoder(config)
    assert older.mixers == newer.mixers[:2]
    assert dataclasses.replace(older, mixers=newer.mixers) == newer


def test_gemma_4s_published_settings_give_the_same_model():
    config = json.loads((MODELS / "gemma4/config.json").read_text())
    older = {key: x for key, x in config.items() if key != "per_layer_config"}
    older |= {"global_head_dim": 16, "num_global_key_value_heads": 1}
    assert families.exact_decoder(older) == families.exact_decoder(config)


def test_phis_published_settings_give_the_same_model():
    config = json.loads((MODELS / "phi3/config.json").read_text())
    factors = {key: config["rope_parameters"][key] for key in ("short_factor", "long_factor")}
    older = {"rope_parameters": None, "rope_scaling": {"type": "longrope"} | factors}
    older |= {"partial_rotary_factor": 0.75, "rope_theta": 1e4}
    older |= {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}
    assert families.exact_decoder(config | older) == families.exact_decoder(config)


@pytest.mark.parametrize("name", published.MODELS)
def test_published_shapes_have_the_sizes_that_transformers_counts(name):
    model = published.decoder(name)
    assert model.size == published.MODELS[name][2]
    stacked = sum(x.size for x in jax.tree.leaves(model.parameters()))
    assert stacked <= FILLED.get(name, 1.03) * model.size


def test_the_manuals_objectives_train():
    section = (ROOT / "docs/models.md").read_text().partition("from Python\n")[2].split("\n## ")[0]
    names = {}
    for block in section.split("```python\n")[1:]:
        exec(block.partition("```")[0], names)
    assert names["trainer"].evaluate(names["tokens"]) < -names["log_probs"].mean()
    assert names["dpo"].evaluate(*names["pairs"]) < np.log(2) - 1e-3  # The reference's own loss.


def test_the_manuals_family_reads_a_config():
    page = (ROOT / "docs/models.md").read_text()
    exec(page.partition("## Add a family")[2].split("```")[1].removeprefix("python"), names := {})
    config = json.loads((MODELS / "mistral/config.json").read_text())
    config["layer_types"] = ["full_attention", "sliding_attention"]
    model = names["FAMILIES"]["ministral"].read(Settings(config))
    assert [mixer.window for mixer in model.mixers] == [None, 5]
    assert families.exact_decoder(config) == model  # Transformers takes it for a Ministral too.
