"""Runs the passes that turn an update into a program."""

import functools

from offload_opt._backends.record import Backend
from offload_opt._compiler.group import group
from offload_opt._compiler.order import order
from offload_opt._compiler.place import place
from offload_opt._compiler.program import Program
from offload_opt._compiler.rewrite import rewrite
from offload_opt._compiler.schedule import Schedule
from offload_opt._compiler.update import Update


def schedule(update: Update, backend: Backend) -> Schedule:
    return group(
        place(rewrite(update, backend), backend),
        backend,
        functools.partial(schedule, backend=backend),
    )


def compile_update(update: Update, backend: Backend) -> Program:
    return order(schedule(update, backend), backend)
