"""What one strategy takes of one machine: memory from the compiler, and time from the model."""

import dataclasses
import math

import jax

from offload_opt._backends import gate
from offload_opt._compat import DEVICE_KIND, HOST_KIND
from offload_opt._hardware import rates
from offload_opt._hardware.need import PROCESS_BYTES, Need
from offload_opt._hlo import view
from offload_opt._state import capacity
from offload_opt._tools import audit, signature, timeline, traffic
from offload_opt._tools.explain import compiled_step
from offload_opt._tools.peak import report, roles
from offload_opt._tools.planner.targets import Executable, bytes_refused, is_refusal
from offload_opt._trainer import by_hand, cost, host_need, routes, timing
from offload_opt._trainer.estimate import Estimate
from offload_opt._trainer.machine import Limits, Machine
from offload_opt._trainer.placement import STRATEGIES, Placement
from offload_opt._trainer.routes import Fit, Work
from offload_opt._trainer.step import Step
from offload_opt._trainer.task import Task
from offload_opt._trainer.weights import bytes_in


def of_strategy(task: Task, name: str, machine: Machine) -> Estimate:
    """Of the route that a run would take, which may need more than one compile to find."""
    found: dict[Placement, Estimate] = {}

    def measure(placement: Placement) -> tuple[Placement, Fit]:
        step = Step(task, placement, machine.mesh)
        if step.placement not in found:
            found[step.placement] = _Measuring(name, step, machine).estimate()
        return step.placement, fit_of(found[step.placement], machine.limits)

    with machine.tracing():
        work = Work.of(task, machine.mesh, rewrites_steps=machine.limits.backend.rewrites_steps)
    return found[routes.pick(STRATEGIES[name], work, measure)[0]]


def fit_of(found: Estimate, limits: Limits) -> Fit:
    ram_gap = (found.host_ram or 0) - limits.ram if limits.ram else 0
    peak = found.audit.peak if found.audit else None
    activations = peak.parts[roles.ACTIVATIONS] if peak else None
    return Fit(limits.room, (found.device_peak or 0) - limits.room, ram_gap, activations)


class _Measuring:
    """Each stage refines the last one's estimate, as far as the compiler allows."""

    def __init__(self, name: str, step: Step, machine: Machine) -> None:
        self.name, self.step, self.machine, self.limits = name, step, machine, machine.limits
        self.speeds = timeline.Speeds.of(self.limits.chip, rates.of_chip(self.limits.chip))
        self.arguments = params, state, self.carried, _ = step.arguments()
        held = params, state, self.carried, step.frozen
        self.on_host, self.resident = (bytes_in(held, kind) for kind in (HOST_KIND, DEVICE_KIND))

    def estimate(self) -> Estimate:
        found = self._from_the_arguments()
        if self.resident <= self.limits.room and fit_of(found, self.limits).ram_gap <= 0:
            found = self._compiled(found)
        return self._with_speed(timing.with_earlier_calls(found, self.step.params, self.speeds))

    def _with_speed(self, found: Estimate) -> Estimate:
        task = self.step.task
        sources = found.sources | {"tokens_per_second": "modelled", "share": "modelled"}
        speed = task.tokens / found.step_seconds if task.tokens and found.step_seconds else None
        share = None
        if speed and task.flops_a_token:
            share = speed * task.flops_a_token / (self.limits.devices * self.speeds.flops)
        return dataclasses.replace(found, tokens_per_second=speed, share=share, sources=sources)

    def _from_the_arguments(self) -> Estimate:
        """It is enough to rule out a step whose arguments alone are too large."""
        step, limits = self.step, self.limits
        backend = gate.assuming_pass(limits.backend)
        with self.machine.tracing():
            flops = cost.matmul_flops(jax.make_jaxpr(step.main)(*self.arguments))
            moved = traffic.count(compiled_step(step.main, self.arguments, backend), backend)
        touched = self.resident + sum(map(capacity.shard_bytes, jax.tree.leaves(step.params)))
        in_turn = timing.in_turn(
            self.speeds, moved, flops=flops, device_bytes=2 * touched, devices=limits.devices
        )
        figures = "device_peak", "host_peak", "link_bytes", "step_seconds"
        found = Estimate(
            self.name,
            fits=False,
            device_peak=self.resident,
            host_peak=self.on_host * limits.sharing,
            link_bytes=moved.link // limits.devices,
            sources=dict.fromkeys(figures, "modelled"),
            code=by_hand.code(step),
            changes_numbers=bool(step.placement.state_bits),
            placement=step.placement,
        )
        return self._with_host(_timed(found, in_turn), Need(self.on_host, devices=limits.sharing))

    def _compiled(self, found: Estimate) -> Estimate:
        sharing = self.limits.sharing
        try:
            with self.machine.tracing():
                traced = self.step.jitted().trace(*self.arguments)
            compiled = self.machine.compile(traced)
        except jax.errors.JaxRuntimeError as error:
            if not is_refusal(error):
                raise
            return _from_the_compiler(found, device_peak=bytes_refused(error))
        found = _from_the_compiler(
            dataclasses.replace(found, fits=compiled.device_peak <= self.limits.room),
            device_peak=compiled.device_peak,
            host_peak=compiled.host_peak * sharing,
        )
        need = Need(self.on_host, max(compiled.host_peak - self.on_host, 0), devices=sharing)
        try:
            module = compiled.module()
        except ValueError:  # XLA cannot parse all that it dumps. The rest stays modelled.
            return self._with_host(found, need)
        found = _from_the_compiler(found, link_bytes=module.link_bytes())
        if not (module.is_for_gpu and isinstance(compiled, Executable)):
            return self._with_host(self._audited(found, module, None), need)

        replayed = timeline.replay(module, self.speeds)
        found = self._audited(_timed(found, replayed), module, replayed)
        found = self._with_host(found, compiled.host_need(sharing))
        # Summed micro-batches each bring host work of their own, so more of them hide nothing.
        if found.fits and found.placement.offloads and found.placement.summed == 1:
            scale = timing.smallest_scale(module, self.speeds, replayed)
            return dataclasses.replace(found, hiding_scale=scale)
        return found

    def _audited(
        self, found: Estimate, module: view.Module, replayed: timeline.Timeline | None
    ) -> Estimate:
        params, state, carried, given = self.arguments
        is_waiting = found.placement.update_first
        waiting = ("gradients", roles.GRADIENTS) if is_waiting else ("total", roles.STATE)
        arguments = [
            *signature.declared("params", roles.WEIGHTS, params),
            *signature.declared("state", roles.STATE, state),
            *signature.declared(*waiting, carried),
            *signature.declared("model", roles.INPUTS, given.rest),
            *signature.declared("frozen", roles.WEIGHTS, given.frozen),
            *signature.declared("batch", roles.INPUTS, given.batch),
        ]
        peak = report.of(module, found.device_peak or 0, arguments) if module.is_for_gpu else None
        audited = audit.of_module(module, audit.state_findings(arguments), replayed, peak)
        return dataclasses.replace(found, audit=audited)

    def _with_host(self, found: Estimate, need: Need) -> Estimate:
        """Adds the RAM that it takes, under the settings that it also adds."""
        backend = self.limits.backend
        need = host_need.itemized(self.step, need, self.carried, backend)
        pool = backend.pool() if need.arrays else None
        pool = pool and pool.exactly(need.arrays)
        settings, ram = dict(pool.settings) if pool else {}, need.ram(pool) + PROCESS_BYTES
        variable, usual = backend.memory_share
        share = 1.02 * (found.device_peak or 0) / self.limits.chip.memory
        if variable and share > usual:
            settings[variable] = f"{min(math.ceil(100 * share) / 100, 0.99):.2f}"
        fits = found.fits and ram <= (self.limits.ram or math.inf)
        return dataclasses.replace(found, fits=fits, host_ram=ram, settings=settings, _need=need)


def _from_the_compiler(found: Estimate, **figures: int | None) -> Estimate:
    sources = found.sources | dict.fromkeys(figures, "compiler")
    return dataclasses.replace(found, sources=sources, **figures)


def _timed(found: Estimate, modelled: timeline.Timeline) -> Estimate:
    return dataclasses.replace(
        found,
        step_seconds=modelled.seconds,
        added_seconds=modelled.added_seconds,
        busiest=modelled.busiest,
    )
