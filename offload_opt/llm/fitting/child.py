"""Calls a function in a fresh Python process, whose JAX starts and ends by itself.

`multiprocessing` will not do: a fork is unsafe under JAX, and its other methods run the caller's
script again, which breaks a notebook or a script that has no `__main__` guard.
"""

import contextlib
import io
import pathlib
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import BinaryIO, TypeVar

import jax

from offload_opt.llm.console import InputError, say

_MAIN = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from offload_opt.llm.fitting import child
child.serve(sys.stdin.buffer, sys.argv[1])
"""
_Result = TypeVar("_Result")


def call(fn: Callable[..., _Result], *args: object) -> _Result:
    """`fn(*args)` under this process's `jax.config`. What it prints and refuses comes back too."""
    request = pickle.dumps(sys.path) + pickle.dumps((dict(jax.config.values), fn, args))
    with tempfile.TemporaryDirectory(prefix="offload-opt-") as folder:
        reply = pathlib.Path(folder, "reply")
        command = [sys.executable, "-P", "-c", _MAIN, reply]
        done = subprocess.run(command, input=request, capture_output=True, check=False)
        if not reply.exists():
            last_lines = done.stderr.decode(errors="replace").splitlines()[-5:]
            status = f"The process that compiles the step stopped with status {done.returncode}."
            raise RuntimeError("\n".join([status, *last_lines]))
        result, printed = pickle.loads(reply.read_bytes())
    if printed:
        say(printed.rstrip())
    if isinstance(result, InputError):
        raise result
    return result


def serve(request: BinaryIO, reply: str) -> None:
    config, fn, args = pickle.load(request)
    for name, value in jax.config.values.items():
        if config.get(name, value) != value:
            jax.config.update(name, config[name])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            result = fn(*args)
        except InputError as error:
            result = error
    pathlib.Path(reply).write_bytes(pickle.dumps((result, printed.getvalue())))
