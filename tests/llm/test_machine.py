"""What the command sets for its process."""

import os
import unittest.mock

import jax
import pytest

from offload_opt._backends import cuda
from offload_opt._hardware.chips import GIB
from offload_opt._hardware.need import PREALLOCATE
from offload_opt.llm.fitting import machine

SHARE, LIMIT = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
DEFAULT = "OFFLOAD_OPT_DEFAULT_LIMIT_GB"


@pytest.fixture(autouse=True)
def _own_environment():
    with unittest.mock.patch.dict(os.environ, clear=True):
        yield


@pytest.mark.parametrize(
    ("given", "free", "share"),
    [
        ({}, 19.6, "0.95"),
        ({}, 16.5, "0.8"),
        ({SHARE: "0.5"}, 19.6, "0.5"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, 19.6, None),  # JAX refuses the two together.
    ],
)
def test_jax_gets_the_card_but_for_some_headroom(given, free, share):
    os.environ.update(given)
    machine.set_device_share([(int(free * GIB), 20 * GIB), (79 * GIB, 80 * GIB)])
    assert os.environ.get(SHARE) == share


@pytest.mark.parametrize(
    ("given", "gib", "want"),
    [
        ({}, 33, ("34", "true")),
        ({PREALLOCATE: "false"}, 33, ("68", "false")),
        ({LIMIT: "70", DEFAULT: "70"}, 33, ("34", "true")),
        ({}, 0, (None, None)),
        ({}, 100, (None, None)),
    ],
)
def test_the_pool_is_one_block_of_the_size_needed(monkeypatch, given, gib, want):
    monkeypatch.setattr(machine, "available_ram", lambda: 80 * GIB)
    os.environ.update(given)
    machine.set_pool(cuda.BACKEND.pool().exactly(gib * GIB).settings if gib else {}, cards=1)
    assert (os.environ.get(LIMIT), os.environ.get(PREALLOCATE)) == want


@pytest.mark.parametrize(
    ("given", "is_the_users"),
    [
        ({}, False),
        ({LIMIT: "9"}, True),
        ({LIMIT: "9", DEFAULT: "9"}, False),
        ({LIMIT: "8", DEFAULT: "9"}, True),
    ],
)
def test_a_limit_that_the_import_raised_is_not_the_users(given, is_the_users):
    os.environ.update(given)
    assert machine.has_pool_limit() == is_the_users


@pytest.mark.parametrize("own", [None, "mine"])
def test_compiled_steps_are_kept_and_the_settings_put_back(tmp_path, own):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path)
    values = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": own and str(tmp_path / own),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in values}
    machine._configure_cache(values)
    try:
        with machine.keeping_compiled_steps():
            jax.jit(lambda x: x + 1)(1)
        kept = set(tmp_path.rglob("*-cache"))
        assert jax.config.values.items() >= values.items()
    finally:
        machine._configure_cache(before)
    assert {file.parent for file in kept} == {tmp_path / (own or "offload_opt/compiled")}
