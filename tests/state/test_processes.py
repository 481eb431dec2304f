"""Two processes joined by `jax.distributed`. Run as a script, this file is one of them."""

import os
import sys

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import offload_opt
from offload_opt._backends import cpu, gate
from offload_opt._hardware import rates
from tests.support import assert_on_host, random_tree, train
from tests.support.running import finish, loopback_address, start

INNER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))


def test_two_processes_train_as_one():
    address = loopback_address()
    processes = [
        start("tests/state/test_processes.py", address, rank, devices=2) for rank in range(2)
    ]
    assert all("shards agree" in finish(process) for process in processes)


def main(address, rank):
    jax.distributed.initialize(address, 2, rank)
    os.environ[rates.VARIABLE] = f"link={10 + rank},host=80,devices=2"
    assert gate.with_rates(cpu.BACKEND).rates.link == 10
    want = jax.tree.map(np.asarray, train(INNER, random_tree()))
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
    params = jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__),
        random_tree(),
    )
    tx = offload_opt.offload(INNER, min_size=0, mode="auto")
    params, state = train(tx, params)
    on_device = offload_opt.to_device(state)
    placed = [offload_opt.place(tx, source, params) for source in (on_device, want[1])]
    for candidate in (state, on_device, *placed):
        for got, whole in zip(
            jax.tree.leaves((params, candidate)), jax.tree.leaves(want), strict=True
        ):
            assert len(got.addressable_shards) == 2
            for shard in got.addressable_shards:
                np.testing.assert_allclose(np.asarray(shard.data), whole[shard.index], 1e-4, 1e-6)
    assert_on_host([state, *placed])
    print("shards agree")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
