"""Adapters that leave a run and begin another. `tests/interop` checks them against PEFT itself."""

import json
import shutil

import numpy as np
import pytest

pytest.importorskip("transformers")
import safetensors.numpy

from offload_opt import llm
from offload_opt.llm.hub.pretrained import ADAPTER, ADAPTER_WEIGHTS
from tests.support.pretrained import conversation, folder, tensors_in, write

pytestmark = pytest.mark.slow
A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    root = tmp_path_factory.mktemp("common")
    text = write(root / "a.jsonl", *(conversation(str(n), "ab") for n in range(8)))
    given = {"model": folder(root / "model", "mistral"), "text": text, "offload": "none"}
    return given | {"steps": 2, "dtype": "bfloat16", "learning_rate": 0.01}


@pytest.fixture(scope="module")
def first(common, tmp_path_factory):
    root = tmp_path_factory.mktemp("first")
    return llm.finetune(
        **common,
        **{"lora": 2, "lora_alpha": 8, "lora_target_modules": ["q_proj", "down_proj"]},
        **{"lora_dropout": 0.1},
        **{"lora_modules_to_save": "lm_head", "out": root / "run", "export_adapter": root / "lora"},
    )


def test_a_run_begins_with_the_loss_that_its_adapter_ended_with(common, first, tmp_path, capsys):
    given = common | {"model": None, "steps": 1, "out": tmp_path / "run"}
    llm.finetune(**given, from_adapter=first.export_adapter, export_adapter=tmp_path / "lora")
    assert f"Held-out loss before: {first.held_out_loss:.4f}" in capsys.readouterr().out
    old, new = (tensors_in(x) for x in (first.export_adapter, tmp_path / "lora"))
    assert old.keys() == new.keys()
    assert not any(np.array_equal(old[key], new[key]) for key in old)


def test_a_repeated_run_leaves_the_first_ones_export_alone(first, tmp_path):
    before = (first.export_adapter / ADAPTER_WEIGHTS).read_bytes()
    again = llm.finetune(config=first.folder / "settings.yaml", out=tmp_path / "run", steps=1)
    assert again.export_adapter is None
    assert (first.export_adapter / ADAPTER_WEIGHTS).read_bytes() == before


@pytest.mark.parametrize(
    "change", [{"lora_alpha": 4}, {"lora_target_modules": "q_proj"}, {"lora_modules_to_save": []}]
)
def test_a_run_does_not_resume_with_other_adapters(first, change):
    with pytest.raises(llm.InputError, match="holds a run with another --lora-"):
        llm.finetune(config=first.folder / "settings.yaml", **change)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lora_alpha": 8}, "--lora-alpha needs --lora"),
        ({"lora": 2, "lora_dropout": 1}, "or less"),
        ({"export_adapter": "a"}, "--export-adapter needs --lora"),
        ({"lora": 2, "lora_target_modules": "q_proj,v_proj"}, "This model has down_proj, gate"),
        ({"lora": 2, "lora_target_modules": "lm_head"}, "use --lora-modules-to-save"),
        ({"lora": 2, "lora_target_modules": "*_proj"}, "nothing to repeat"),
        ({"lora": 2, "lora_modules_to_save": "norm"}, "embed_tokens or lm_head"),
        ({"lora": 2, "export": "a", "export_adapter": "./a"}, "a folder of their own"),
        ({"from_adapter": "absent"}, "has no adapter_config.json"),
        ({"from_adapter": "lora", "export_adapter": "lora"}, "a folder of their own"),
        ({"from_adapter": "lora", "lora": 4}, "has --lora 2"),
        ({"from_adapter": "lora", "lora_target_modules": "q_proj"}, "has its own modules"),
        ({"export": "lora"}, "holds an adapter"),
        ({"model": "lora"}, "give its folder as --from-adapter"),
    ],
)
def test_bad_settings_are_refused(common, first, tmp_path, monkeypatch, given, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(first.export_adapter, "lora")
    with pytest.raises(llm.InputError, match=message):
        llm.finetune(**common | given)
    assert tensors_in(tmp_path / "lora").keys() == tensors_in(first.export_adapter).keys()


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"peft_type": "IA3"}, {}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"alpha_pattern": {"q_proj": 1}}, {}, "different scales"),
        ({"r": "two"}, {}, "needs numbers"),
        ({}, {A: np.ones((2, 7), "f")}, "does not fit this model"),
        ({}, {A.replace(".0.", ".9."): np.ones((2, 7), "f")}, "cannot take"),
        ({}, None, "is damaged"),
    ],
)
def test_an_adapter_that_would_act_otherwise_is_refused(
    common, first, tmp_path, config, tensors, message
):
    start = shutil.copytree(first.export_adapter, tmp_path / "lora")
    (start / ADAPTER).write_text(json.dumps(json.loads((start / ADAPTER).read_text()) | config))
    saved = b"cut" if tensors is None else safetensors.numpy.save(tensors_in(start) | tensors)
    (start / ADAPTER_WEIGHTS).write_bytes(saved)
    with pytest.raises(llm.InputError, match=message):
        llm.finetune(**common, from_adapter=start, out=tmp_path / "run")
