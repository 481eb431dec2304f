"""The fine-tuning recipe: its model against Transformers', and its runs end to end."""

import functools
import json
import re

import jax
import numpy as np
import pytest

pytest.importorskip("transformers")
import offload_opt
from offload_opt import checkpoint
from offload_opt._models import configs
from recipes import data, finetune, fitting, llama, loop, pretrained, tensors
from tests import support
from tests.support import assert_close, assert_equal
from tests.support.pretrained import MODELS, conversation, folder, write
from tests.support.running import finish, losses, start

TOKENS = np.arange(24)[None] * 11


@pytest.fixture(autouse=True)
def _one_device():
    with jax.set_mesh(support.make_mesh(data=1)):
        yield


def load(model):
    config = pretrained.config(pretrained.settings(str(model)))
    target = finetune.abstract_params(config, "float32", support.make_mesh(data=1))
    return config, tensors.load(str(model), target)


def logits(config, params, tokens=TOKENS):
    return jax.jit(lambda p: llama.logits(p, llama.features(config, p, tokens)))(params)


@pytest.mark.parametrize("model", sorted(MODELS.iterdir()), ids=lambda path: path.name)
def test_logits_and_sizes_are_transformers(model):
    config, params = load(model)
    assert_close(logits(config, params)[0, :, :16], np.load(model / "logits.npy"), atol=2e-5)
    assert configs.find(str(model)).size == sum(x.size for x in jax.tree.leaves(params))


def test_the_loss_is_the_same_in_chunks(monkeypatch):
    config, params = load(MODELS / "llama3")
    tokens = np.where(TOKENS % 3 == 0, ~TOKENS, TOKENS)
    scores = jax.nn.log_softmax(logits(config, params))[0, np.arange(23), TOKENS[0, 1:]]
    found = []
    for room in (llama.LOGITS_AT_ONCE, 5 * config.vocab):
        monkeypatch.setattr(llama, "LOGITS_AT_ONCE", room)
        found.append(
            jax.jit(jax.value_and_grad(functools.partial(llama.loss, config)))(params, tokens)
        )
    assert_close(*found)
    assert_close(found[0][0], -scores[tokens[0, 1:] >= 0].mean())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "use_sliding_window"),
        ({"intermediate_size": 32}, "down_proj.weight .* implies"),
        ({"model_type": "llama"}, "k_proj.bias, which are not implemented"),
        ({"model_type": "qwen3"}, "lacks the tensor|implies"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(data.InputError, match=message):
        load(folder(tmp_path / "model", **settings))


def test_an_export_never_lands_on_another_model(tmp_path):
    model = folder(tmp_path / "model")
    with pytest.raises(data.InputError, match="holds another model"):
        tensors.prepare_export("some/name", load(model)[1], model)


def test_a_run_resumes_only_with_its_own_model_and_text(tmp_path):
    loop.claim(tmp_path, model="base", text="a")
    loop.claim(tmp_path, model="instruct", text="a")  # Nothing is saved yet.
    checkpoint.save(tmp_path / "checkpoints/2", {"w": np.ones(2)})
    loop.claim(tmp_path, model="instruct", text="a")
    for other in ({"model": "base", "text": "a"}, {"model": "instruct", "text": "b"}):
        with pytest.raises(data.InputError, match="another --model or --text"):
            loop.claim(tmp_path, **other)


def test_muon_takes_the_matrices_of_each_layer():
    params = load(MODELS / "qwen2")[1]
    state = jax.eval_shape(finetune.muon(0.1).init, params).inner_states["muon"]
    taken = {path[-1].key for path, x in jax.tree.leaves_with_path(state) if x.ndim > 1}
    assert taken == {"q", "k", "v", "out", "gate", "up", "down"}


def test_the_lightest_offload_that_fits_is_picked():
    sizes = dict(zip(fitting.LEVELS, (4000, 3000, 2000, 1000), strict=True))
    sharding = jax.sharding.NamedSharding(support.make_mesh(data=1), jax.P())

    def build(level):
        given = jax.ShapeDtypeStruct((sizes[level],), "int8", sharding=sharding)
        return offload_opt.jit(lambda x: x + 1), (given,)

    rooms = (5000, 3000, 2999, 1000, None)
    assert [fitting.lightest(build, room) for room in rooms] == [*fitting.LEVELS, "state"]
    with pytest.raises(data.InputError, match="Lower --batch"):
        fitting.lightest(build, 999)


@pytest.mark.slow
def test_it_learns_alike_however_it_is_run_and_resumes_and_exports(tmp_path):
    model = folder(tmp_path / "model")
    text = write(tmp_path / "a.jsonl", *(conversation(str(n), "ab" * (n % 4)) for n in range(20)))
    common = ["recipes/finetune.py", "--model", model, "--text", text, "--steps", 4]
    common += ["--seq-len", 32, "--learning-rate", 0.02]
    printed = finish(start(*common, "--out", tmp_path / "a", "--no-offload"))
    before, after = map(float, re.findall(r"Held-out loss \w+: (\S+)", printed))
    assert after < before - 0.5

    common += ["--out", tmp_path / "b", "--batch", 2, "--accumulate", 2, "--checkpoint-every", 2]
    finish(start(*common, "--export", tmp_path / "first", devices=2))
    (tmp_path / "b/checkpoints/4").rename(tmp_path / "set aside")
    printed = finish(start(*common, "--offload", "weights", "--export", tmp_path / "second"))
    assert "Resumed from step 2" in printed
    assert losses(tmp_path / "b") == pytest.approx(losses(tmp_path / "a"), rel=1e-4)
    first, second = (logits(*load(tmp_path / name)) for name in ("first", "second"))
    assert_close(first, second, atol=0.02)
    assert not np.allclose(first, logits(*load(model)), atol=0.1)


def test_an_export_loads_as_it_was(tmp_path):
    model, out = str(folder(tmp_path / "model")), tmp_path / "out"
    settings, (config, params) = pretrained.settings(model), load(model)
    tensors.prepare_export(model, params, out)
    on_host = offload_opt.to_host(params, min_size=0)
    tensors.export(model, settings, pretrained.tokenizer(model, settings), on_host, out)
    assert load(out)[0] == config
    assert_equal(load(out)[1], params)
    assert "m.content" in pretrained.tokenizer(str(out), settings).chat_template
    assert json.loads((out / "config.json").read_text())["dtype"] == "float32"


@pytest.mark.exhaustive
def test_smollm2_and_its_export_match_transformers(tmp_path):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    name = finetune.parse([]).model
    settings, (config, params) = pretrained.settings(name), load(name)
    tensors.export(name, settings, pretrained.tokenizer(name, settings), params, tmp_path)
    for source in (name, tmp_path):
        theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        assert_close(
            logits(config, params), theirs(torch.tensor(TOKENS)).logits.detach().numpy(), atol=1e-3
        )
