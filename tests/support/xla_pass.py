"""What the tests of the XLA pass share."""

import os
import re
import unittest.mock

import pytest
from jaxlib import _hlo

from offload_opt import _compat
from offload_opt._hlo import editing, hook, view

needs_pass = pytest.mark.skipif(not _compat.SUPPORTS_XLA_PASS, reason="off on this JAX")


def pass_turned(setting):
    return unittest.mock.patch.dict(os.environ, {hook.VARIABLE: setting})


def parse(text, header=""):
    """A scheduled module, from the text of its computations. They run in the order written."""
    return view.Module.parse(f"HloModule m, is_scheduled=true{header}\n{text}")


def order_of(module, name):
    """The names of one computation's instructions, in the order that they run."""
    (computation,) = (c for c in module.computations if c.name == name)
    return [i.name for i in computation.schedule]


def array_loops(text, shape):
    """The lines of a module's entry that run a loop or a copy over arrays of this shape."""
    entry = text[text.index("\nENTRY") :]
    made = re.escape(f"[{','.join(map(str, shape))}]")
    return re.findall(rf"^.* = \(?\w+{made}[^=]* (?:fusion|copy)\(.*$", entry, re.MULTILINE)


def named(module, name):
    """The one instruction of this name, in any computation."""
    (found,) = (i for i in module.instructions() if i.name == name)
    return found


def aliases(start):
    """For each result of a host call that overwrites an operand, that operand's position."""
    return {x.result[1]: x.operand for x in start.aliases}


def as_text(module):
    """Has XLA read an edited module, which fails if an operand or the schedule is out of order."""
    return _hlo.HloModule.from_serialized_hlo_module_proto(editing.serialize(module)).to_string()
