"""Loading a model's files, and writing them again."""

import dataclasses
import json
import os

import jax
import numpy as np
import pytest

pytest.importorskip("transformers")
import safetensors.numpy

import offload_opt
from offload_opt._finetune import export, stored
from offload_opt._finetune.console import InputError
from offload_opt._finetune.pretrained import Pretrained
from offload_opt._models import configs
from tests.support import assert_close, assert_equal, make_mesh
from tests.support.pretrained import MODELS, folder, load

TOKENS = np.arange(24)[None] * 11
EACH_MODEL = pytest.mark.parametrize("path", sorted(MODELS.iterdir()), ids=lambda path: path.name)


def tensors_in(path):
    files = map(safetensors.numpy.load_file, path.glob("*.safetensors"))
    return {name: x for file in files for name, x in file.items()}


def exported(path, out, params=None, **learned):
    source = Pretrained.open(str(path))
    export.prepare(source, out)
    with stored.opened(source) as weights:
        tuned = export.Tuned(source.model, params or load(path)[1], **learned)
        export.write(source, weights, tuned, out)
    return out


@EACH_MODEL
def test_logits_and_sizes_are_transformers(path):
    model, params = load(path)
    logits = jax.jit(model.logits)(params, TOKENS)
    assert_close(logits[0, :, :16], np.load(path / "logits.npy"), atol=2e-5)
    assert configs.find(str(path)) == model


@EACH_MODEL
def test_gradients_are_transformers(path):
    model, params = load(path)
    if model.experts:
        model = dataclasses.replace(model, balancing=model.experts.usual_balancing)
    # Transformers counts the last token in the experts' balance, although it predicts nothing.
    tokens = np.append(TOKENS, [[~0]], axis=1)
    got = jax.jit(jax.grad(model.loss))(params, tokens)
    assert_close(got, load(path / "gradients")[1], rtol=1e-3, atol=2e-5)


@EACH_MODEL
def test_an_export_has_the_tensors_of_its_source(tmp_path, path):
    params = load(path, make_mesh(data=2))[1]
    params["layers"] = offload_opt.to_host(params["layers"], min_size=0)
    assert_equal(tensors_in(exported(path, tmp_path, params)), tensors_in(path))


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


def test_an_export_never_lands_on_another_model(tmp_path):
    with pytest.raises(InputError, match="holds another model"):
        exported(MODELS / "llama3", folder(tmp_path / "model"))
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match="holds another model"):
        exported(MODELS / "llama3", tmp_path)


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
