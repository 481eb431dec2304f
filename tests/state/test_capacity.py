"""How much the host can hold: its RAM, its cgroups, and each GPU's pinned pool."""

import re

import jax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from offload_opt._backends import cpu, gate
from offload_opt._hardware import chips, host_memory
from offload_opt._hardware.need import Need, Pool
from offload_opt._state import capacity

GIB = 2**30
CGROUPS = {
    "version 2, limited above our group": {
        "proc/self/cgroup": "0::/job/task\n",
        "sys/fs/cgroup/job/task/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": f"{10 * GIB}\n",
        "sys/fs/cgroup/job/memory.stat": f"anon {GIB}\nfile {5 * GIB}\nshmem {GIB}\n",
    },
    "version 1": {
        "proc/self/cgroup": "3:cpu:/other\n2:memory:/job\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": f"{10 * GIB}\n",
        "sys/fs/cgroup/memory/job/memory.stat": f"total_cache {GIB}\ntotal_rss {2 * GIB}\n",
    },
    "no limit": {"proc/meminfo": f"MemAvailable: {8 * GIB // 1024} kB\n"},
}


@pytest.mark.parametrize("case", CGROUPS)
def test_available_ram_respects_cgroups(monkeypatch, tmp_path, case):
    for name, text in ({"proc/meminfo": f"MemAvailable: {GIB} kB\n"} | CGROUPS[case]).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_ROOT", tmp_path)
    assert host_memory.available_ram() == 8 * GIB


@pytest.mark.skipif(jax.device_count() < 2, reason="needs several devices")
def test_the_pools_limit_is_for_each_device(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(capacity, "available_ram", lambda: 2**50)
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    sharding = NamedSharding(mesh, PartitionSpec("data"), memory_kind="pinned_host")

    def state(gib):
        return [jax.ShapeDtypeStruct((mesh.size, gib, GIB), "int8", sharding=sharding)]

    capacity.require_room(state(60))
    with pytest.raises(MemoryError, match="LIMIT_GB=82 "):
        capacity.require_room(state(80))


@pytest.fixture
def gpu_host(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "live_arrays", list)
    monkeypatch.setattr(capacity, "_most_arrays", [0])
    return lambda gib: monkeypatch.setattr(capacity, "available_ram", lambda: gib * GIB)


def pinned(gib):
    sharding = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    return [jax.ShapeDtypeStruct((gib, GIB), "int8", sharding=sharding)]


def test_a_pool_that_would_double_past_the_ram_is_made_exact(gpu_host, monkeypatch):
    gpu_host(50)
    with pytest.raises(MemoryError, match=r"powers of two, to 64\.0 GiB") as refusal:
        capacity.require_room(pinned(33))
    settings = dict(re.findall(r"([A-Z_]+)=(\w+)", str(refusal.value)))
    assert list(settings.values()) == ["34", "false", "true"]
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    gpu_host(50 - 34)  # That pool is taken before the check.
    capacity.require_room(pinned(33))


def test_a_restore_reuses_the_pool_that_init_filled(gpu_host):
    gpu_host(40)
    capacity.require_room(pinned(30))
    gpu_host(40 - 32)
    capacity.require_room(pinned(30))


@pytest.mark.parametrize("more", ["gradients", "staging"])
def test_what_a_step_adds_is_counted(gpu_host, more):
    gpu_host(40)
    with pytest.warns(UserWarning, match=rf"20\.0 GiB of (waiting )?{more}"):
        capacity.require_room(pinned(30), **{more: 20 * GIB})


def test_the_runtimes_own_preallocation_is_named_when_it_takes_the_ram(gpu_host, monkeypatch):
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE", "true")
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "20")
    gpu_host(42 - 2 * 20)
    with pytest.warns(UserWarning, match=r"once more.* 44\.0 GiB .*PREALLOCATE=false"):
        capacity.require_room(pinned(19), staging=4 * GIB)


def test_gaps_that_would_overrun_the_limit_are_a_warning(gpu_host):
    gpu_host(1000)
    # Regions of 16, 16 and 32 GiB hold five of these, though seven are less than 64 GiB.
    with pytest.warns(UserWarning, match=r"stops at 64\.0 GiB"):
        capacity.require_room(7 * pinned(9))


def test_the_count():
    pool = Pool(64 * GIB, False, "", "")
    need = Need(state=19 * GIB, staging=19 * GIB, devices=2)
    assert need.ram(pool) == 2 * (32 + 32) * GIB
    doubled = Pool(20 * GIB, True, "", "", preallocates_transfers=True)
    assert need.ram(doubled) == (2 * (20 + 32) + 20) * GIB
    assert need.ram(pool.exactly(need.arrays)) == 2 * (20 + 32) * GIB
    assert Need(3, 2, 100, 3).ram(None) == 8


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA GB200", "GB200"),
        ("TPU v5 lite", "v5e"),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_chips_are_told_apart(kind, name):
    assert getattr(chips.identify(kind), "name", None) == name


def test_an_unknown_chip_says_so(gpu_host):
    with pytest.warns(UserWarning, match="no figures for cpu"):
        gate.with_rates(cpu.BACKEND)
