"""What a function captures means the same in the compiler's process."""

import dataclasses
import pickle
import sys
import threading
import types

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive, primitives

import offload_opt
from offload_opt._tools.planner import child, sending

UNSET = object()


class Knobs:
    depth = 1


KNOBS = Knobs()


def holds_the_globals(unset, knobs):
    return unset is UNSET and knobs is KNOBS


def test_policies_that_were_built_here_save_the_same_there():
    made, matmul = jax.checkpoint_policies, primitives.dot_general_p
    policies = [
        made.save_only_these_names("h"),
        made.save_any_names_but_these("other"),
        made.save_from_both_policies(made.dots_saveable, made.save_only_these_names("h")),
        made.save_and_offload_only_these_names(
            names_which_can_be_saved=[],
            names_which_can_be_offloaded=["h"],
            offload_src="device",
            offload_dst="pinned_host",
        ),
        lambda primitive, *_, **__: primitive is matmul,
    ]

    def programs():
        def layer(x):
            return jnp.sin(checkpoint_name(jnp.sin(x @ x), "h")).sum()

        gradients = (jax.grad(jax.checkpoint(layer, policy=policy)) for policy in policies)
        jaxprs = (jax.make_jaxpr(fn)(jnp.ones((2, 2))) for fn in gradients)
        return [[(x.primitive.name, len(x.invars)) for x in jaxpr.eqns] for jaxpr in jaxprs]

    assert child.run(programs, timeout=120) == programs()


def test_a_modules_objects_keep_their_identity_and_their_attributes(monkeypatch):
    monkeypatch.setattr(KNOBS, "depth", 7)
    monkeypatch.setattr(sys.modules[__name__], "LATE", late := Knobs(), raising=False)
    late.depth, missing = 9, dataclasses.MISSING

    def look():
        is_same = holds_the_globals(UNSET, KNOBS) and missing is dataclasses.MISSING
        return is_same, KNOBS.depth, late.depth

    assert child.run(look, timeout=120) == (True, 7, 9)


def test_captured_arrays_and_jitted_functions_arrive_under_the_callers_settings():
    with jax.enable_x64(True):
        wide, double = jnp.ones(2, jnp.float64), jax.jit(lambda x: jax.nn.relu(2 * x))
        found = child.run(lambda: double(wide).dtype.name, timeout=120, settings=sending.settings())
    assert found == "float64"


def test_a_function_keeps_the_name_of_its_file():
    assert pickle.loads(sending.dumps(lambda: None)).__code__.co_filename == __file__


def test_the_child_keeps_its_own_devices():
    with jax.default_device(jax.devices()[0]):
        settings = pickle.loads(pickle.dumps(sending.settings()))
    assert not {"jax_platforms", "jax_default_device", "jax_num_cpu_devices"} & settings.keys()


@pytest.mark.compiler("cuda")
def test_plan_traces_under_the_settings_of_the_thread_that_called_it():
    def loss(w):
        raise ValueError(f"precision {jax.config.jax_default_matmul_precision}")

    with jax.default_matmul_precision("highest"), pytest.raises(ValueError, match="n highest"):
        offload_opt.plan(loss, jnp.ones(8), optax.adam(0.1), target="H100", strategy="host")


@pytest.mark.parametrize(
    ("make", "named"), [(threading.Lock, "lock"), (lambda: Primitive("mine"), "primitive mine")]
)
def test_what_cannot_be_sent_is_named(make, named):
    captured = make()
    with pytest.raises(TypeError, match=f"cannot send.*{named}"):
        child.run(lambda: captured, timeout=120)


def test_what_cannot_be_loaded_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "made_here", module := types.ModuleType("made_here"))
    with pytest.raises(TypeError, match=r"could not load.*made_here"):
        child.run(lambda: module, timeout=120)
