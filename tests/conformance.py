"""A pytest plugin that runs optax's own tests on offloaded optimizers: `make conformance`."""

import functools
import inspect
import os
import types

import pytest

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", JAX_NUM_CPU_DEVICES="8")


def _offloading(factory):
    @functools.wraps(factory)
    def wrapped(*args, **kwargs):
        import offload_opt

        return offload_opt.offload(factory(*args, **kwargs), min_size=0)

    return wrapped


class Proxy:
    """A module whose optimizer factories all return offloaded optimizers."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        value = getattr(self._module, name)
        returns = inspect.signature(value).return_annotation if inspect.isfunction(value) else ""
        return _offloading(value) if "GradientTransformation" in str(returns) else value


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, help="run one case in this many")


def pytest_configure():
    import jax

    jax.config.update("jax_disable_most_optimizations", True)


def pytest_collection_modifyitems(config, items):
    for module in {item.module for item in items}:
        for name in ("alias", "contrib", "optax"):
            if isinstance(getattr(module, name, None), types.ModuleType):
                setattr(module, name, Proxy(getattr(module, name)))
    items[:] = items[:: config.getoption("--every")]


@pytest.fixture(autouse=True)
def _free_compiled_programs():
    yield
    import jax

    jax.clear_caches()
