"""Times every contender on this machine's TPU, GPU or CPU. Writes JSON, a table and a plot."""

import argparse
import importlib.util
import itertools
import json
import pathlib
import sys
import time
from typing import Any

import jax

from benchmarks import steps, timing
from offload_opt import _compat
from offload_opt._machine import measure
from offload_opt._units import format_bytes, format_table

# Two models as (layers, width), the short and the long step as (batch, length), and rounds.
PRESETS = {
    "smoke": ([(1, 128)], [(1, 8)], 1),
    "cpu": ([(2, 256), (3, 768)], [(1, 32), (1, 512)], 5),
    "quick": ([(2, 1280), (4, 3072)], [(4, 128), (8, 2048)], 3),
    "full": ([(8, 1024), (12, 1536), (16, 2304)], [(4, 128), (16, 2048)], 9),
}
_QUICK_SECONDS = 450


def table(rows: list[dict[str, Any]]) -> str:
    plain = {
        (r["workload"], r["parameters"]): r["seconds"] for r in rows if r["contender"] == "optax"
    }
    lines: list[tuple[str, ...]] = [
        (
            "workload",
            "parameters",
            "contender",
            "ms (range)",
            "x optax",
            "device",
            "host",
            "compile s",
        )
    ]
    for row in rows:
        mine, base = row["seconds"], plain[row["workload"], row["parameters"]]
        sizes = (
            format_bytes(row[k]) if row.get(k) is not None else "-"
            for k in ("device_peak", "host_peak")
        )
        timed = str(timing.Timing(**mine)) if mine else row["error"][:40]
        ratio = f"{mine['median'] / base['median']:.2f}" if mine and base else "-"
        compiled = f"{row['compile_seconds']:.1f}" if "compile_seconds" in row else "-"
        lines.append(
            (
                row["workload"],
                f"{row['parameters']:,}",
                row["contender"],
                timed,
                ratio,
                *sizes,
                compiled,
            )
        )
    return format_table(lines)


def plot(report: dict[str, Any], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in report["results"] if row["seconds"]]
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    figure = Figure(figsize=(11, 3 * ((len(workloads) + 1) // 2) + 1), layout="constrained")
    for number, workload in enumerate(workloads, 1):
        axes = figure.add_subplot(
            (len(workloads) + 1) // 2,
            2,
            number,
            title=workload,
            xlabel="parameters",
            ylabel="seconds",
            xscale="log",
            yscale="log",
        )
        for name in dict.fromkeys(row["contender"] for row in rows if row["workload"] == workload):
            points = [
                row for row in rows if (row["workload"], row["contender"]) == (workload, name)
            ]
            low, median, high = (
                [p["seconds"][k] for p in points] for k in ("low", "median", "high")
            )
            sizes = [p["parameters"] for p in points]
            (line,) = axes.plot(sizes, median, marker="o", label=name)
            axes.vlines(sizes, low, high, color=line.get_color())
        ticks = sorted({row["parameters"] for row in rows})
        axes.set_xticks(ticks, [f"{size / 1e6:,.1f}M" for size in ticks])
        axes.set_xticks([], minor=True)
    figure.axes[0].legend(fontsize="small")
    figure.suptitle(f"Executed on {report['machine']['device']}, JAX {jax.__version__}")
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--preset",
        choices=list(PRESETS),
        help="default: cpu on a CPU, otherwise quick, which skips cases to end in eight minutes",
    )
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("runs/bench"))
    args = parser.parse_args(argv)
    _compat.avoid_absent_accelerators(cpu_only=False)
    preset = args.preset or ("cpu" if jax.default_backend() == "cpu" else "quick")
    sizes, lengths, rounds = PRESETS[preset]
    began, elements = time.monotonic(), 2**20 if preset == "smoke" else 2**26
    limits = {
        "link_gb_s": measure.link_rate(elements),
        "host_memory_gb_s": measure.memory_rate(elements),
    }
    report = {
        "machine": timing.machine(),
        "preset": preset,
        "limits": limits,
        "results": [],
        "skipped": [],
    }
    args.out.mkdir(parents=True, exist_ok=True)
    longest = 0.0
    for clip, size, length in itertools.product((False, True), sizes, [(1, 0), *lengths]):
        case = steps.Case(*size, *length, clip)
        name = f"{case.workload}, {case.model.size:,} parameters"
        now = time.monotonic()
        if preset == "quick" and now - began + 1.5 * longest > _QUICK_SECONDS:
            report["skipped"].append(name)
        else:
            print(name, file=sys.stderr)
            report["results"] += steps.run(case, rounds)
            longest = max(longest, time.monotonic() - now)
        (args.out / "results.json").write_text(json.dumps(report, indent=2))
    heading = (
        f"Executed on {report['machine']}\nLink {limits['link_gb_s']:.1f} GB/s, host memory "
        f"{limits['host_memory_gb_s']:.1f} GB/s."
    )
    text = "\n".join(
        [heading, table(report["results"]), *(f"Out of time: {name}" for name in report["skipped"])]
    )
    (args.out / "results.txt").write_text(text + "\n")
    print(text)
    if importlib.util.find_spec("matplotlib"):
        plot(report, args.out / "results.png")
    else:
        print("Install matplotlib for the plot.", file=sys.stderr)


if __name__ == "__main__":
    main()
