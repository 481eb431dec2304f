"""One declaration gives the flags, the keywords and the file the same meaning."""

import dataclasses
import pathlib

import pytest

pytest.importorskip("yaml")
from offload_opt import _cli
from offload_opt.llm import InputError, Settings, config_file, finetune, processes
from tests.llm import settings


@pytest.fixture
def from_file(tmp_path):
    def read(text, **given):
        (tmp_path / "run.yaml").write_bytes(text.encode())
        return Settings.of(given, config_file.read(tmp_path / "run.yaml"))

    return read


def test_flags_keywords_and_a_file_mean_the_same(from_file):
    flags = settings("--text b --learning-rate 1e-4 --no-pack --balancing-loss --state-bits 8")
    keywords = {"learning_rate": 1e-4, "pack": False, "balancing_loss": "config", "state_bits": 8}
    lines = "text: [a, b]", "", "learning-rate: 1e-4", "pack: no", "balancing_loss: config"
    text = "\ufeff" + "\r\n".join([*lines, "state_bits: 8", "lora:"])
    assert flags == Settings.of({"text": ["a", pathlib.Path("b")], **keywords}) == from_file(text)


def test_a_flag_overrides_the_file_and_its_rival_there(from_file):
    text = "{text: a, epochs: 3, seed: 1, lora: 2, strategy: host, step_tokens: 64}"
    found = from_file(text, steps=5, seed=0, offload="none", accumulate=2)
    assert (found.steps, found.epochs, found.seed, found.lora) == (5, None, 0, 2)
    assert (found.strategies("gpu"), found.rows_a_step) == (["resident"], 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", "The nearest is learning_rate"),
        ("lr: 1", "The nearest is learning_rate"),
        ("seq_len: 0", "run.yaml: seq_len: must be 1 or more"),
        ("steps: 1.5", "a whole number"),
        ("lora: true", "a whole number"),
        ("learning_rate: .nan", "or more"),
        ("pack: 'false'", "true or false"),
        ("sample: [yes]", "in quotes"),
        ("optimizer: sgd", "adamw or lion"),
        ("strategy: fast", "resident or"),
        ("out: gs://bucket", "is a URL"),
        ("seq_len: 1\nseq-len: 2", "twice"),
        ("- a", "a setting on each line"),
        ("a: [", "Cannot read"),
    ],
)
def test_a_bad_file_is_refused(from_file, text, message):
    with pytest.raises(InputError, match=message):
        from_file(text)


def test_bad_flags_and_keywords_are_refused_too(capsys):
    with pytest.raises(InputError, match="The nearest is epochs"):
        finetune(text="a", epoch=2)
    with pytest.raises(SystemExit):
        settings("--steps 0")
    assert "--steps: must be 1 or more" in capsys.readouterr().err
    assert _cli.main(["finetune", "--config", "absent.yaml"]) == 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--strategy host --offload weights", "takes the place of --offload"),
        ("--steps 3 --epochs 2", "not both"),
        ("--devices 2", "need --plan"),
        ("--step-tokens 512 --accumulate 2", "only one"),
        ("--process-id 0", "need --coordinator"),
        ("--coordinator 127.0.0.1:1", "needs --processes"),
        ("--coordinator 127.0.0.1:1 --processes 2 --process-id 2", "counts from 0"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        processes.join(settings(given))


@pytest.mark.parametrize(
    "given", ["", "--steps 3 --accumulate 2 --sample no --mode stream", "--strategy 8bit --lora 2"]
)
def test_the_written_settings_ask_for_the_same_run(tmp_path, given):
    first = settings(f"{given} --out {tmp_path}", tmp_path / "a")
    config_file.write(first)
    again = Settings.of({}, config_file.read(tmp_path / config_file.NAME))
    assert dataclasses.replace(again, decided=first.decided) == first
    assert again.strategies("gpu") == first.strategies("gpu")


@pytest.mark.parametrize(
    ("given", "platform", "names"),
    [
        ("", "gpu", None),
        ("", "cpu", ["host"]),
        ("--mode stream", "tpu", ["resident", "stream"]),
        ("--mode host", "gpu", ["resident", "activations", "host", "gradients", "weights"]),
        ("--offload none", "cpu", ["resident"]),
        ("--offload state --mode stream", "gpu", ["stream"]),
        ("--offload gradients --mode auto", "gpu", ["auto-gradients"]),
        ("--offload weights --state-bits 8", "gpu", ["weights"]),
        ("--strategy 8bit-weights", "gpu", ["8bit-weights"]),
    ],
)
def test_the_library_searches_unless_a_flag_narrows_it(given, platform, names):
    assert settings(given).strategies(platform) == names
