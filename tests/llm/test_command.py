"""`offload-opt finetune`, end to end."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("transformers")
import safetensors.numpy

from offload_opt.llm.hub import export
from offload_opt.llm.run import tuning
from tests.support import ROOT, assert_close, pretrained
from tests.support.pretrained import conversation, finetune, folder, load, write
from tests.support.running import finish, losses, start

pytestmark = pytest.mark.slow
RECORDS = [conversation(str(n), "ab" * (n % 4)) for n in range(20)]


@pytest.fixture
def run(tmp_path, capsys):
    """Returns what the command printed. It must exit with `status`."""
    folder(tmp_path / "model")
    write(tmp_path / "a.jsonl", *RECORDS)

    def command(*flags, out="run", status=0, devices=1):
        given = ["--model", tmp_path / "model", "--text", tmp_path / "a.jsonl"]
        given += ["--out", tmp_path / out, "--seq-len", 32, "--learning-rate", 0.02]
        code = finetune(*given, *flags, devices=devices)
        printed = "".join(capsys.readouterr())
        assert code == status, printed
        return printed

    return command


def held_out(printed):
    return list(map(float, re.findall(r"Held-out loss [^:]+: (\S+)", printed)))


def metrics(out):
    return list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))


def test_it_learns_alike_however_it_is_run_and_resumes_and_exports(run, tmp_path):
    flags = "--steps", 4, "--step-tokens", 128, "--eval-every", 2, "--sample", "7"
    printed = run(*flags, "--offload=none", out="a")
    before, middle, after = held_out(printed)
    assert after < middle < before - 0.2
    assert all(x in printed for x in ("are padding", '"learned": "</s>"', "Sample after: 7\n  ->"))
    assert list((tmp_path / "a/tensorboard").glob("events.out.tfevents*"))

    run("--steps", 4, "--batch", 1, "--accumulate", 4, "--checkpoint-every", 2, devices=3)
    max((tmp_path / "run/checkpoints/4").rglob("d/*")).write_bytes(b"damaged")
    printed = run("--offload", "weights", "--export", tmp_path / "tuned")
    assert "Step 4 is now" in printed
    assert (
        "weights (state, gradients, weights and activations on the host, update first)" in printed
    )
    assert held_out(printed) == pytest.approx([middle, after], rel=1e-3)
    for name in ("loss", "grad_norm", "learning_rate", "tokens"):
        want, got = ([row[name] for row in metrics(tmp_path / out)] for out in ("a", "run"))
        assert got == pytest.approx(want, rel=1e-3)
    assert metrics(tmp_path / "run")[1]["learning_rate"] == pytest.approx(0.02)

    printed = run("--model", tmp_path / "tuned", "--steps", 1, "--offload=none", out="b")
    assert held_out(printed)[0] == pytest.approx(after, rel=1e-3)


def test_an_epoch_takes_each_row_once_although_the_batch_changes(run, tmp_path, monkeypatch):
    seen, step = [], tuning.Tuning.step

    def watched(self, number, batch):
        seen.extend(row.tobytes() for row in batch.tokens if (row >= 0).any())
        return step(self, number, batch)

    monkeypatch.setattr(tuning.Tuning, "step", watched)
    run("--steps", 2, "--batch", 4, "--offload=none")
    run("--epochs", 1, "--step-tokens", 96, "--offload=none")
    assert len(seen) == len(set(seen)) == 19
    assert len(losses(tmp_path / "run")) == 2 + 4
    record = (tmp_path / "run/run.json").read_text()
    assert "another --learning-rate" in run("--learning-rate", 1e-4, status=2)
    assert "another size of step" in run("--step-tokens", 64, status=2)
    assert "Give --steps 6" in run("--steps", 3, status=2)
    assert (tmp_path / "run/run.json").read_text() == record
    write(tmp_path / "a.jsonl", *RECORDS[1:])
    assert "has changed" in run("--epochs", 2, status=2)


def test_packed_adapters_learn_as_unpacked_ones_and_merge_into_the_export(run, tmp_path):
    common = "--lora", 2, "--epochs", 3, "--batch", 20, "--eval-text", tmp_path / "a.jsonl"
    apart = held_out(run(*common, "--no-pack", "--offload=none", out="a"))
    options = "--seq-len", 96, "--offload", "weights", "--export", tmp_path / "tuned"
    printed = run(*common, *options, "--epochs", 1)
    assert held_out(printed)[0] == pytest.approx(apart[0], rel=1e-4)
    for name in ("loss", "grad_norm"):
        want, got = (metrics(tmp_path / out)[0][name] for out in ("a", "run"))
        assert got == pytest.approx(want, rel=1e-4)
    assert apart[1] < apart[0] - 0.1

    tuned, base = load(tmp_path / "tuned")[1], load(tmp_path / "model")[1]
    assert_close(tuned["embed"], base["embed"], rtol=0, atol=0)
    assert np.linalg.matrix_rank(tuned["layers"]["up"][0] - base["layers"]["up"][0], 1e-6) == 2
    again = run("--model", tmp_path / "tuned", *common[2:], "--offload=none", out="b")
    assert held_out(again)[0] == pytest.approx(held_out(printed)[1], rel=1e-4)

    shutil.copy(tmp_path / "tuned/model.safetensors", tmp_path / "model")
    assert "were not trained on the weights" in run(*common, *options, status=2)


def test_neither_divergence_nor_a_full_disk_loses_the_run(run, tmp_path, monkeypatch):
    def no_room(*_, **__):
        raise OSError("No space left on device")

    flags = "--offload=none", "--checkpoint-every", 1, "--export", tmp_path / "tuned"
    with monkeypatch.context() as patch:
        patch.setattr(export, "save_file", no_room)
        patch.setattr("offload_opt.llm.run.metrics.summary.scalar", no_room)
        printed = run("--steps", 2, *flags, status=2)
        assert "cannot write the metrics" in printed
        assert "The training is safe in" in printed
    assert "Step 2 is kept" in run("--steps", 6, *flags, "--learning-rate", 1e30, status=2)
    assert not list((tmp_path / "tuned").iterdir())
    printed = run("--steps", 6, *flags)
    assert "Resumed from step 2" in printed
    assert held_out(printed)[1] < held_out(printed)[0]


def test_a_stored_head_outranks_a_config_that_says_tied(run, tmp_path):
    folder(tmp_path / "tied", tie_word_embeddings=True)
    flags = "--steps", 1, "--offload=none", "--export", tmp_path / "tuned"
    printed = run("--model", tmp_path / "tied", *flags)
    assert "so they are not tied" in printed
    assert json.loads((tmp_path / "tuned/config.json").read_text())["tie_word_embeddings"] is False
    assert "lm_head.weight" in safetensors.numpy.load_file(tmp_path / "tuned/model.safetensors")

    shutil.copy(tmp_path / "tuned/model.safetensors", tmp_path / "tied")
    assert "not trained on the weights" in run("--model", tmp_path / "tied", *flags, status=2)


def mixed_records():
    return [conversation(str(n), "ab" * (300 if n == 7 else n)) for n in range(24)]


def test_with_no_other_flag_it_learns_the_files_once_and_says_how_to_export(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    folder(tmp_path / "model", max_position_embeddings=1024)
    records = mixed_records()
    files = write(tmp_path / "a.jsonl", *records[:9]), write(tmp_path / "b.jsonl", *records[9:])
    assert finetune("--model", "model", "--text", files[0], "--text", files[1]) == 0
    printed = capsys.readouterr().out
    assert "With --seq-len 640" in printed
    shown, _ = pretrained.shown(write(tmp_path / "all.jsonl", *records), seq_len=640)
    total = sum(len(re.sub("</?s>", ".", record["text"])) for record in shown)
    assert 0.95 * total <= sum(row["tokens"] for row in metrics(tmp_path / "runs/finetune")) < total

    command = shlex.split(printed.splitlines()[-1])
    assert finetune(*command[2:]) == 0
    assert held_out(capsys.readouterr().out)[-1] == held_out(printed)[-1] < held_out(printed)[0]
    assert (tmp_path / command[-1] / "model.safetensors").exists()


def test_the_same_command_goes_on_from_a_run_folder_of_001f00a(tmp_path, monkeypatch, capsys):
    """That release made the fixture with these flags, and so with 30 steps of 4 x 512 tokens."""
    monkeypatch.chdir(tmp_path)
    model = folder(tmp_path / "model", max_position_embeddings=1024)
    text = write(tmp_path / "a.jsonl", *mixed_records())
    out = shutil.copytree(ROOT / "tests/fixtures/finetune-v3", tmp_path / "runs/finetune")
    record = json.loads((out / "run.json").read_text()) | {"model": str(model), "text": str(text)}
    (out / "run.json").write_text(json.dumps(record))
    want = metrics(out)
    flags = "--lora", 1, "--learning-rate", 0.02, "--offload=none", "--checkpoint-every", 27
    assert finetune("--model", model, "--text", text, *flags) == 0
    assert "Resumed from step 27" in capsys.readouterr().out
    assert losses(out) == pytest.approx([row["loss"] for row in want], rel=1e-4)
    assert metrics(out)[-1]["eval_loss"] == pytest.approx(want[-1]["eval_loss"], rel=1e-4)


def test_the_recipe_goes_on_from_a_run_folder_of_cc5f592(tmp_path):
    """That release made the fixture with these flags and `--checkpoint-every 2`."""
    model, text = folder(tmp_path / "model", "llama3"), write(tmp_path / "a.jsonl", *RECORDS)
    out = shutil.copytree(ROOT / "tests/fixtures/finetune-v2", tmp_path / "run")
    want = losses(out)
    (out / "run.json").write_text(json.dumps({"model": str(model), "text": str(text)}))
    flags = "--model", model, "--text", text, "--out", out, "--steps", 4, "--seq-len", 32
    assert "Resumed from step 2" in finish(
        start("recipes/finetune.py", *flags, "--learning-rate", 0.02)
    )
    assert losses(out) == pytest.approx(want, rel=1e-4)


def test_showing_the_data_needs_no_weights_and_writes_nothing(run, tmp_path):
    for file in (tmp_path / "model").glob("model*"):
        file.unlink()
    (tmp_path / "t.jinja").write_bytes(
        "{% for m in messages %}\r\n{{ m.content }}</s>{% endfor %}\r\n".encode("utf-8-sig")
    )
    printed = run("--show-data", 2, "--chat-template", tmp_path / "t.jinja")
    assert list(map(json.loads, printed.splitlines()[:2])) == [
        {"text": "0</s></s>", "learned": "</s>"},
        {"text": "1</s>ab</s>", "learned": "ab</s>"},
    ]
    assert "An empty answer is learned" in printed.splitlines()[2]
    assert not (tmp_path / "run").exists()


def test_the_core_needs_no_extra_and_the_command_names_its_own():
    extras = "flax huggingface_hub matplotlib orbax pyarrow safetensors tokenizers tqdm"
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({extras.split()} + ['transformers']))\n"
        "from offload_opt import _cli; sys.exit(_cli.main(['finetune', '--text', 'a']))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, "its 'finetune' extra" in done.stderr) == (2, True), done.stderr
