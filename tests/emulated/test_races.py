"""The race check passes a sound program, and fires once a wait is taken out of it."""

import jax
import jax.numpy as jnp
import optax
import pytest

import offload_opt
from tests.support import races, thunks

pytestmark = pytest.mark.emulated


@pytest.fixture(scope="module")
def serialized():
    """Host code works on a gradient, and the device then reads the result."""
    tx = offload_opt.offload(optax.adam(1e-3))
    params = jnp.ones((512, 512))
    step = offload_opt.jit(lambda p, s: tx.apply(jnp.sin(p), s, p), donate_argnums=(0, 1))
    executable = step.lower(params, tx.init(params)).compile().runtime_executable()
    return jax.devices()[0].client.serialize_executable(executable)


def test_a_sound_program_has_no_race(serialized):
    assert not races.Check(serialized).races


def test_a_host_call_that_nothing_waits_for_is_a_race(serialized, monkeypatch):
    program = thunks.decode(serialized)
    start, done = (
        next(x for x in program.thunks if x.HasField(f"host_execute_{end}_thunk"))
        for end in ("start", "done")
    )
    program.thunks.remove(done)
    monkeypatch.setattr(thunks, "decode", lambda _: program)
    earlier = {name for name, _ in races.Check(serialized).races}
    assert earlier == {start.thunk_info.profile_annotation}
