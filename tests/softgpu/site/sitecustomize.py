"""Loads the emulated libraries before JAX can load NVIDIA's, here and in child processes."""

import ctypes
import glob
import importlib.abc
import importlib.machinery
import os
import sys


class _CardIsPresent(importlib.abc.MetaPathFinder):
    """JAX looks for a device file before it tries CUDA."""

    def find_spec(self, name, path, target=None):
        if name != "jax._src.hardware_utils":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            module.has_visible_nvidia_gpu = lambda: True

        spec.loader.exec_module = execute_and_patch
        return spec


if "cuda" in os.environ.get("JAX_PLATFORMS", "cuda"):
    for library in glob.glob(os.environ["SOFTGPU_LIBRARIES"] + "/lib*.so.*"):
        ctypes.CDLL(library)
    sys.meta_path.insert(0, _CardIsPresent())
