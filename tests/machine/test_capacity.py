"""How much the host can hold: its RAM, its cgroups, and each GPU's pinned pool."""

import jax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from offload_opt._machine import capacity, host_memory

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
    with pytest.raises(MemoryError, match="LIMIT_GB=100 "):
        capacity.require_room(state(80))
