"""Runs the GRPO and distillation recipes on a tiny model, and repeats them with plain optax."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax

import offload_opt
from offload_opt import llm
from offload_opt.llm.hub import loading
from recipes import distill, grpo
from tests.support import assert_close, plain_apply, pretrained, runtime

STEPS, GROUP = 3, 3
REWARD = "def reward(answer, record):\n    return sum(map(ord, answer)) % record['modulus']\n"


def command(case, folder):
    """The recipe and its flags, for one of "grpo", "text" and "prompts"."""
    student = pretrained.folder(folder / "student", "llama3")
    records = [{"prompt": "a" * n, "completion": "b" * n, "modulus": 9 + n} for n in range(1, 8)]
    data = pretrained.write(folder / "data.jsonl", *records)
    flags = ["--steps", STEPS, "--held-out", 2, "--new-tokens", 4, "--sample-rows", 4]
    if case == "grpo":
        (folder / "reward.py").write_text(REWARD)
        flags += ["--model", student, "--prompts", data, "--reward", folder / "reward.py"]
        return grpo, list(map(str, [*flags, "--batch", 2, "--group", GROUP]))
    teacher = pretrained.folder(folder / "teacher", "qwen2")
    flags += ["--student", student, "--teacher", teacher, f"--{case}", data, "--seq-len", 40]
    return distill, list(map(str, [*flags, "--batch", 3]))


def whole_log_probs(model, params, rows):
    tokens = llm.split_mask(rows)[0][:, :-1]
    return jax.nn.log_softmax(model.logits(jax.tree.map(jnp.asarray, params), tokens))


def of_answers(model, params, rows):
    every = whole_log_probs(model, params, rows)
    found = jnp.take_along_axis(every, rows[:, 1:, None].clip(0), -1)[..., 0]
    return found * (rows[:, 1:] >= 0)


def grpo_loss(model, params, rows, advantages):
    """As the paper has it, with a ratio of probabilities."""
    found = of_answers(model, params, rows)
    ratio = jnp.exp(found - jax.lax.stop_gradient(found))
    clipped = jnp.minimum(ratio * advantages[:, None], ratio.clip(0.8, 1.2) * advantages[:, None])
    return -clipped.mean(where=rows[:, 1:] >= 0)


def divergence(model, teacher, is_reverse, params, rows):
    ours, theirs = whole_log_probs(model, params, rows), whole_log_probs(*teacher, rows)
    p, q = (ours, theirs) if is_reverse else (theirs, ours)
    return (jnp.exp(p) * (p - q)).sum(-1).mean(where=rows[:, 1:] >= 0)


def expected_advantages(files, folder, samples):
    exec(REWARD, names := {})
    prompts = {tuple(x.tokens): x.record for x in files.prompts(folder / "data.jsonl")}
    records = [prompts[tuple(~row[: np.argmax(row >= 0)])] for row in np.asarray(samples.tokens)]
    answers = map(files.decode, samples.answers())
    found = []
    for at, rewards in enumerate(
        np.reshape(list(map(names["reward"], answers, records)), (-1, GROUP))
    ):
        assert records[at * GROUP : (at + 1) * GROUP] == [records[at * GROUP]] * GROUP
        found += list((rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4))
    return np.float32(found)


def watched(monkeypatch, optimizer):
    """Makes a recipe offload a tiny model in several pieces. Returns a list of its steps."""
    to_host = functools.partial(offload_opt.to_host, min_size=256)
    monkeypatch.setattr("offload_opt._trainer.weights.to_host", to_host)
    monkeypatch.setattr(loading, "to_host", to_host)
    monkeypatch.setattr(
        optax, "adamw", lambda *_, **__: offload_opt.offload(optimizer, min_size=256)
    )
    monkeypatch.setattr(distill, "LOGIT_TOKENS", 8)
    for recipe in (grpo, distill):
        monkeypatch.setattr(recipe, "PIECE_TOKENS", 64)
    parameters = llm.Decoder.parameters
    monkeypatch.setattr(llm.Decoder, "parameters", lambda x, _=None, **k: parameters(x, **k))

    steps, drawn, sample, step = [], [None], llm.Sampler.__call__, offload_opt.Trainer.step

    def sampling(*given):
        drawn.append(sample(*given))
        return drawn[-1]

    def stepping(trainer, *batch):
        steps.append((trainer.placement, jax.device_get(drawn[-1]), np.asarray(batch[0])))
        return step(trainer, *batch)

    monkeypatch.setattr(llm.Sampler, "__call__", sampling)
    monkeypatch.setattr(offload_opt.Trainer, "step", stepping)
    return steps


def on_the_cpu(path):
    files = llm.open_model(path)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:1], ("data",))
    return files.model, jax.device_get(files.weights(files.model.parameters(mesh=mesh)))


def assert_plain_optaxs(case, folder, monkeypatch, *flags, optimizer=runtime.ADAM):
    """Also, that each step's samples came from weights with every update. Returns the placement."""
    recipe, common = command(case, folder)
    steps = watched(monkeypatch, optimizer)
    recipe.main([*common, "--out", str(folder / "run"), *flags])
    assert len(steps) == STEPS

    files, (model, start) = llm.open_model(folder / "student"), on_the_cpu(folder / "student")
    loss = functools.partial(grpo_loss, model)
    if case != "grpo":
        teacher = on_the_cpu(folder / "teacher")
        loss = functools.partial(divergence, model, teacher, case == "prompts")
    gradient, scored = jax.jit(jax.grad(loss)), jax.jit(functools.partial(of_answers, model))
    apply = jax.jit(plain_apply(optimizer))
    with jax.default_device(jax.devices("cpu")[0]):
        params, state = start, optimizer.init(start)
        for _, samples, rows in steps:
            if case != "text":
                np.testing.assert_array_equal(samples.tokens, rows)
                assert_close(samples.log_probs, scored(params, rows), rtol=2e-3, atol=2e-3)
            others = [expected_advantages(files, folder, samples)] if case == "grpo" else []
            params, state = apply(gradient(params, rows, *others), state, params)
    found = on_the_cpu(folder / "run/export")[1]
    runtime.assert_moved_alike(found, jax.device_get(params), start, 2e-3)
    return steps[0][0]


def logged(printed):
    return [json.loads(line) for line in printed.splitlines() if line.startswith('{"step"')]
