"""Adapters go to the real PEFT and come from it, and both sides compute the same."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

from offload_opt import llm
from offload_opt.llm.hub import stored
from offload_opt.llm.hub.pretrained import Pretrained
from offload_opt.llm.models import lora
from offload_opt.llm.peft import adapting, modules
from tests.support.pretrained import conversation, finetune, folder, write

ANSWERS = {"One?": "ab ab", "And two?": "ba", "Three": "abc abc a"}


def reference(path):
    """The class that the config names, which for some families also has vision."""
    (name,) = json.loads((path / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(path, dtype=torch.float32)


def loss_of(model, tokenizer_folder):
    """The mean over the tokens of `ANSWERS`, with their ends."""
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(tokenizer_folder), []
    for question, answer in ANSWERS.items():
        prompt = f"<s>user:{question}</s>\n<s>assistant:"
        tokens = torch.tensor(tokenizer.encode(f"{prompt}{answer}</s>", add_special_tokens=False))
        each = torch.nn.functional.cross_entropy(
            model(input_ids=tokens[None]).logits[0, :-1], tokens[1:], reduction="none"
        )
        losses.append(each[-len(answer) - 1 :])
    return torch.cat(losses).mean()


@pytest.fixture
def run(tmp_path):
    """Each step learns all of `ANSWERS`, which are also held out. Returns the metrics."""
    records = [conversation(*pair) for pair in ANSWERS.items()]
    texts = [write(tmp_path / name, *records) for name in ("a.jsonl", "b.jsonl")]

    def with_flags(*flags, out="run"):
        given = "--text", texts[0], "--eval-text", texts[1], "--out", tmp_path / out
        given += "--no-pack", "--seq-len", 48, "--step-tokens", 48 * len(ANSWERS)
        assert finetune(*given, "--offload", "none", *flags) == 0
        return list(map(json.loads, (tmp_path / out / "metrics.jsonl").read_text().splitlines()))

    return with_flags


def trained_by_peft(base, out, **config):
    """An adapter whose every tensor has random values of some size."""
    torch.manual_seed(0)
    model = peft.get_peft_model(reference(base), peft.LoraConfig(task_type="CAUSAL_LM", **config))
    with torch.no_grad():
        for x in model.parameters():
            if x.requires_grad:
                x += 0.1 * torch.randn_like(x)
    model.save_pretrained(out)
    return model.eval()


@pytest.mark.sampled(8)
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama3", "--lora-target-modules q_proj v_proj --lora-modules-to-save lm_head"),
        ("qwen3_moe", "--lora-target-modules all-linear experts"),
        ("mistral", "--lora-modules-to-save embed_tokens lm_head"),
        ("mistral", r"--lora-target-modules .*\.1\.mlp\..* --lora-modules-to-save lm_head"),
        ("gemma3", "--lora-modules-to-save embed_tokens"),
        ("biased", ""),
        ("qwen3_5", ""),
        ("qwen3_moe", "--lora-target-modules down_proj"),
        ("qwen3_5_moe", ""),
        ("qwen3_5_moe", "--lora-target-modules experts"),
        ("qwen3_5_moe", "--lora-target-modules q_proj gate_proj up_proj"),
        ("phi3", ""),
        ("gpt_oss", "--lora-target-modules all-linear experts"),
        ("qwen3_moe_dense", ""),
        ("gemma4_moe", "--lora-target-modules all-linear experts"),
        ("gemma4_small", ""),
    ],
)
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_peft_gives_an_exported_adapter_the_loss_of_its_run(tmp_path, run, name, flags):
    base, adapter, merged = folder(tmp_path / "base", name), tmp_path / "lora", tmp_path / "merged"
    given = "--model", base, "--lora", 3, "--lora-alpha", 8, *flags.split(), "--steps", 3
    metrics = run(*given, "--learning-rate", 0.02, "--export-adapter", adapter, "--export", merged)
    printed = metrics[-1]["eval_loss"]
    assert printed < metrics[0]["loss"] - 0.05
    with torch.no_grad():
        by_peft = peft.PeftModel.from_pretrained(reference(base), adapter)
        assert loss_of(by_peft, adapter).item() == pytest.approx(printed, abs=1e-4)
        assert loss_of(reference(merged), merged).item() == pytest.approx(printed, abs=1e-4)


def test_a_run_goes_on_from_pefts_adapter_as_pytorch_would(tmp_path, run):
    """With the same alpha, clipping, betas, decay and schedule, step by step."""
    base, start = folder(tmp_path / "base", "mistral"), tmp_path / "start"
    config = {"target_modules": "all-linear", "modules_to_save": ["embed_tokens", "lm_head"]}
    model = trained_by_peft(base, start, r=4, lora_alpha=6, **config)
    flags = "--steps 5 --learning-rate 0.01 --schedule cosine --warmup-steps 2 --weight-decay 0.5"
    flags += " --adam-beta1 0.8 --adam-beta2 0.95 --max-grad-norm 0.5"
    metrics = run("--from-adapter", start, *flags.split())

    trained = [x for x in model.parameters() if x.requires_grad]
    adamw = torch.optim.AdamW(trained, 0.01, (0.8, 0.95), weight_decay=0.5)
    schedule = transformers.get_cosine_schedule_with_warmup(adamw, 2, 5)
    for ours in metrics:
        adamw.zero_grad()
        (loss := loss_of(model, base)).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 0.5)
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((loss.item(), norm.item()), 1e-3)
        adamw.step()
        schedule.step()
    assert metrics[-1]["eval_loss"] == pytest.approx(loss_of(model, base).item(), abs=1e-3)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("qwen2", {"target_modules": ["k_proj"], "layers_to_transform": [1], "use_rslora": True}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
        ("qwen3_moe", {"target_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("qwen3_5", {"target_modules": ["q_proj", "in_proj_qkv", "out_proj"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
        ("gemma3", {"target_modules": r".*(language_)?model\.layers.*_proj"}),
        ("llama3", {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
    ],
)
def test_pefts_adapter_means_the_same_here(tmp_path, name, config):
    base, start = folder(tmp_path / "base", name), tmp_path / "start"
    theirs = trained_by_peft(base, start, r=2, lora_alpha=5, **config)
    settings = adapting.adopted(llm.Settings.of({"text": "a", "from_adapter": start}))
    model, frozen = llm.load(settings.model)
    with stored.opened(Pretrained.open(settings.model)) as weights:
        params = adapting.first_params(settings, model, weights, frozen)
    tokens = np.random.default_rng(0).integers(0, 256, (2, 12))
    ours = model.logits(
        lora.joined(frozen, params, adapting.options(settings, model).scale), tokens
    )
    with torch.no_grad():
        expected = theirs(input_ids=torch.tensor(tokens)).logits
    np.testing.assert_allclose(ours, expected, atol=2e-4)
    assert np.abs(ours - model.logits(frozen, tokens)).max() > 0.01


@pytest.mark.parametrize(
    "targets", ["all-linear", ["q_proj", "mlp.up_proj"], r".*\.1\.self_attn\.[qv]_proj"], ids=str
)
def test_target_modules_are_those_that_peft_would_take(tmp_path, targets):
    base = folder(tmp_path / "base", "llama3")
    theirs = peft.get_peft_model(reference(base), peft.LoraConfig(target_modules=targets))
    listed = [targets] if isinstance(targets, str) else targets
    ours = modules.targeted(Pretrained.open(str(base)).model, listed)
    assert ours == {f"{name}.weight" for name in theirs.targeted_module_names}
