"""Which route a step takes, and how many it compiles to find that out."""

import dataclasses

import pytest

from offload_opt._training import routes
from offload_opt._training.choices import CHOICES
from offload_opt._training.routes import Fit, Route, Work

BIG = Work(True, micro_batches=4, in_pieces=True, update_waits=True)
SMALL = Work(True, update_waits=True)
BOTH, FIRST, SUMMED = Route("host", True), Route(update_first=True), Route(summed=4)


@pytest.mark.parametrize(
    ("strategy", "work", "route"),
    [
        ("gradients", BIG, BOTH),
        ("gradients", SMALL, FIRST),
        ("host", dataclasses.replace(BIG, update_waits=False), Route("host")),
        ("resident", BIG, Route()),
        ("activations", BIG, Route("host")),
        pytest.param("host", dataclasses.replace(BIG, in_pieces=False), SUMMED, id="any loss"),
        pytest.param("host", dataclasses.replace(BIG, rewrites_steps=False), SUMMED, id="a TPU"),
    ],
)
def test_a_route_that_fits_is_the_only_one_compiled(strategy, work, route):
    assert routes.pick(CHOICES[strategy], work, {route: Fit(80, 0, 0, 9)}.__getitem__)[0] == route


@pytest.mark.parametrize(
    ("strategy", "work", "first", "tried"),
    [
        pytest.param("host", BIG, Fit(80, 0, 5, 9), [BOTH, FIRST, SUMMED], id="short of RAM"),
        pytest.param("host", SMALL, Fit(80, 20, 0, 30), [FIRST, BOTH], id="many activations"),
        pytest.param("host", BIG, Fit(80, 5, 0, 1), [BOTH, Route("host")], id="a near miss"),
        pytest.param("host", BIG, Fit(80, 20, 0, 9), [BOTH], id="far too large"),
        pytest.param("host", BIG, Fit(80, 5, 5, 9), [BOTH], id="short of both"),
        pytest.param("host", BIG, Fit(80, 0, 5), [BOTH], id="too large to compile"),
        pytest.param("resident", BIG, Fit(80, 5, 0, 9), [Route(), SUMMED], id="no offload"),
    ],
)
def test_only_routes_that_could_close_the_gap_are_tried(strategy, work, first, tried):
    seen = []

    def measure(route):
        seen.append(route)
        return first if len(seen) == 1 else Fit(80, 99, 0, 0)

    assert routes.pick(CHOICES[strategy], work, measure) == (tried[0], first)
    assert seen == tried
