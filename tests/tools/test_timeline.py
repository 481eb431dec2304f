"""The timeline, on schedules small enough to work out by hand.

An array is 1,000 floats, 4,000 bytes. It takes 1 s over the link and 0.5 s through the host's CPU.
A matmul takes 2 s, and device memory takes no time.
"""

import dataclasses
import json
import math

import pytest

from offload_opt._hlo import cost, view
from offload_opt._tools import timeline
from offload_opt._tools.audit import Audit
from offload_opt._trainer import timing

SPEEDS = timeline.Speeds(flops=2000, device_bytes=math.inf, link_bytes=4000, host_bytes=8000)
SLOW = SPEEDS.with_slower_device(2)
"""As fast in bfloat16 as `SPEEDS` is in float32."""
D, H = "f32[1000]{0}", "f32[1000]{0:S(5)}"
MATMUL = "dot{0} = f32[] dot(g, g), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}"


def line(word):
    """[ and ] start and end a host call, < a fetch, > a store, and ) either. m is a matmul.

    k starts a kernel that reads the host, d a slice's DMA, and | ends either.
    w is a kernel that writes to the host.
    """
    kind, n = word[0], word[1:]
    return {
        "m": MATMUL.format(n),
        "[": f"start{n} = (({D}, {H}), ({D}, {H}), u32[]) call-start(g, state), "
        f'async_execution_thread="host", to_apply=code{n}',
        "]": f"end{n} = ({D}, {H}) call-done(start{n})",
        "<": f"start{n} = ({D}, {H}, u32[]) copy-start(state)",
        ">": f"start{n} = ({H}, {D}, u32[]) copy-start(g)",
        ")": f"end{n} = {D} copy-done(start{n})",
        "}": f"end{n} = {H} copy-done(start{n})",
        "k": f"start{n} = (({H}), {D}, u32[]) fusion-start(state), kind=kLoop, calls=code{n}",
        "d": f"start{n} = (({H}), {D}, u32[]) fusion-start(state), kind=kLoop, calls=code{n}",
        "|": f"end{n} = {D} fusion-done(start{n})",
        "w": f"write{n} = {H} fusion(g), kind=kLoop, calls=code{n}",
    }[kind]


def callee(word):
    read = (
        f"a = {H} parameter(0)\n at = s32[] constant(0)\n"
        f"ROOT b = {D} dynamic-slice(a, at), dynamic_slice_sizes={{1000}}"
    )
    body = {
        "[": f"a = {D} parameter(0)\n b = {D} parameter(1)\n c = {D} add(a, b)\n"
        f"d = {D} negate(c)\n ROOT t = ({D}, {D}) tuple(d, c)",
        "k": read,
        "d": read + ', backend_config={"dynamic_slice_config":{"loop_index":"0"}}',
        "w": f"a = {D} parameter(0)\n ROOT b = {H} negate(a)",
    }.get(word[0])
    thread = ', execution_thread="host"' if word[0] == "[" else ""
    return f"code{word[1:]} {{\n{body}\n}}{thread}\n" if body else ""


def module_of(words, turns=1):
    code = map(callee, words.split())
    pair, steps = f"({D}, {H})", "\n".join(map(line, words.split()))
    text = f"""HloModule step, is_scheduled=true
    {"".join(code)}
    body {{
      p = {pair} parameter(0)
      g = {D} get-tuple-element(p), index=0
      state = {H} get-tuple-element(p), index=1
      {steps}
      ROOT r = {pair} tuple(g, state)
    }}
    more {{
      p = {pair} parameter(0)
      ROOT yes = pred[] constant(true)
    }}
    ENTRY main {{
      p = {pair} parameter(0)
      ROOT w = {pair} while(p), body=body, condition=more,
        backend_config={{"known_trip_count":{{"n":"{turns}"}}}}
    }}"""
    return view.Module.parse(text)


def replay(words, turns=1):
    return timeline.replay(module_of(words, turns), SPEEDS)


# A call sends one array, passes five through the CPU with its result's buffer, and returns one.
@pytest.mark.parametrize(
    ("schedule", "seconds", "added", "busiest"),
    [
        ("m1 m2", 4, 0, "device"),
        ("[1 ]1", 1 + 2.5 + 1, 4.5, "host CPU"),
        ("[1 ]1 m2 m3", 4.5 + 4, 4.5, "device"),
        ("[1 m2 m3 ]1", 4.5, 0.5, "device"),
        ("[1 m2 m3 m4 ]1", 6, 0, "device"),
        ("[1 ]1 [2 ]2", 9, 9, "host CPU"),
        ("[1 [2 ]1 ]2", 1 + 2.5 + 2.5 + 1, 7, "host CPU"),
        ("<1 <2 )1 )2", 2, 2, "link to device"),
        ("<1 )1 >2 }2 >3 }3", 3, 3, "link to host"),
        ("<1 >2 >3 )1 }2 }3", 2, 2, "link to host"),
        ("[1 <2 )2 m3 ]1", 4.5, 2.5, "host CPU"),  # The fetch does not wait for the call's result.
        ("[1 m2 m3 <4 )4 ]1", 4.5 + 1, 1.5, "device"),  # Here that result has the link first.
    ],
)
def test_small_schedules(schedule, seconds, added, busiest):
    found = replay(schedule)
    assert (found.seconds, found.added_seconds, found.busiest) == (seconds, added, busiest)


@pytest.mark.parametrize("turns", [3, 10**6])
def test_a_loop_repeats_its_turn(turns):
    found = replay("[1 m2 ]1", turns)
    assert (found.seconds, found.busy["host CPU"]) == (4.5 * turns, 2.5 * turns)


@pytest.mark.parametrize("turns", [1, 10**6])
@pytest.mark.parametrize(
    ("schedule", "seconds", "device", "link"),
    [
        ("d1 m2 |1", 2, 2, "link to device"),  # DMA hides behind the matmul.
        ("k1 m2 |1", 3, 3, "link to device"),
        ("w1 m2", 3, 3, "link to host"),
        (">1 k2 |2 m3 }1", 3, 3, "link to device"),
    ],
)
def test_a_kernel_that_crosses_the_link_holds_the_device(schedule, seconds, device, link, turns):
    found = replay(schedule, turns)
    assert (found.seconds, found.busy["device"]) == (seconds * turns, device * turns)
    assert (found.busy[link], found.added_seconds) == (turns, (seconds - 2) * turns)


# Two sequences, four heads of width 10, and 50 queries and keys: a whole matmul takes 400 s.
@pytest.mark.parametrize(
    ("target", "mask", "window", "seconds"),
    [
        ("Softmax", "NO_MASK", 0, 2 * 400),
        ("SoftmaxBackward", "NO_MASK", 0, 5 * 400),
        ("ScaleBiasSoftmax", "CAUSAL", 0, 2 * 200),
        ("SoftmaxDropoutBackward", "PADDING_CAUSAL", 10, 5 * 72),
    ],
)
def test_cudnns_attention_is_matmul_work(target, mask, window, seconds):
    config = {
        "intermediate_tensor_shape": {"dimensions": ["2", "4", "50", "50"]},
        "mask_type": mask,
        "sliding_window_length": window,
    }
    module = view.Module.parse(f"""HloModule step, is_scheduled=true
    ENTRY main {{
      q = bf16[2,50,4,10] parameter(0)
      kv = bf16[2,50,1,10] parameter(1)
      ROOT out = (bf16[2,4,50,10], u8[0]) custom-call(q, kv, kv),
        custom_call_target="__cudnn$fmha{target}",
        backend_config={json.dumps({"cudnn_fmha_backend_config": config})}
    }}""")
    assert module.entry.root.is_matmul
    assert timeline.replay(module, SLOW).busy["device"] == pytest.approx(seconds / 0.7)


def kernel_seconds(kernel, given="bf16", **speeds):
    """`a` and `b` are 10 x 10, so their product takes 2 s, and moves 600 bytes in bfloat16."""
    dimensions = {"lhs_contracting_dimensions": ["1"], "rhs_contracting_dimensions": ["0"]}
    config = json.dumps({"gemm_backend_config": {"dot_dimension_numbers": dimensions}})
    module = view.Module.parse(f"""HloModule step, is_scheduled=true
    ENTRY main {{
      a = {given}[10,10] parameter(0)
      b = {given}[10,10] parameter(1)
      ROOT c = (bf16[10,10], s8[9000]) custom-call(a, b), {kernel}, backend_config={config}
    }}""")
    return timeline.replay(module, dataclasses.replace(SLOW, **speeds)).seconds


CUBLAS = 'custom_call_target="__cublas$lt$matmul"'


@pytest.mark.parametrize(
    ("kernel", "given", "speeds", "seconds"),
    [
        (CUBLAS, "bf16", {"device_bytes": 600}, 2),
        (CUBLAS, "bf16", {"device_bytes": 200}, 3),
        (CUBLAS, "bf16", {"device_bytes": 200, "launches": 4}, 3.25),
        (CUBLAS, "f32", {}, 4),
        (CUBLAS, "f8e4m3fn", {"has_fp8": True}, 1),
        (CUBLAS, "f8e4m3fn", {}, 2),
        ('custom_call_target="own", frontend_attributes={flops="7000"}', "bf16", {}, 10),
        ('custom_call_target="own"', "bf16", {"device_bytes": 9600}, 1),
        ('custom_call_target="AllocateBuffer"', "bf16", {"device_bytes": 1, "launches": 1}, 0),
    ],
)
def test_a_kernel_takes_a_launch_and_the_longer_of_its_two_parts(kernel, given, speeds, seconds):
    assert kernel_seconds(kernel, given, **speeds) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("schedule", "ram_bytes", "seconds"),
    [
        ("<1 >2 )1 }2", 8000, 1),
        ("<1 >2 )1 }2", 6000, 1.5),  # The store goes at half its speed until the fetch ends.
        ("[1 m2 <3 )3 m4 ]1", 12000, 5),
        (
            "[1 m2 <3 )3 m4 ]1",
            10000,
            6.75,
        ),  # The CPU leaves it half, and then the result goes first.
        ("[1 ]1", 4000, 1 + 5 + 1),
    ],
)
def test_the_link_and_the_cpu_share_ram(schedule, ram_bytes, seconds):
    speeds = dataclasses.replace(SPEEDS, ram_bytes=ram_bytes)
    assert timeline.replay(module_of(schedule), speeds).seconds == pytest.approx(seconds)


def test_the_trace_has_a_row_for_each_resource(tmp_path):
    report = Audit((), 0, 1, 1, replay("[1 m2 ]1"))
    assert "4.5 s a step, of which offload adds 2.5 s. Busiest: host CPU" in str(report)
    report.write_trace(tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    rows = {x["tid"]: x["args"]["name"] for x in events if x["ph"] == "M"}
    assert {rows[x["tid"]]: (x["ts"] / 1e6, x["dur"] / 1e6) for x in events if x["ph"] == "X"} == {
        "link to host": (0, 1),
        "host CPU": (1, 2.5),
        "link to device": (3.5, 1),
        "device": (0, 2),
    }


def test_only_a_gpus_step_has_a_trace(tmp_path):
    with pytest.raises(ValueError, match="for a GPU"):
        Audit((), 0, 0, 0).write_trace(tmp_path / "step.json")


# The call takes 4.5 s. A matmul beside it must take about as long, and one after it ten times that.
@pytest.mark.parametrize(
    ("schedule", "scale"),
    [("[1 m2 ]1", 4), ("[1 ]1 m2", 32), ("[1 m2 m3 m4 m5 m6 ]1", 1 / 2), ("[1 ]1", None)],
)
def test_the_smallest_step_that_hides_the_hosts_work(schedule, scale):
    assert timing.smallest_scale(module_of(schedule), SPEEDS, replay(schedule)) == scale


def test_a_long_loop_on_the_device_alone_takes_all_its_turns():
    found = replay("m1 m2", turns=5000)
    assert (found.seconds, found.added_seconds, len(found.events)) == (20_000, 0, 3)


@pytest.mark.parametrize(
    ("work", "rows"),
    [
        (
            "f32[2,10] gather(a, at), offset_dims={1}, collapsed_slice_dims={0}, "
            "start_index_map={0}, index_vector_dim=1, slice_sizes={1,10}",
            2 + 2,
        ),
        (
            "f32[999,10] scatter(a, at, b), update_window_dims={1}, inserted_window_dims={0}, "
            "scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=sum",
            2 + 2 + 2,
        ),
    ],
)
def test_a_gather_or_a_scatter_touches_only_its_rows(work, rows):
    given = "a = f32[999,10] parameter(0)\n at = s32[2,1] parameter(1)\n"
    given += "b = f32[2,10] parameter(2)\n" * ("scatter" in work)
    text = f"""HloModule step
    sum {{ x = f32[] parameter(0)\n y = f32[] parameter(1)\n ROOT z = f32[] add(x, y) }}
    ENTRY main {{ {given} ROOT r = {work} }}"""
    assert cost._bytes_of_a_pass(view.Module.parse(text).entry) == 40 * rows + 8
