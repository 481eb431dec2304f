"""Chooses the backend before JAX loads: eight CPU devices, unless --accelerator is given."""

import collections
import concurrent.futures
import multiprocessing
import os
import unittest.mock

import pytest

from tests import rotation


def pytest_addoption(parser):
    parser.addoption("--accelerator", action="store_true", help="run on this machine's GPU or TPU")
    parser.addoption("--exhaustive", action="store_true", help="include the longest sweeps")


def pytest_configure(config):
    if not config.getoption("--accelerator"):
        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", JAX_NUM_CPU_DEVICES="8")
    os.environ.pop("OFFLOAD_OPT_RATES", None)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # Or `finetune` would write to the real home.
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

    import jax

    from tests.support import verifying

    verifying.between_passes()
    if not config.getoption("--accelerator"):
        jax.config.update("jax_disable_most_optimizations", True)  # Halves LLVM's time.
    elif jax.default_backend() == "cpu":
        raise pytest.UsageError("--accelerator needs a GPU or TPU, and JAX found only the CPU.")
    else:
        jax.config.update("jax_default_matmul_precision", "highest")


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--exhaustive"):
        terminalreporter.line(f"Sampled tests took the cases of SAMPLE_TURN={rotation.turn()}.")


def left_out_of_the_sample(items):
    rare = {item for item in items if item.get_closest_marker("exhaustive")}
    cases, turn = collections.defaultdict(list), rotation.turn()
    for item in items:
        if item not in rare and (mark := item.get_closest_marker("sampled")):
            cases[item.nodeid.partition("[")[0], mark.args[0]].append(item)
    for (_, every), of_a_test in cases.items():
        rare |= set(of_a_test) - set(rotation.sample(of_a_test, every, turn))
    return rare


def pytest_collection_modifyitems(config, items):
    rare = left_out_of_the_sample(items)

    def wanted(item):
        if item in rare and not config.getoption("--exhaustive"):
            return False
        if item.get_closest_marker("emulated"):  # tests/softgpu/run sets the variable.
            return config.getoption("--accelerator") and "SOFTGPU_LIBRARIES" in os.environ
        if config.getoption("--accelerator"):
            return item.get_closest_marker("accelerator") and not item.get_closest_marker(
                "compiler"
            )
        return True

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_runtest_setup(item):
    from tests.support import require_compiler

    for mark in item.iter_markers("compiler"):
        for platform in mark.args:
            require_compiler(platform)


class Compiler:
    """Runs functions in one long-lived child that has the real compilers, and may abort."""

    def __init__(self):
        self.pool = None

    def __call__(self, fn, target, *args, **kwargs):
        from offload_opt._hardware import chips
        from offload_opt._tools.planner import targets
        from tests.support import require_compiler

        require_compiler(chips.find(target).platform)
        with unittest.mock.patch.dict(os.environ, targets.ENVIRONMENT):
            context = multiprocessing.get_context("spawn")
            self.pool = self.pool or concurrent.futures.ProcessPoolExecutor(1, context)
            future = self.pool.submit(fn, target, *args, **kwargs)
        try:
            return future.result()
        except concurrent.futures.BrokenExecutor:
            self.pool = None
            pytest.fail(f"the compiler for {target} aborted")


@pytest.fixture(scope="module")
def compiler():
    instance = Compiler()
    yield instance
    if instance.pool:
        instance.pool.shutdown()


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Thousands of live CPU executables exhaust a process's memory mappings."""
    yield
    import jax

    jax.clear_caches()
