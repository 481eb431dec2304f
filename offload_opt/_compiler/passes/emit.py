"""Stages a program into the caller's trace. It decides nothing."""

import functools
from collections.abc import Sequence

import jax

from offload_opt._backends import hints
from offload_opt._compat import DEVICE, HOST, Array
from offload_opt._compiler.ir import program as steps
from offload_opt._compiler.ir.program import Program, Slot
from offload_opt._compiler.passes import host_call, piece_loop
from offload_opt._compiler.tracing import control_flow, replay


def emit(program: Program, args: Sequence[Array]) -> list[Array]:
    known = dict(zip(program.inputs, args, strict=True))

    def read(slots: Sequence[Slot]) -> list[Array]:
        return [known.get(slot, slot.value.constant) for slot in slots]  # pyright: ignore

    for step in program.steps:
        known.update(zip(step.outputs, _stage(step, read(step.inputs)), strict=True))
    return read(program.outputs)


def _stage(step: steps.Step, xs: list[Array]) -> Sequence[Array]:
    count = len(step.outputs)
    match step:
        case steps.Compute():
            return replay.run_node(step.node, xs, host=False)
        case steps.Apply():
            return [step.fn(*xs)]
        case steps.Fetch():
            return [jax.device_put(xs[0], DEVICE)]
        case steps.Store():
            return [jax.device_put(xs[0], HOST)]
        case steps.Wait(holds="readers"):
            return hints.after(xs[:count], xs[count:])
        case steps.Wait(holds="maker"):
            return [hints.made_after(xs[0], xs[1:])]
        case steps.Wait(holds="merging"):
            return [hints.apart_from(xs[0], xs[1:])]
        case steps.Overwrite():
            return hints.overwrite(xs[:count], xs[count:], offered=step.offered)
        case steps.HostCall():
            return host_call.run(step, xs)
        case steps.PieceLoop():
            with jax.named_scope("offload_pieces"):
                return piece_loop.run(step, xs)
        case steps.Repeat():
            with jax.named_scope("offload_pieces"):
                return _repeat(step, xs)
        case steps.Nested():
            with replay.context(step.node):
                return _stage_nested(step, xs)
    raise TypeError(f"{step.label} is not a step.")


def _repeat(step: steps.Repeat, xs: list[Array]) -> list[Array]:
    def turn(carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        index, current = carry[0], dict(zip(step.replaced, carry[1], strict=True))
        return index + 1, emit(
            step.bodies[0], [index, *(current.get(at, x) for at, x in enumerate(xs))]
        )

    start = control_flow.counter(step.turns), [xs[at] for at in step.replaced]
    return jax.lax.while_loop(lambda carry: carry[0] < step.turns, turn, start)[1]


def _stage_nested(step: steps.Nested, xs: list[Array]) -> list[Array]:
    if step.node.update:
        return emit(step.bodies[0], xs)
    own = len(xs) - step.shared

    def run(body: Program, args: Sequence[Array]) -> list[Array]:
        return emit(body, [*args, *xs[own:]])

    return control_flow.run(step.node, [functools.partial(run, x) for x in step.bodies], xs[:own])
