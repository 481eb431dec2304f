"""Which route a step takes, and how many it compiles to find that out."""

import dataclasses

import pytest

from offload_opt import STRATEGIES
from offload_opt._trainer import routes
from offload_opt._trainer.routes import Fit, Work

BIG = Work(True, micro_batches=4, in_pieces=True, is_native=True, update_waits=True)
SMALL = Work(True, update_waits=True)
PARKED, FIRST, SUMMED = {"activations": "host"}, {"update_first": True}, {"summed": 4}
BOTH = PARKED | FIRST


def placement(strategy, route):
    return dataclasses.replace(STRATEGIES[strategy], **route)


@pytest.mark.parametrize(
    ("strategy", "work", "route"),
    [
        ("gradients", BIG, BOTH),
        ("gradients", SMALL, FIRST),
        ("host", dataclasses.replace(BIG, update_waits=False), PARKED),
        ("resident", BIG, {}),
        ("resident", dataclasses.replace(BIG, is_native=False), SUMMED),
        ("activations", BIG, PARKED),
        pytest.param("host", dataclasses.replace(BIG, in_pieces=False), SUMMED, id="no scan"),
        pytest.param("host", dataclasses.replace(BIG, rewrites_steps=False), SUMMED, id="a TPU"),
    ],
)
def test_a_route_that_fits_is_the_only_one_compiled(strategy, work, route):
    wanted = placement(strategy, route)
    measure = {wanted: (wanted, Fit(80, 0, 0, 9))}.__getitem__
    assert routes.pick(STRATEGIES[strategy], work, measure)[0] == wanted


@pytest.mark.parametrize(
    ("strategy", "work", "first", "tried"),
    [
        pytest.param("host", BIG, Fit(80, 0, 5, 9), [BOTH, FIRST, SUMMED], id="short of RAM"),
        pytest.param(
            "host",
            dataclasses.replace(BIG, saved_bytes=20, sum_bytes=4),
            Fit(80, 0, 5, 9),
            [BOTH, PARKED | {"summed": 2}, FIRST, SUMMED],
            id="RAM for half of the activations",
        ),
        pytest.param(
            "host",
            BIG,
            Fit(80, 15, 0, 40),
            [BOTH, PARKED | {"summed": 2}, SUMMED],
            id="a device for half of the activations",
        ),
        pytest.param("host", SMALL, Fit(80, 20, 0, 30), [FIRST, BOTH], id="many activations"),
        pytest.param("host", BIG, Fit(80, 5, 0, 1), [BOTH, PARKED], id="a near miss"),
        pytest.param("host", BIG, Fit(80, 20, 0, 9), [BOTH], id="far too large"),
        pytest.param("host", BIG, Fit(80, 5, 5, 9), [BOTH], id="short of both"),
        pytest.param("host", BIG, Fit(80, 0, 5), [BOTH], id="too large to compile"),
        pytest.param("resident", BIG, Fit(80, 5, 0, 9), [{}, SUMMED], id="no offload"),
    ],
)
def test_only_routes_that_could_close_the_gap_are_tried(strategy, work, first, tried):
    seen = []

    def measure(route):
        seen.append(route)
        return route, first if len(seen) == 1 else Fit(80, 99, 0, 0)

    tried = [placement(strategy, route) for route in tried]
    assert routes.pick(STRATEGIES[strategy], work, measure) == (tried[0], first)
    assert seen == tried


@pytest.mark.parametrize(("work", "kept"), [(10, 60), (30, 45), (75, None)])
def test_weights_stay_on_the_device_when_ram_is_short(work, kept):
    """Leaves of 15 each, of which 45 must leave the RAM. The step's own `work` takes the rest."""

    def measure(placement):
        stay = placement.weights_on_device // 15 * 15
        is_compiled = stay >= 45
        fit = Fit(80, stay + is_compiled * work - 80, 45 - stay, 0 if is_compiled else None)
        return dataclasses.replace(placement, weights_on_device=stay), fit

    picked, fit = routes.pick(STRATEGIES["weights"], Work(True), measure)
    assert (None if fit.missing else picked.weights_on_device) == kept
