"""What the command sets for its process, so that nobody has to export a variable first.

JAX reads the allocator's and the pinned pool's variables once, when its backend starts. So nothing
may ask JAX for a device before these functions have run. Whatever the user has set is left alone.
"""

import contextlib
import ctypes
import math
import os
import pathlib
from collections.abc import Iterator, Mapping

import jax
from jax.experimental.compilation_cache import compilation_cache

from offload_opt.hardware import available_ram, has_backend_started
from offload_opt.llm import processes

GIB = 2**30
HEADROOM = GIB
"""Of each card, for the driver, cuDNN and compiled kernels, which JAX's allocator does not hold."""
_SHARE, _OTHER_NAME = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
_LIMIT, _DEFAULT_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "OFFLOAD_OPT_DEFAULT_LIMIT_GB"
_PREALLOCATE = "OFFLOAD_OPT_PREALLOCATE", "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"
_CACHE_BYTES = 4 * GIB


def cards_to_come() -> list[tuple[int, int]]:
    """The free and total bytes of each NVIDIA card, if JAX is yet to start on them."""
    platforms = jax.config.values["jax_platforms"] or "cuda"
    if has_backend_started() or not {"cuda", "gpu"}.intersection(platforms.split(",")):
        return []
    try:
        return _cards(ctypes.CDLL("libcuda.so.1"))
    except (AttributeError, OSError):  # No driver, or no card. JAX will say so if it matters.
        return []


def _cards(driver: ctypes.CDLL) -> list[tuple[int, int]]:
    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise OSError(f"{name} returned {status}")

    count, device, context = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    free, total, found = ctypes.c_size_t(), ctypes.c_size_t(), []
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    for number in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), number)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        try:
            call("cuCtxSetCurrent", context)
            call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        finally:
            driver.cuCtxSetCurrent(None)
            driver.cuDevicePrimaryCtxRelease_v2(device)
        found.append((free.value, total.value))
    return found


def set_device_share(cards: list[tuple[int, int]]) -> None:
    """Unasked, older JAX takes only 75% of a card, and newer JAX counts on all of it."""
    if os.environ.get(_SHARE) or os.environ.get(_OTHER_NAME):
        return
    # `free` is without the driver's part already, and without a display's or another program's.
    share = min(min(total - HEADROOM, free - HEADROOM // 2) / total for free, total in cards)
    if share > 0:
        os.environ[_SHARE] = f"{math.floor(1000 * share) / 1000}"


def has_pool_limit() -> bool:
    """Whether the user has sized the pinned pool. A limit that offload_opt chose is not theirs."""
    return os.environ.get(_LIMIT, "") not in ("", os.environ.get(_DEFAULT_LIMIT))


def set_pool(wanted: Mapping[str, str], cards: int) -> None:
    """One block of just the size needed. Left to grow, the pool can take twice that, or run out.

    `wanted` are the `settings` of a plan's row.
    """
    limit = int(wanted.get(_LIMIT, 0))
    if not limit or cards * limit * GIB > available_ram():
        return  # Too large a state is refused when it is made, with what would shrink it.
    for name in _PREALLOCATE:
        os.environ.setdefault(name, wanted[name])
    grows = not any(os.environ[name].lower() in ("1", "true") for name in _PREALLOCATE)
    os.environ[_LIMIT] = os.environ[_DEFAULT_LIMIT] = str(2 * limit if grows else limit)


@contextlib.contextmanager
def keeping_compiled_steps() -> Iterator[None]:
    """Turns on JAX's persistent cache, in the user's cache folder, until the block ends.

    Not with several processes: only the first writes to it, and they can then hang in a collective
    when one has loaded a program that another has compiled.
    """
    before = dict(jax.config.values)
    is_ours = before["jax_compilation_cache_dir"] is None and not processes.are_several()
    if not (is_ours and before["jax_enable_compilation_cache"] and (folder := _cache_folder())):
        yield
        return
    ours: dict[str, object] = {"jax_compilation_cache_dir": str(folder)}
    if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
        ours["jax_compilation_cache_max_size"] = _CACHE_BYTES
    _configure_cache(ours)
    try:
        yield
    finally:
        _configure_cache({name: before[name] for name in ours})


def _configure_cache(values: dict[str, object]) -> None:
    for name, value in values.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX decides on its first compile whether it has a cache.


def _cache_folder() -> pathlib.Path | None:
    """None where there is no home to write to, which only costs a compile."""
    try:
        home = os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache"
        folder = pathlib.Path(home, "offload_opt", "compiled").absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # What is in it gets executed.
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None
