"""Runs the passes that turn an update into a program. Each is a pure function."""

import dataclasses
import functools

from offload_opt._backends.record import Backend
from offload_opt._compiler.ir.program import Program
from offload_opt._compiler.ir.schedule import Schedule
from offload_opt._compiler.ir.update import Update
from offload_opt._compiler.ir.verify import after_a_pass
from offload_opt._compiler.passes import recompute
from offload_opt._compiler.passes.group import group
from offload_opt._compiler.passes.order import order
from offload_opt._compiler.passes.pin import pin
from offload_opt._compiler.passes.place import place
from offload_opt._compiler.passes.rewrite import rewrite


def schedule(update: Update, backend: Backend) -> Schedule:
    rewritten = after_a_pass(rewrite(update, backend))
    if backend.rewrites_steps:
        graph = after_a_pass(recompute.for_reductions(rewritten))
        rewritten = dataclasses.replace(rewritten, graph=graph)
    placed = after_a_pass(place(rewritten, backend))
    return after_a_pass(group(placed, backend, functools.partial(schedule, backend=backend)))


def compile_update(update: Update, backend: Backend) -> Program:
    ordered = after_a_pass(order(schedule(update, backend), backend))
    return pin(ordered, backend)
