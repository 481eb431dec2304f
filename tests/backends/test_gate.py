"""The check that an accelerator must pass before its first use."""

import contextlib
import dataclasses
from unittest import mock

import jax
import optax
import pytest

import offload_opt
from offload_opt import _backends, _compat, offload
from offload_opt._backends import cpu, gate
from offload_opt._compiler.analysis import slicing
from offload_opt._hlo import hook, proto
from offload_opt._hlo.device import buffers, dma, lifetimes, overlap, slice_writes
from offload_opt._hlo.host import in_place, loops, slice_code, threads
from offload_opt._tools import parity
from offload_opt._tools.planner.targets import Target
from tests.support import assert_close, random_tree, train
from tests.support.xla_pass import needs_pass


@pytest.fixture(autouse=True)
def _as_a_new_accelerator(monkeypatch):
    monkeypatch.setitem(_backends.KNOWN, "cpu", dataclasses.replace(cpu.BACKEND, has_link=True))
    for verdict in (gate._verdict_here, gate._verdict_everywhere):
        verdict.cache_clear()
    yield
    for verdict in (gate._verdict_here, gate._verdict_everywhere):
        verdict.cache_clear()


def lowered():
    tx, params = offload(optax.adam(0.1), min_size=0), random_tree()
    return jax.jit(tx.update).lower(params, optax.adam(0.1).init(params)).as_text()


@needs_pass
def test_a_sound_pass_is_checked_once_and_used(monkeypatch):
    checks, check = [], parity.is_sound
    monkeypatch.setattr(parity, "is_sound", lambda trial: checks.append(trial) or check(trial))
    assert all(proto.MARK in lowered() for _ in range(2))
    assert checks == [gate.Trial.WITH_PASS]


def subtracts(module, _):
    for step in module.instructions():
        if step.op == "add" and step.mark(proto.MARK) and step.shape.dims:
            step.op = "subtract"
    return True


@needs_pass
@pytest.mark.parametrize(
    ("broken", "message"),
    [((threads, "partition", subtracts), "wrong numbers"), ((loops, "merge", None), "failed with")],
)
def test_a_broken_rewrite_is_left_out(monkeypatch, broken, message):
    monkeypatch.setattr(*broken)
    with pytest.warns(UserWarning, match=f"{message}.*goes without it"):
        got = train(offload(optax.adam(0.1), min_size=0), random_tree())
    assert_close(got, train(optax.adam(0.1), random_tree()))
    assert proto.MARK not in lowered()


@needs_pass
@pytest.mark.parametrize("other", ["RIGHT", "RIGHT_WITHOUT_PASS"])
def test_every_process_goes_without_it_if_one_does(monkeypatch, other):
    monkeypatch.setattr(parity, "is_sound", lambda _: True)
    monkeypatch.setattr(_compat, "every_process_value", lambda _, mine: [mine, other])
    assert gate.with_pass(_backends.named("cpu"), shared=True).uses_pass == (other == "RIGHT")


def test_every_process_stops_if_one_is_wrong(monkeypatch):
    monkeypatch.setattr(parity, "is_sound", lambda _: True)
    monkeypatch.setattr(_compat, "every_process_value", lambda _, mine: [mine, "WRONG"])
    with pytest.raises(RuntimeError, match="wrong numbers"):
        gate.with_pass(_backends.named("cpu"), shared=True)


@pytest.mark.parametrize("setting", ["on", "off"])
def test_wrong_numbers_that_cannot_be_avoided_stop_every_step(monkeypatch, setting):
    """As with an XLA that reads each layer at the wrong place."""
    monkeypatch.setenv(hook.VARIABLE, setting)
    monkeypatch.setattr(slicing, "start_of", lambda index, size: 0 * index)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"wrong numbers.*will not train"):
            lowered()


def test_a_check_that_cannot_run_is_reported(monkeypatch):
    def runs_out_of_memory(_):
        raise MemoryError

    monkeypatch.setattr(parity, "is_sound", runs_out_of_memory)
    with pytest.warns(UserWarning, match="MemoryError.*not checked"):
        assert proto.MARK not in lowered()


def test_a_newer_jax_says_what_it_loses(monkeypatch):
    monkeypatch.setattr(parity, "is_sound", lambda _: True)
    monkeypatch.setattr(_compat, "IS_NEWER_THAN_CHECKED", True)
    monkeypatch.setattr(_compat, "SUPPORTS_XLA_PASS", False)
    with pytest.warns(UserWarning, match="newer than.*more memory"):
        assert proto.MARK not in lowered()


@needs_pass
def test_a_pass_that_cannot_be_registered_is_off(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("this plugin takes no passes")

    monkeypatch.setattr(parity, "is_sound", lambda _: True)
    monkeypatch.setattr(hook, "_registered", set())
    monkeypatch.setattr(hook.xla, "register_hlo_module_transformation", refuse)
    assert not gate.with_pass(_backends.named("cpu"), shared=False).uses_pass
    assert proto.MARK not in lowered()


REWRITES = {
    buffers: ("_share_gradients", "_share_state"),
    dma: ("fix_offsets",),
    in_place: ("announce",),
    lifetimes: ("shorten",),
    loops: ("merge",),
    overlap: ("give_fetches_buffers", "reorder"),
    slice_code: ("rebuild",),
    slice_writes: ("move_into_calls",),
    threads: ("partition",),
}


def idle_rewrites(name):
    """Compiles the first-use check. Returns the rewrites that changed nothing, and its opcodes."""
    idle, opcodes, target = set(), set(), Target(name)

    def watched(rewrite):
        def run(*args):
            if changed := rewrite(*args):
                idle.discard(rewrite.__name__)
            return changed

        idle.add(rewrite.__name__)
        return run

    with contextlib.ExitStack() as patches:
        for module, names in REWRITES.items():
            for x in names:
                patches.enter_context(mock.patch.object(module, x, watched(getattr(module, x))))
        for case in parity.FIRST_USE:
            tx, (params, batch) = case.offloaded(), jax.tree.map(target.abstract, case.arguments())
            params = offload_opt.to_host(params) if case.host_weights else params
            step = parity._step(case.loss, tx, gate.Trial.WITH_PASS)
            traced = step.trace(params, offload_opt.abstract_state(tx, params), batch)
            opcodes.update(i.op for i in target.compile(traced).module().code(on_host=False))
    return idle, opcodes


@needs_pass
@pytest.mark.slow
@pytest.mark.compiler("cuda")
def test_the_check_takes_each_rewrite(compiler):
    idle, opcodes = compiler(idle_rewrites, "H100")
    assert not idle
    assert {"copy-start", "async-start", "while"} <= opcodes


@needs_pass
def test_the_compile_cache_knows_the_source_and_the_cores(monkeypatch):
    monkeypatch.setattr(parity, "is_sound", lambda _: True)
    texts = [lowered()]
    for name, value in (("cores", 99), ("_source_hash", "edited")):
        monkeypatch.setattr(hook, name, lambda value=value: value)
        texts.append(lowered())
    assert len(set(texts)) == 3
