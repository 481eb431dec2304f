"""What a run does with the memory that its first step leaves."""

import types

import pytest
from jax.sharding import AbstractMesh

from offload_opt import Placement
from offload_opt.llm.fitting import spending
from offload_opt.llm.training import Rows, Training
from tests.support import published

GIB = 2**30
BIG_STEP = Placement(state="host", gradients="host", activations="host", update_first=True)


def proposal(device, ram, names=None, strategy="gradients", placement=BIG_STEP, rank=None):
    """For Llama 3 8B on an RTX 4090, whose step takes `device` GiB of it and 130 of `ram`."""
    model, mesh = published.decoder("Llama 3 8B"), AbstractMesh((1,), ("data",))
    model = model.run_with(attention="stand-in")
    training = Training.of(model, Rows(1, 2048, 32), "bfloat16", mesh, rank=rank)
    best = types.SimpleNamespace(
        strategy=strategy,
        placement=placement,
        device_peak=device * GIB,
        host_peak=120 * GIB,
        host_ram=130 * GIB,
        link_bytes=60 * GIB * placement.offloads,
        step_seconds=28.0,
        added_seconds=1.0,
    )
    plan = types.SimpleNamespace(
        best=best, capacity=23.5 * GIB, host_memory=ram and ram * GIB, target="RTX4090"
    )
    model, rows, name = spending.proposal(training, plan, names, may_change_rows=True)
    return set(model.execution.saved), rows, name


@pytest.mark.parametrize(("device", "ram"), [(22, 135), (8, 135), (8, None)])
def test_nothing_is_saved_without_room_for_it(device, ram):
    saved, _, name = proposal(device, ram)
    assert (saved, name) == (set(), "gradients")


def test_more_ram_saves_more_and_the_step_keeps_its_tokens():
    (few, rows, _), (many, _, _) = proposal(8, 150), proposal(8, 240)
    assert few == {"k", "v"}
    assert many >= {"gate", "q"}
    assert (rows.batch, rows.micro_batches) == (2, 16)


def test_the_weights_make_way_unless_the_user_has_named_the_strategy():
    saved, _, name = proposal(20, 240)
    assert saved
    assert name == "weights"
    assert proposal(20, 240, names=["gradients"])[2] == "gradients"


def test_adapters_on_the_device_spend_it_all_on_saved_results():
    summing = Placement(summed=32)
    saved, rows, name = proposal(17, 240, None, "resident", summing, rank=16)
    assert (saved, rows.batch, name) == ({"gate"}, 1, "resident")
