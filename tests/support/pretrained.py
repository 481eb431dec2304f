"""Model folders for `offload-opt finetune`, with a tokenizer of bytes and a chat template."""

import json
import shutil
import unittest.mock

import jax
import safetensors.numpy
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from offload_opt import _cli
from tests.support import ROOT, make_mesh

MODELS = ROOT / "tests/fixtures/models"
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}:{{ m.content | trim }}</s>\n{% endfor %}"


def byte_tokenizer():
    """<s> is 256 and </s> is 257."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    made.add_special_tokens(["<s>", "</s>"])
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 256)])
    return made


def folder(path, name="qwen2", template=TEMPLATE, **settings):
    shutil.copytree(MODELS / name, path)
    config = json.loads((path / "config.json").read_text()) | settings
    (path / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save(str(path / "tokenizer.json"))
    kept = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    (path / "tokenizer_config.json").write_text(json.dumps(kept | {"chat_template": template}))
    return path


def encoder(template=TEMPLATE, backend=None):
    from transformers import TokenizersBackend

    from offload_opt.llm.data.encoding import Encoder

    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    backend = backend or byte_tokenizer()
    return Encoder(TokenizersBackend(tokenizer_object=backend, chat_template=template, **ends))


def shown(path, template=TEMPLATE, seq_len=500, **reading):
    """What `--show-data` prints for each record, and the notes."""
    from offload_opt.llm.data import showing
    from offload_opt.llm.data.encoding import Reading, Source

    made, source = encoder(template), Source(path, seq_len, Reading(**reading))
    found = [json.loads(showing.as_json(made, x)) for x in made.read(source)]
    return found, "\n".join(made.notes)


def load(path, mesh=None, dtype="float32"):
    """A model folder's decoder and its parameters."""
    from offload_opt.llm.hub import loading, stored
    from offload_opt.llm.hub.pretrained import Pretrained

    source = Pretrained.open(str(path))
    target = source.model.parameters(dtype, mesh=mesh or make_mesh(data=1))
    with stored.opened(source) as weights:
        loading.check(weights, source.model)
        return source.model, loading.load(weights, source.model, target)


def tensors_in(path):
    files = map(safetensors.numpy.load_file, path.glob("*.safetensors"))
    return {name: x for file in files for name, x in file.items()}


def store(path, tensors):
    """Gives a model folder these weights, in one file."""
    for old in path.glob("model*.safetensors*"):
        old.unlink()
    safetensors.numpy.save_file(tensors, path / "model.safetensors")
    return path


def exported(path, out, params=None, **learned):
    from offload_opt.llm.hub import export
    from offload_opt.llm.hub.pretrained import Pretrained

    source = Pretrained.open(str(path))
    export.prepare(source, out)
    export.write(source, export.Tuned(source.model, params or load(path)[1], **learned), out)
    return out


def finetune(*flags, devices=1):
    """Runs the command in this process. Returns its exit status."""
    with unittest.mock.patch.object(jax, "devices", return_value=jax.devices()[:devices]):
        return _cli.main(["finetune", *map(str, flags)])


def conversation(*texts):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[at % 2], "content": x} for at, x in enumerate(texts)]}


def preferences(count):
    for n in range(count):
        yield {"prompt": str(n), "chosen": "a" * (1 + n % 4), "rejected": "z" * (1 + n % 3)}


def write(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
