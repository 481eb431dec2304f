"""The fine-tuning recipe: its model against Transformers', and its runs end to end."""

import dataclasses
import json
import re

import jax
import numpy as np
import optax
import pytest

pytest.importorskip("transformers")
import offload_opt
from offload_opt import checkpoint
from offload_opt._hardware.need import Need
from offload_opt._models import configs
from offload_opt._training.choices import CHOICES
from offload_opt._training.routes import Fit, Route
from offload_opt._training.step import Step, Task
from recipes import data, finetune, fitting, loop, pretrained, tensors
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
    config = pretrained.decoder(pretrained.settings(str(model)))
    target = config.parameters(mesh=support.make_mesh(data=1))
    return config, tensors.load(str(model), target)


def logits(config, params, tokens=TOKENS):
    return jax.jit(config.logits)(params, tokens)


@pytest.mark.parametrize("model", sorted(MODELS.iterdir()), ids=lambda path: path.name)
def test_logits_and_sizes_are_transformers(model):
    config, params = load(model)
    assert_close(logits(config, params)[0, :, :16], np.load(model / "logits.npy"), atol=2e-5)
    assert config.size == sum(x.size for x in jax.tree.leaves(params))
    assert configs.find(str(model)) == config  # A plan reads it without Transformers.


def test_the_loss_is_the_same_in_chunks():
    config, params = load(MODELS / "llama3")
    tokens = np.where(TOKENS % 3 == 0, ~TOKENS, TOKENS)
    scores = jax.nn.log_softmax(logits(config, params))[0, np.arange(23), TOKENS[0, 1:]]
    found = []
    for model in (config, dataclasses.replace(config, piece_logits=5 * config.vocab)):
        found.append(jax.jit(jax.value_and_grad(model.loss))(params, tokens))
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


@pytest.mark.parametrize(
    ("flags", "strategy"),
    [
        ("", None),
        ("--no-offload", "resident"),
        ("--offload state", "host"),
        ("--offload state --mode stream", "stream"),
        ("--offload gradients --mode auto", "auto-gradients"),
        ("--offload weights --state-bits 8", "weights"),
        ("--strategy 8bit-weights", "8bit-weights"),
    ],
)
def test_the_flags_name_one_of_the_plans_strategies(flags, strategy):
    assert finetune.parse(flags.split()).strategy == strategy


def test_a_strategy_and_its_other_spelling_are_refused_together(capsys):
    with pytest.raises(SystemExit):
        finetune.parse(["--strategy", "host", "--offload", "weights"])
    assert "takes the place of --offload" in capsys.readouterr().err


def square_task(**options):
    sharding = jax.sharding.NamedSharding(support.make_mesh(data=1), jax.P())
    params = [jax.ShapeDtypeStruct((256, 256), "float32", sharding=sharding)] * 2
    tx = offload_opt.offload(optax.adam(0.1))
    return Task(lambda params: sum(map(jax.numpy.sum, params)), tx, params, (), **options)


def test_the_lightest_strategy_that_fits_is_picked():
    names, each = ["resident", "host", "weights"], 2 * 4 * 256 * 256

    def picked(room):
        def measure(step):
            on_device = each * sum(
                tree[0].sharding.memory_kind == "device"
                for tree in (step.params, *step.arguments()[1][0][1:])
            )
            return fitting.Measured(Fit(room, on_device + 1 - room, 0), Need(0))

        return fitting.lightest(square_task(), names, measure)[0]

    assert [picked(room) for room in (3 * each + 1, 3 * each, each)] == names
    with pytest.raises(data.InputError, match="lower --batch"):
        picked(0)


def test_a_step_is_compiled_only_if_its_arguments_fit(monkeypatch):
    step, weights = Step(square_task(), CHOICES["host"], Route()), 2 * 4 * 256 * 256
    with support.count_compiles() as compiles:
        assert fitting.measure(step, weights // 2).fit.device_gap >= weights // 2
        with monkeypatch.context() as patch:
            patch.setattr(fitting.capacity, "available_ram", lambda: weights)
            assert fitting.measure(step, 2**30).fit.ram_gap == weights
    assert compiles.count == 0
    assert not fitting.measure(step, 2**30).fit.missing


def test_micro_batches_are_summed_when_ram_cannot_hold_the_activations():
    def measure(step):
        on_host, is_summed = step.route.activations == "host", step.route.summed > 1
        fit = Fit(100, -1 if on_host or is_summed else 5, 7 * on_host, activations=9)
        return fitting.Measured(fit, Need(0))

    task = square_task(micro_batches=4, in_pieces=True)
    assert fitting.lightest(task, ["host"], measure) == ("host", Route(summed=4))
    assert fitting.lightest(task, ["host"], None) == ("host", Route("host"))


@pytest.mark.parametrize(
    ("ram", "route"), [(2**30, Route("host", update_first=True)), (2**20, Route(summed=8))]
)
def test_the_cpu_takes_a_big_step_if_it_has_the_ram(monkeypatch, ram, route):
    monkeypatch.setattr(fitting.capacity, "available_ram", lambda: ram)
    args, model = finetune.parse(["--accumulate", "8"]), configs.find(str(MODELS / "qwen2"))
    assert finetune.fitted_step(args, model, support.make_mesh(data=1)).route == route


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
    assert "--strategy weights (activations on the host, update first)" in printed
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
