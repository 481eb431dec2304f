"""Device and host peaks of the reference workload, from the real compilers. Nothing is executed."""

import argparse
from typing import Any

import jax

from offload_opt._hardware import chips
from offload_opt._tools.planner import child, targets
from tests.support.compiling import retiled_bytes
from tests.tables import reference

WORKLOADS: dict[str, tuple[dict[str, Any], list[str]]] = {
    "separate": ({}, ["optax", "guide streaming", "one region", "apply", "update", "stream"]),
    "clipped": ({"clip": True}, ["apply"]),
    "deep": ({"layers": 32, "width": 3072}, ["apply"]),
    "stacked": ({"stacked": True}, ["apply"]),
    "fsdp": ({"devices": 4, "stacked": True, "clip": True}, ["apply"]),
    "bfloat16": ({"dtype": "bfloat16"}, ["masters"]),
}


def measure(target: str, row: str, options: dict[str, Any]) -> tuple[int | None, str]:
    try:
        compiled = reference.compile_row(target, row, **options)
    except jax.errors.JaxRuntimeError as error:
        if not targets.is_refusal(error):
            raise
        return None, f"refused; needs {(targets.bytes_refused(error) or 0) / 2**20:,.0f} MiB"
    text = (
        f"device {compiled.device_peak / 2**20:6,.0f} MiB  host "
        f"{compiled.host_peak / 2**20:6,.0f} MiB"
    )
    if compiled.host_arguments:
        module = compiled.module()
        calls = module.host_calls()
        text += (
            f" ({compiled.host_peak / compiled.host_arguments:.2f} x state)  link "
            f"{module.link_bytes() / 2**20:6,.0f} MiB  {len(calls)} host calls; "
            f"{retiled_bytes(module) / 2**20:,.0f} MiB re-tiled"
        )
    return compiled.device_peak, text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", default=["v5e", "H100"])
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    args = parser.parse_args()
    print(f"Compiled only, JAX {jax.__version__}.")
    for target in args.targets:
        if not targets.has_compiler(platform := chips.find(target).platform):
            print(f"{target}: install the '{platform}' extra.")
            continue
        for workload in args.workloads:
            options, rows = WORKLOADS[workload]
            floor = None
            for row in ("floor", *rows):
                peak, text = child.run(measure, target, row, options, timeout=600)
                floor = peak if row == "floor" else floor
                ratio = f"{peak / floor:.2f} x floor" if peak and floor else ""
                print(f"{target:5}{workload:9}{row:16}{ratio:14}{text}", flush=True)


if __name__ == "__main__":
    main()
