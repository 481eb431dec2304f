"""Writes tests/fixtures/models: tiny random models, with Transformers' logits and gradients.

It needs PyTorch, which the tests do not: python tests/support/make_models.py
"""

import pathlib

import numpy as np
import torch
import transformers

SIZES = {"vocab_size": 264, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 128}
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
GEMMA = {"num_hidden_layers": 3, "sliding_window": 5, "sliding_window_pattern": 2, "head_dim": 12}
GEMMA |= {"pad_token_id": 1}  # Transformers gives its embedding no gradient.
GEMMA |= {"query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
LINEAR = {"num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 16}
LINEAR |= {"linear_num_key_heads": 2, "linear_key_head_dim": 4}
LINEAR |= {"linear_num_value_heads": 4, "linear_value_head_dim": 6}
MODELS = {
    "llama3": ("llama", {"rope_parameters": STRETCHED | LLAMA3, "tie_word_embeddings": True}),
    "biased": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_scaling": {"type": "linear", "factor": 2.0},
        },
    ),
    "qwen2": ("qwen2", {"rope_parameters": STRETCHED | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", {"head_dim": 12, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 5, "rms_norm_eps": 0.01}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"head_dim": 12, "router_aux_loss_coef": 0.5}),
    "gemma3": ("gemma3", GEMMA),
    "qwen3_5": ("qwen3_5", LINEAR | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", LINEAR | EXPERTS | {"shared_expert_intermediate_size": 6}),
}
VISION = {
    "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4, "patch_size": 2},
    "qwen3_5": {"depth": 1, "num_heads": 1, "patch_size": 2, "num_position_embeddings": 4},
}
TOKENS = torch.arange(24)[None] * 11


def build(kind, settings):
    if kind not in VISION:
        config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
        return transformers.AutoModelForCausalLM.from_config(config)
    vision = VISION[kind] | {"hidden_size": 4, "intermediate_size": 4, "out_hidden_size": 16}
    parts = {"text_config": SIZES | settings, "vision_config": vision}
    config = transformers.AutoConfig.for_model(
        kind, **parts, tie_word_embeddings=True, mm_tokens_per_image=1
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def middle(name, key, weight):
    """Gains are near one, and linear attention's state lasts for several tokens."""
    if key.endswith("A_log"):
        return -2.0
    is_offset = name.startswith(("gemma", "qwen3_5")) and "linear_attn" not in key
    return float(weight.ndim == 1 and not is_offset)


def write(name, model):
    folder = pathlib.Path(__file__).parents[1] / "fixtures/models" / name
    with torch.no_grad():
        for key, weight in model.named_parameters():
            weight.normal_(middle(name, key, weight), 0.3)
    balanced = {"output_router_logits": True} if "moe" in name else {}
    found = model(TOKENS, labels=TOKENS, use_cache=False, **balanced)
    # Published models store their experts in either way.
    layout = {"save_original_format": name != "qwen3_5_moe"}
    model.save_pretrained(folder, max_shard_size="20KB" if name == "qwen2" else "1GB", **layout)
    np.save(folder / "logits.npy", found.logits[0, :, :16].detach().numpy())
    found.loss.backward()
    for weight in model.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    model.save_pretrained(folder / "gradients", **layout)
    (folder / "gradients/generation_config.json").unlink()


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, (kind, settings) in MODELS.items():
        write(name, build(kind, settings).eval())
