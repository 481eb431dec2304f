"""The emulated driver's running totals, for a process that `run` has started."""

import ctypes


def read(name: str) -> int:
    """The total so far, over all devices. README.md lists the names; any other reads as zero."""
    counter = ctypes.CDLL("libcuda.so.1").softgpu_counter
    counter.restype = ctypes.c_long
    return counter(name.encode())
