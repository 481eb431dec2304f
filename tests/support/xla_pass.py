"""What the tests of the XLA pass share."""

import os
import re
import unittest.mock

import pytest

from offload_opt import _compat
from offload_opt._backends.xla_pass import hook

needs_pass = pytest.mark.skipif(not _compat.SUPPORTS_XLA_PASS, reason="off on this JAX")


def pass_turned(setting):
    return unittest.mock.patch.dict(os.environ, {hook.VARIABLE: setting})


def array_loops(text, shape):
    """The lines of a module's entry that run a loop or a copy over arrays of this shape."""
    entry = text[text.index("\nENTRY") :]
    made = re.escape(f"[{','.join(map(str, shape))}]")
    return re.findall(rf"^.* = \(?\w+{made}[^=]* (?:fusion|copy)\(.*$", entry, re.MULTILINE)
