"""Loading a model's files, and writing them again."""

import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("transformers")
import safetensors.numpy

import offload_opt
from offload_opt import llm
from offload_opt.llm.console import InputError
from offload_opt.llm.hub import export, stored
from offload_opt.llm.hub.pretrained import Pretrained
from offload_opt.llm.models import configs
from offload_opt.llm.objectives import Balancing
from tests.support import assert_close, assert_equal, make_mesh
from tests.support.decoders import loss_of
from tests.support.pretrained import MODELS, exported, folder, load, store, tensors_in

TOKENS = np.arange(24)[None] * 11
EACH_MODEL = pytest.mark.parametrize("path", sorted(MODELS.iterdir()), ids=lambda path: path.name)


@EACH_MODEL
def test_logits_and_sizes_are_transformers(path):
    model, params = load(path)
    logits = jax.jit(model.logits)(params, TOKENS)
    assert_close(logits[0, :, :16], np.load(path / "logits.npy"), atol=2e-5)
    assert configs.find(str(path)) == model


def test_longrope_has_other_factors_within_the_original_context():
    model, params = load(MODELS / "phi3")
    logits = jax.jit(model.logits)(params, TOKENS[:, :16])
    assert_close(logits[0, :, :16], np.load(MODELS / "phi3/short_logits.npy"), atol=2e-5)


@pytest.mark.sampled(3)
@EACH_MODEL
def test_gradients_are_transformers(path):
    model, params = load(path)
    is_balanced = "router_aux_loss_coef" in (path / "config.json").read_text()
    balancing = Balancing(model.experts.usual_balancing) if is_balanced else None
    # Transformers counts the last token in the experts' balance, although it predicts nothing.
    tokens = np.append(TOKENS, [[~0]], axis=1)
    got = jax.jit(jax.grad(loss_of(model, balancing)))(params, tokens)
    assert_close(got, load(path / "gradients")[1], rtol=1e-3, atol=2e-5)


@EACH_MODEL
def test_an_export_has_the_tensors_of_its_source(tmp_path, path):
    params = load(path, make_mesh(data=2))[1]
    params["layers"] = offload_opt.to_host(params["layers"], min_size=0)
    found, source = tensors_in(exported(path, tmp_path, params)), tensors_in(path)
    for name in [name.removesuffix("_blocks") for name in source if name.endswith("_blocks")]:
        del source[f"{name}_blocks"], source[f"{name}_scales"], found[name]  # MXFP4 is unpacked.
    assert_equal(found, source)
    assert_equal(load(tmp_path)[1], load(path)[1])
    assert "quantization_config" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "use_sliding_window"),
        ({"intermediate_size": 32}, "gate_proj.weight .* implies"),
        ({"model_type": "llama"}, "k_proj.bias, which are not implemented"),
        ({"model_type": "qwen3"}, "lacks the tensor|implies"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        load(folder(tmp_path / "model", **settings))


def test_an_export_keeps_its_sources_keys_and_stops_as_it_learned(tmp_path):
    older = {"rope_parameters": None, "rope_theta": 5e5, "torch_dtype": "bfloat16", "custom": [1]}
    path = folder(tmp_path / "model", eos_token_id=2, **older)
    out = exported(path, tmp_path / "out", stop_tokens={257}, template="{{ messages }}")
    config, source = (json.loads((x / "config.json").read_text()) for x in (out, path))
    assert config == source | {"torch_dtype": "float32"}
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [257, 2]
    assert Pretrained.open(str(out)).tokenizer().chat_template == "{{ messages }}"
    assert len({os.stat(file).st_mode for file in out.iterdir()}) == 1


def test_an_export_replaces_an_earlier_one_only_once_it_is_whole(tmp_path, monkeypatch):
    path, out = MODELS / "qwen2", tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(export, "SHARD_BYTES", 20_000)
        before = sorted(exported(path, out).iterdir())
        assert (out / "model-00003-of-00003.safetensors") in before
        assert_equal(load(out)[1], load(path)[1])

        def no_room(*_, **__):
            raise safetensors.SafetensorError("No space left on device")

        patch.setattr(export, "save_file", no_room)
        with pytest.raises(OSError, match="No space"):
            exported(path, out)
    assert sorted(out.iterdir()) == before
    assert [file.name for file in exported(path, out).glob("model*")] == ["model.safetensors"]


def test_named_templates_are_exported_unless_another_was_learned(tmp_path):
    path = folder(tmp_path / "model", template=None)
    templates = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}", "rag": "{{ 3 }}"}
    (path / "chat_template.jinja").write_text(templates["default"])
    (path / "additional_chat_templates").mkdir()
    for name in ("tool_use", "rag"):
        (path / f"additional_chat_templates/{name}.jinja").write_text(templates[name])
    out = exported(path, tmp_path / "out")
    assert Pretrained.open(str(out)).tokenizer().chat_template == templates
    exported(path, out, template="{{ 4 }}")
    assert Pretrained.open(str(out)).tokenizer().chat_template == "{{ 4 }}"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_an_untrained_tensor_keeps_the_precision_that_it_was_stored_in(tmp_path, dtype):
    before = {name: x.astype(dtype) for name, x in tensors_in(MODELS / "qwen3_5_moe").items()}
    path = store(folder(tmp_path / "model", "qwen3_5_moe"), before)
    params = load(path, dtype=jnp.bfloat16)[1]
    params["head"] *= 2
    after = tensors_in(exported(path, tmp_path / "out", params))
    head, _ = after.pop("lm_head.weight"), before.pop("lm_head.weight")
    assert head.tobytes() == np.asarray(params["head"]).T.tobytes()
    for name, values in before.items():
        assert after[name].tobytes() == values.tobytes(), name


def test_an_index_is_read_beside_a_whole_file_only_if_it_lists_that_file(tmp_path):
    path, extra = folder(tmp_path / "model", "llama3"), {"mtp.fc.weight": np.ones((2, 2), "f")}
    own = tensors_in(path)
    safetensors.numpy.save_file(extra, path / "mtp.safetensors")
    files = dict.fromkeys(own, stored.WHOLE) | dict.fromkeys(extra, "mtp.safetensors")
    (path / stored.INDEX).write_text(json.dumps({"weight_map": files}))
    assert_equal(tensors_in(exported(path, tmp_path / "out")), own | extra)
    (path / stored.INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(own, "gone")}))
    assert_equal(tensors_in(exported(path, tmp_path / "out")), own)


@pytest.mark.parametrize("name", ["lm_head.weight", "model.norm.weight", "mtp.fc.weight"])
def test_a_float8_tensor_is_refused_wherever_it_is(tmp_path, name):
    path = folder(tmp_path / "model", "llama3")
    store(path, tensors_in(path) | {name: np.ones((264, 16), jnp.float8_e4m3fn)})
    with pytest.raises(InputError, match=f"quantized: {name} is F8_E4M3"):
        load(path)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("gpt_oss", "mlp.experts.down_proj_scales", "down_proj_blocks .* not in MXFP4"),
        ("gpt_oss", "mlp.experts.gate_up_proj_bias", r"is \[2, 64\]. .* implies \[3, 64\]"),
        ("gemma4_moe", "experts.down_proj", r"is \[4, 16, 4\]. .* implies \[5, 16, 4\]"),
    ],
)
def test_a_tensor_that_lacks_an_expert_is_refused(tmp_path, name, tensor, message):
    path, key = folder(tmp_path / "model", name), f"model.layers.1.{tensor}"
    with pytest.raises(InputError, match=message):
        load(store(path, tensors_in(path) | {key: tensors_in(path)[key][1:]}))


def test_a_layer_that_shares_keys_may_have_unused_ones_of_its_own(tmp_path):
    path, layers = folder(tmp_path / "model", "gemma4_small"), "model.language_model.layers"
    tensors = tensors_in(path)
    tensors[f"{layers}.3.self_attn.k_proj.weight"] = tensors[f"{layers}.0.self_attn.k_proj.weight"]
    assert_equal(tensors_in(exported(store(path, tensors), tmp_path / "out")), tensors)


def test_phi_needs_none_of_the_code_that_its_folder_names(tmp_path):
    code = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM", "AutoTokenizer": "a/b"}
    path = folder(tmp_path / "model", "phi3", auto_map=code)
    assert Pretrained.open(str(path)).tokenizer().eos_token == "</s>"
    assert "auto_map" not in (exported(path, tmp_path / "out") / "config.json").read_text()


def test_a_folder_whose_weights_are_not_its_model_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"weights are in ema\.safetensors"):
        load(folder(tmp_path / "averaged", transformers_weights="ema.safetensors"))
    path = folder(tmp_path / "adapted")
    (path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="PEFT adapter"):
        load(path)
    (path / "config.json").unlink()
    with pytest.raises(InputError, match="PEFT adapter"):
        load(path)


def test_a_link_to_a_deleted_template_is_not_taken_for_no_template(tmp_path):
    path = folder(tmp_path / "model")
    (path / "chat_template.jinja").symlink_to(tmp_path / "blob")
    with pytest.raises(InputError, match="link to a file that is gone"):
        Pretrained.open(str(path)).tokenizer()


def test_tokenizer_json_outranks_tekken(tmp_path):
    package = pytest.importorskip("mistral_common").__path__[0]
    path = folder(tmp_path / "model", "mistral")
    shutil.copy(f"{package}/data/tekken_240718.json", path / "tekken.json")
    tokenizer = Pretrained.open(str(path)).tokenizer()
    assert tokenizer.backend_tokenizer.token_to_id("</s>") == 257


def test_the_public_loader_takes_a_stored_head_over_a_config_that_says_tied(tmp_path):
    model, params = llm.load(folder(tmp_path / "tied", tie_word_embeddings=True))
    assert not model.tied
    np.testing.assert_array_equal(params["head"].T, tensors_in(tmp_path / "tied")["lm_head.weight"])


def test_an_identity_covers_every_weight_and_not_the_division_into_files(tmp_path, monkeypatch):
    def matches(path, recorded):
        with stored.opened(Pretrained.open(str(path))) as weights:
            return weights.has_identity(recorded)

    path, tensors = folder(tmp_path / "model", "qwen3_5_moe"), tensors_in(MODELS / "qwen3_5_moe")
    with stored.opened(Pretrained.open(str(path))) as weights:
        identity = weights.identity()
    monkeypatch.setattr(export, "SHARD_BYTES", 20_000)
    assert matches(exported(path, tmp_path / "sharded"), identity)
    for name in {x.ndim: name for name, x in tensors.items()}.values():
        changed = tensors[name].copy()
        changed.flat[-1] += 1
        assert not matches(store(path, tensors | {name: changed}), identity)
    first_rows = "first-rows:3b0171676162b2fd9437aec815770163ee4687c6a71cef5aed7aab6c4d07723a"
    assert matches(MODELS / "llama3", first_rows)
    assert not matches(MODELS / "qwen3", first_rows)


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", ["HuggingFaceTB/SmolLM2-135M-Instruct", *sorted(MODELS.iterdir())])
def test_transformers_gives_an_export_our_logits(tmp_path, path):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    model, params = load(path)
    params = jax.tree.map(lambda x: x * 1.01, params)
    theirs = AutoModelForCausalLM.from_pretrained(exported(path, tmp_path, params))
    want = theirs(torch.tensor(TOKENS)).logits.detach().numpy()
    assert_close(jax.jit(model.logits)(params, TOKENS), want, atol=1e-3)
