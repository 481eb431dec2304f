"""Runs the passes that turn an update into a program. Each is a pure function."""

import functools

from offload_opt._backends.record import Backend
from offload_opt._compiler.ir import Update
from offload_opt._compiler.ir.program import Program
from offload_opt._compiler.ir.schedule import Schedule
from offload_opt._compiler.passes.group import group
from offload_opt._compiler.passes.order import order
from offload_opt._compiler.passes.pin import pin
from offload_opt._compiler.passes.place import place
from offload_opt._compiler.passes.rewrite import rewrite


def schedule(update: Update, backend: Backend) -> Schedule:
    placed = place(rewrite(update, backend), backend)
    return group(placed, backend, functools.partial(schedule, backend=backend))


def compile_update(update: Update, backend: Backend) -> Program:
    program = order(schedule(update, backend), backend)
    return pin(program, backend)
