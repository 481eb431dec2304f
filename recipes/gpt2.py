"""GPT-2 in Flax NNX, and its weights to and from the files that Transformers uses."""

import dataclasses
import json
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from recipes.data import InputError


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields have their names in Transformers' `config.json`."""

    vocab_size: int = 256
    n_positions: int = 256
    n_embd: int = 128
    n_layer: int = 2
    n_head: int = 4
    layer_norm_epsilon: float = 1e-5


def _linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, kernel_init=nnx.initializers.normal(0.02), rngs=rngs)


def _norm(config: Config, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(
        config.n_embd, epsilon=config.layer_norm_epsilon, use_fast_variance=False, rngs=rngs
    )


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.heads = config.n_head
        self.c_attn = _linear(config.n_embd, 3 * config.n_embd, rngs)
        self.c_proj = _linear(config.n_embd, config.n_embd, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = jnp.split(self.c_attn(x).reshape(*x.shape[:2], 3 * self.heads, -1), 3, axis=2)
        return self.c_proj(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))


class MLP(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.c_fc = _linear(config.n_embd, 4 * config.n_embd, rngs)
        self.c_proj = _linear(4 * config.n_embd, config.n_embd, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.c_proj(jax.nn.gelu(self.c_fc(x)))


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.ln_1, self.attn = _norm(config, rngs), Attention(config, rngs)
        self.ln_2, self.mlp = _norm(config, rngs), MLP(config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT2(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config, small = config, nnx.initializers.normal(0.02)
        self.wte = nnx.Embed(config.vocab_size, config.n_embd, embedding_init=small, rngs=rngs)
        self.wpe = nnx.Embed(config.n_positions, config.n_embd, embedding_init=small, rngs=rngs)
        self.h = nnx.List([Block(config, rngs) for _ in range(config.n_layer)])
        self.ln_f = _norm(config, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Float32 logits, whatever the type of the weights."""
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        return jnp.einsum(
            "bte,ve->btv", self.ln_f(x), self.wte.embedding[...], preferred_element_type=jnp.float32
        )


def _weights(model: GPT2) -> dict[str, Any]:
    """Each parameter under its name in Transformers."""
    named = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {
        ".".join([*map(str, path[:-1]), "bias" if path[-1] == "bias" else "weight"]): param
        for path, param in named
    }


def _fetch(name: str, file: str) -> str:
    if pathlib.Path(name).is_dir():
        return str(pathlib.Path(name, file))
    try:
        return hf_hub_download(name, file)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"Could not download {file} of {name}: {reason}\nWith no network, pass --model tiny."
        ) from None


def load(name: str) -> tuple[GPT2, pathlib.Path]:
    """A pretrained model and its tokenizer's file, from the Hugging Face Hub or a folder."""
    try:
        settings = json.loads(pathlib.Path(_fetch(name, "config.json")).read_bytes())
        if settings["model_type"] != "gpt2":
            raise InputError(
                f"{name} is a {settings['model_type']} model. This recipe loads GPT-2."
            )
        config = Config(
            **{field.name: settings[field.name] for field in dataclasses.fields(Config)}
        )
        model = nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0)))
        with safe_open(_fetch(name, "model.safetensors"), "numpy") as file:
            prefix = "" if "wte.weight" in set(file.keys()) else "transformer."
            for key, param in _weights(model).items():
                param.set_value(jnp.asarray(file.get_tensor(prefix + key), jnp.float32))
    except (KeyError, ValueError, SafetensorError) as error:
        raise InputError(f"{name} is damaged, or is not a GPT-2 model: {error!r}") from None
    return model, pathlib.Path(_fetch(name, "tokenizer.json"))


def export(model: GPT2, tokenizer: pathlib.Path | None, folder: pathlib.Path) -> None:
    """Writes a folder that `transformers.AutoModelForCausalLM.from_pretrained` loads."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {
        f"transformer.{key}": np.asarray(param[...], np.float32)
        for key, param in _weights(model).items()
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    end = model.config.vocab_size - 1
    settings = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "bos_token_id": end,
        "eos_token_id": end,
    }
    (folder / "config.json").write_text(
        json.dumps(settings | dataclasses.asdict(model.config), indent=2)
    )
    if tokenizer:
        (folder / "tokenizer.json").write_bytes(tokenizer.read_bytes())
