"""An optimizer that needs the loss gets it, as it would in a loop written by hand."""

import jax.numpy as jnp
import optax
import pytest

from offload_opt import Placement, Trainer
from tests.support import assert_close, runtime
from tests.support.own_model import BATCHES, READING_THE_LOSS, START, loss, plain_run, run

SUMMED = Placement(state="host", summed=2)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("name", "strategy", "accumulate"),
    [
        ("plateau", "gradients", 4),
        ("plateau", SUMMED, 4),
        ("polyak", "resident", 4),
        ("momo", "stream-weights", 1),
        ("sophia", "host", 1),
        ("lbfgs", "resident", 1),
        ("lbfgs", "weights", 1),
    ],
    ids=str,
)
def test_the_numbers_are_plain_optaxs(name, strategy, accumulate):
    optimizer, extra = READING_THE_LOSS[name]
    trainer = Trainer(loss, START, optimizer, BATCHES[0], accumulate=accumulate, strategy=strategy)
    (losses, params, state), want = run(trainer), plain_run(loss, START, optimizer, BATCHES, extra)
    assert_close(losses, want[0], rtol=1e-4)
    runtime.assert_moved_alike(params, want[1], START, 1e-3)
    if name == "plateau":
        assert_close(state[1], want[2][1], rtol=1e-4)


def test_a_line_search_moves_the_masters_of_sixteen_bit_weights():
    narrow = optax.tree.cast(START, jnp.bfloat16)
    trainer = Trainer(loss, narrow, READING_THE_LOSS["lbfgs"][0], BATCHES[0], strategy="host")
    assert trainer.step(BATCHES[0]) > trainer.evaluate(BATCHES[0])


@pytest.mark.parametrize(
    ("name", "options", "advice"),
    [
        ("lbfgs", {"accumulate": 2}, "Use accumulate=1"),
        ("plateau", {"strategy": Placement(state="host", update_first=True)}, "without update_fi"),
    ],
)
def test_what_cannot_be_given_the_loss_is_refused(name, options, advice):
    with pytest.raises(ValueError, match=advice):
        Trainer(loss, START, READING_THE_LOSS[name][0], BATCHES[0], **options)
