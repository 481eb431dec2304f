"""`plan` and the command line."""

import json
import os
import time

import jax
import jax.numpy as jnp
import optax
import pytest

import offload_opt
from offload_opt import STRATEGIES, Placement, _cli, _compat
from offload_opt._hardware import chips, rates
from offload_opt._tools.planner import child, dump, targets
from offload_opt._trainer import by_hand, largest, plan
from offload_opt._trainer.estimate import Estimate
from offload_opt._trainer.step import Step
from offload_opt.llm.models import configs, presets
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.training import Rows, Training
from tests.support import assert_close, compiling, make_mesh, own_model
from tests.support.decoders import loss_of
from tests.support.runtime import CLIPPED

GIB = 2**30
CONFIG = {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 2048}


def code_for(task, name):
    return by_hand.code(Step(task, STRATEGIES[name], make_mesh(data=1)))


def run(capsys, *argv):
    status = _cli.main(list(map(str, argv)))
    return status, *capsys.readouterr()


@pytest.mark.compiler("tpu")
@pytest.mark.slow
def test_a_model_that_only_fits_offloaded():
    params = [jax.ShapeDtypeStruct((2**14, 2**13), jnp.float32)] * 12
    plan = offload_opt.plan(
        lambda p, x: sum(jnp.sum(w * w * x) for w in p),
        params,
        optax.adamw(1e-3),
        jnp.ones(()),
        target="v5e",
    )
    resident, stream, host = plan.strategies
    assert (resident.fits, stream.fits, host.fits) == (False, True, True)
    assert resident.device_peak > 17 * GIB
    assert (stream.link_bytes, host.link_bytes, host.host_peak) == (24 * GIB, 12 * GIB, 12 * GIB)
    assert (host.sources["device_peak"], resident.sources["link_bytes"]) == ("compiler", "modelled")
    assert (plan.recommended, plan.code) == ("host", "tx = offload_opt.offload(optimizer)")
    assert "[####" in str(plan)


def plan_and_compile(name, folder):
    target, tx = targets.Target(name, {"data": 4}), offload_opt.offload(optax.adamw(1e-3))
    params = compiling.abstract_params(target, {"w": (2048, 4096), "v": (4096, 2048)})
    step = offload_opt.jit(lambda p, s, g: tx.apply(g, s, p), donate_argnums=(0, 1))
    lowered = step.lower(params, offload_opt.abstract_state(tx, params), params)
    compiled = lowered.compile(_compat.dump_options(str(folder)))
    return targets.Executable.of(compiled.runtime_executable())


@pytest.mark.compiler
def test_the_dump_has_the_finished_compiles_figures(compiler, tmp_path):
    assert dump.read_dump(tmp_path) is None
    whole, dumped = compiler(plan_and_compile, "v5e", tmp_path), dump.read_dump(tmp_path)
    assert dumped.device_peak == pytest.approx(whole.device_peak, rel=0.01)
    assert dumped.host_peak == whole.host_peak
    assert dumped.module().link_bytes() == whole.module().link_bytes() == 2**25


def own_step():
    params = {"w": jax.ShapeDtypeStruct((512, 512), jnp.float32)}
    return (
        lambda p, x: jnp.sum((x @ p["w"]) ** 2),
        params,
        jax.ShapeDtypeStruct((8, 512), jnp.float32),
    )


def own_step_and_optimizer():
    return *own_step(), optax.adam(1e-3)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--batch=4", "--batch needs --model"),
        ("--seq-len=64", "--seq-len needs --model"),
        ("--no-remat", "--no-remat needs --model"),
        ("--largest", "--largest needs --model"),
        ("--dtype=bfloat16", "does not cast your own weights"),
        ("--clip", "returns its own optimizer"),
    ],
)
def test_no_flag_is_ignored_for_a_users_step(capsys, monkeypatch, flag, words):
    monkeypatch.setattr(targets, "has_compiler", lambda _: True)
    step = f"--step={__name__}:own_step_and_optimizer"
    status, _, err = run(capsys, "plan", step, "--target=h100", flag)
    assert (status, words in err) == (2, True)


@pytest.mark.compiler("cuda")
@pytest.mark.slow
def test_json_for_a_users_step_on_a_mesh(capsys):
    status, out, err = run(
        capsys,
        "plan",
        "--step",
        f"{__name__}:own_step",
        "--target",
        "h100",
        "--mesh",
        "a=2,b=2",
        "--host-memory",
        "8GiB",
        "--json",
    )
    report = json.loads(out)
    # Four pools of 1 GiB, and 4 GiB for the process, leave no room for staging.
    assert [(row["strategy"], row["fits"]) for row in report["strategies"]] == [
        ("resident", True),
        ("stream", True),
        ("host", False),
    ]
    host = report["strategies"][2]
    assert host["host_ram"] == 8 * GIB + 8 * 512 * 512
    assert host["settings"]["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"] == "1"
    assert 0 < host["added_seconds"] < host["step_seconds"]
    assert report["strategies"][2]["link_bytes"] == 8 * 512 * 512 // 4
    assert (status, report["recommended"]) == (0, "resident")
    assert "Compiling host" in err


def compile_small_model(name, devices):
    target, model = targets.Target(name, {"data": devices}), presets.gpt2(1, 64, 2, vocab=256)
    args = jax.tree.map(
        target.abstract, (model.parameters(), jax.ShapeDtypeStruct((1, 16), jnp.int32))
    )
    return target.compile(jax.jit(loss_of(model)).trace(*args)).device_peak


@pytest.mark.compiler
@pytest.mark.slow
@pytest.mark.parametrize("name", chips.CHIPS)
@pytest.mark.sampled(3)
def test_every_target_compiles(compiler, name):
    assert compiler(compile_small_model, name, 8) > 0


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [(os.abort, (), "stopped with status -6"), (time.sleep, (60,), "did not finish")],
)
def test_an_abort_or_a_hang_becomes_a_message(fn, args, message):
    with pytest.raises(child.CompilerFailure, match=message):
        child.run(fn, *args, timeout=1 if args else 120)


def test_the_child_is_kept_from_the_metadata_server():
    assert (
        child.run(
            lambda: os.environ["TPU_SKIP_MDS_QUERY"] + os.environ["JAX_PLATFORMS"], timeout=120
        )
        == "1cpu"
    )


def test_unknown_targets_and_missing_compilers(capsys, monkeypatch):
    assert (
        "v5e, v5p, v6e, A100, H100, H200, B200"
        in run(capsys, "plan", "--model", "small", "--target", "v9")[2]
    )
    assert "gpt2-xl" in run(capsys, "plan", "--model", "gpt9", "--target", "v5e")[2]
    monkeypatch.setattr(targets, "has_compiler", lambda _: False)
    status, _, err = run(capsys, "plan", "--model", "small", "--target", "B200")
    assert status == 2
    assert "'cuda' extra" in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_files(tmp_path, encoding):
    (tmp_path / "config.json").write_text("\r\n" + json.dumps(CONFIG, indent=1), encoding)
    assert configs.find(str(tmp_path)) == presets.gpt2(2, 64, 2, vocab=2048)


def test_a_config_with_its_own_head_width(tmp_path):
    config = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    config |= {"vocab_size": 151936, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = configs.find(str(tmp_path))
    assert model.size == pytest.approx(0.596e9, rel=2e-3)  # Qwen3-0.6B
    assert jax.eval_shape(loss_of(model), model.parameters(), jnp.zeros((1, 8), int)).shape == ()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(CONFIG | {"n_layer": 10**9}), "n_layer must be"),
        (json.dumps(CONFIG | {"n_embd": "wide"}), "n_embd must be"),
        (json.dumps(CONFIG | {"n_embd": 2**16, "n_layer": 1000}), "parameters"),
        (json.dumps(CONFIG | {"n_head": 5}), "divide"),
        (json.dumps(CONFIG | {"model_type": "falcon"}), "'falcon' cannot be counted"),
        ("{}", "has no n_embd or hidden_size"),
        ("[]", "one JSON object"),
        ("", "not valid JSON"),
        pytest.param(" " * 2**21, "larger than 1 MiB", id="huge"),
    ],
)
def test_absurd_config_files(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        configs.find(str(tmp_path / "config.json"))


@pytest.mark.parametrize(
    ("name", "billions"), [("gpt2-xl", 1.558), ("llama-1b", 1.236), ("llama-8b", 8.03)]
)
def test_presets_have_their_published_sizes(name, billions):
    assert presets.PRESETS[name].size == pytest.approx(billions * 1e9, rel=2e-3)


@pytest.mark.parametrize("reports_peak", [True, False])
@pytest.mark.parametrize(("capacity", "answer"), [(5, 0), (17, 1), (150, 20), (10**6, 64)])
def test_search_finds_the_largest(capacity, answer, reports_peak):
    def measure(size):
        peak = 10 + 7 * size
        return Estimate(
            "host", peak <= capacity, peak if reports_peak or peak <= capacity else None
        )

    assert largest.largest(measure, 12, 64, capacity)[0] == answer


@pytest.mark.slow
def test_doctor_prints_rates_that_auto_mode_reads(capsys):
    status, out, _ = run(capsys, "doctor")
    assert status == 0
    assert all(
        topic in out for topic in ("versions:", "pinned_host: supported", "NUMA", "parity: matches")
    )
    assert rates.parse(out.split(f"{rates.VARIABLE}=")[1].split()[0]).devices == 8


@pytest.mark.parametrize(("what", "field"), [("model", "layers"), ("batch", "batch")])
def test_largest_reports_each_strategys_size(capsys, monkeypatch, what, field):
    room = {"resident": 3, "stream": 9, "host": 20}

    def estimate(task, strategy):
        leaf = task.params["layers"]["q"] if what == "model" else task.batch[0]
        return Estimate(strategy, leaf.shape[0] <= room[strategy])

    monkeypatch.setattr(targets, "has_compiler", lambda _: True)
    monkeypatch.setattr(plan.Child, "__call__", lambda child, name: estimate(child.task, name))
    command = ("plan", "--model", "small", "--target", "v5e", "--largest", what)
    report = json.loads(run(capsys, *command, "--json")[1])
    assert {row["strategy"]: row["largest"][field] for row in report["strategies"]} == room
    assert report["recommended"] == "host"
    assert f"Largest {what} that fits" in run(capsys, *command)[1]


@pytest.mark.parametrize("size", ["128", "-1GiB", "lots", "1e9GiB", "0GB"])
def test_a_size_needs_its_unit(capsys, size):
    status, _, err = run(capsys, "plan", "--model=small", "--target=v5e", f"--host-memory={size}")
    assert (status, "such as 128GiB" in err) == (2, True)


@pytest.mark.parametrize(
    ("config", "size"),
    [
        (("gemma2", 2304, 9216, 26, 8, 4, 256000, 256), 2_614_341_888),
        (("gpt_neox", 2048, 8192, 24, 16, None, 50304, None), 1_414_647_808),
        (("qwen2", 3584, 18944, 28, 28, 4, 152064, None), 7_615_616_512),
    ],
)
def test_families_have_their_published_sizes(tmp_path, config, size):
    keys = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers")
    keys += ("num_attention_heads", "num_key_value_heads", "vocab_size", "head_dim")
    (tmp_path / "config.json").write_text(json.dumps(dict(zip(keys, config, strict=True))))
    assert configs.find(str(tmp_path)).size == size


def test_a_hub_id_takes_only_the_config(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    files = {("some/model", "config.json"): tmp_path / "config.json"}
    monkeypatch.setattr(
        pytest.importorskip("huggingface_hub"), "hf_hub_download", lambda *x: files[x]
    )
    assert configs.find("some/model") == presets.gpt2(2, 64, 2, vocab=2048)
    with pytest.raises(ValueError, match="hf auth login"):
        configs.find("some/other")


@pytest.mark.parametrize(
    ("typed", "kind", "name"),
    [
        ("rtx 4090", "NVIDIA GeForce RTX 4090", "RTX4090"),
        ("A100 40 GB", "NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("a100", "NVIDIA A100-SXM4-80GB", "A100"),
        ("L40S", "NVIDIA L40S", "L40S"),
    ],
)
def test_cards_are_found_by_any_spelling(typed, kind, name):
    assert chips.find(typed).name == chips.identify(kind).name == name


@pytest.mark.parametrize(
    ("fitting", "compiled", "recommended", "faster"),
    [
        ("resident stream host", "", "resident", False),
        ("host 8bit", "8bit", "host", True),
        ("weights 8bit-gradients", "gradients weights 8bit 8bit-gradients", "weights", True),
        (
            "8bit-weights",
            "gradients weights 8bit 8bit-gradients 8bit-weights",
            "8bit-weights",
            False,
        ),
    ],
)
def test_further_choices_are_tried_until_one_fits(
    capsys, monkeypatch, fitting, compiled, recommended, faster
):
    def estimate(task, name):
        seconds, code = (
            1 if "8bit" in name or name == "resident" else 2,
            code_for(task, name),
        )
        fits = name in fitting.split()
        return Estimate(name, fits, step_seconds=seconds, code=code, changes_numbers="8bit" in name)

    monkeypatch.setattr(targets, "has_compiler", lambda _: True)
    monkeypatch.setattr(plan.Child, "__call__", lambda child, name: estimate(child.task, name))
    command = ("plan", "--model=small", "--device-memory=12GiB", "--dtype=bfloat16")
    report, text = json.loads(run(capsys, *command, "--json")[1]), run(capsys, *command)[1]
    assert [row["strategy"] for row in report["alternatives"]] == compiled.split()
    assert (len(report["strategies"]), report["recommended"]) == (3, recommended)
    assert report["capacity"] == 12 * GIB
    assert ("Faster: 8bit" in text, "changes the numbers" in text) == (faster, bool(compiled))
    names = {
        "offload_opt": offload_opt,
        "optimizer": optax.adam(0.1),
        "params": jnp.ones((256, 256)),
    }
    exec(report["code"], names)
    assert (names["params"].sharding.memory_kind != "device") == ("weights" in recommended)


@pytest.mark.compiler("cuda")
@pytest.mark.slow
def test_one_strategy_with_micro_batches():
    loss, params, batch = own_step()
    options = {"target": "RTX 3090", "strategy": "8bit-weights", "accumulate": 3}
    (row,) = offload_opt.plan(loss, params, optax.adam(0.1), batch, **options).strategies
    assert (row.fits, row.changes_numbers) == (True, True)
    assert row.host_peak >= (4 + 2 + 4) * 512 * 512
    assert row.link_bytes >= 3 * 2 * 4 * 512 * 512


def test_a_models_micro_batches_are_pieces_of_one_step(capsys, monkeypatch):
    def estimate(task, name):
        assert (task.batch[0].shape, task.accumulate) == ((4, 65), 3)
        assert task.takes_whole_batch
        placement = Placement(state="host", activations="host", update_first=True)
        speed = {"tokens_per_second": 1234.0, "share": 0.5, "hiding_scale": 4.0}
        return Estimate(name, True, placement=placement, **speed)

    monkeypatch.setattr(targets, "has_compiler", lambda _: True)
    monkeypatch.setattr(plan.Child, "__call__", lambda child, name: estimate(child.task, name))
    command = ("plan", "--model=tiny", "--target=H100", "--devices=2", "--strategy=host")
    command += ("--batch=4", "--seq-len=64", "--accumulate=3")
    text, report = run(capsys, *command)[1], json.loads(run(capsys, *command, "--json")[1])
    assert "host: state and activations on the host, update first" in text
    assert "Modelled: 1,234 tokens a second, at 768 a step. That puts 50% of the card" in text
    assert "a step of 3,072 tokens hides the host's work" in text
    assert (report["tokens"], report["strategies"][0]["route"]["update_first"]) == (768, True)


@pytest.mark.parametrize(("added", "recommended"), [(0.1, "gradients"), (1, "auto-gradients")])
def test_auto_mode_is_tried_if_the_device_waits(monkeypatch, added, recommended):
    def estimate(task, name):
        waits = 0 if "auto" in name else added
        fits = name in ("gradients", "auto-gradients")
        code = code_for(task, name)
        times = {"step_seconds": 2 + waits, "added_seconds": waits}
        return Estimate(name, fits, code=code, placement=STRATEGIES[name], **times)

    monkeypatch.setattr(targets, "has_compiler", lambda _: True)
    monkeypatch.setattr(plan.Child, "__call__", lambda child, name: estimate(child.task, name))
    loss, params, batch = own_step()
    found = offload_opt.plan(loss, params, optax.adam(0.1), batch, target="H100")
    assert found.recommended == recommended
    assert ('mode="auto"' in found.code) == ("auto" in recommended)


@pytest.mark.compiler("cuda")
@pytest.mark.slow
def test_a_big_step_is_planned_with_its_activations_in_ram():
    model, rows = Decoder(4, 256, 256, 2, 1, 256), Rows(1, 128, micro_batches=8)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))
    tx = offload_opt.offload(clipped, master_dtype="float32")
    training = Training.of(model, rows, "bfloat16", make_mesh(data=1))
    found = training.plan(tx, target="H100", strategy="gradients").best
    assert (found.route.activations, found.route.update_first) == ("host", True)
    saved = model.layers * rows.tokens * model.width * 2
    # Momentum, masters and waiting gradients take 10 bytes a parameter.
    assert found.host_peak - 10 * model.size == pytest.approx(saved, rel=0.3)
    assert "of waiting gradients" in str(found._need)
    assert "of activations" in str(found._need)
    assert found.tokens_per_second == rows.tokens / found.step_seconds
    assert found.share == pytest.approx(found.tokens_per_second * model.flops_a_token(128) / 700e12)
    assert "UpdateFirst" in found.code


@pytest.mark.compiler("cuda")
@pytest.mark.slow
def test_a_plan_is_handed_to_a_trainer():
    batch, options = own_model.BATCHES[0], {"target": "L4", "strategy": "weights", "accumulate": 4}
    found = offload_opt.plan(own_model.loss, own_model.START, CLIPPED, batch[:2], **options)
    trainer = offload_opt.Trainer(
        own_model.loss, own_model.START, CLIPPED, batch, accumulate=4, strategy=found
    )
    assert trainer.placement == found.best.placement
    assert (trainer.placement.summed, trainer.placement.activations) == (1, "host")
    assert_close(own_model.run(trainer), own_model.expected(), 1e-4, 1e-5)
