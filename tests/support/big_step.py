"""Trains the real decoder with the recipe's step, on any backend."""

import jax
import numpy as np

from offload_opt._state.transfers import put
from offload_opt._training.choices import CHOICES
from offload_opt._training.step import Step, Task
from offload_opt._training.training import Training


def train(model, tx, start, batches, strategy, route, *, devices=1, look_after=None):
    """The losses and the last weights. `batches` is (steps, micro-batches, rows, length + 1)."""
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("data",))
    shardings = jax.NamedSharding(mesh, jax.P("data")), jax.NamedSharding(mesh, jax.P())
    count = np.float32(batches[0][..., 1:].size)
    first = jax.device_put((batches[0, 0], count), shardings)
    batch = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in first)
    task = Task(model.loss, tx, model.parameters(mesh=mesh), batch, batches.shape[1], True)
    with jax.set_mesh(mesh):
        step = Step(task, CHOICES[strategy], route)
        params = jax.tree.map(put, start, step.params)
        training, losses = Training(step, params, step.tx.init(params)), []
        for number, rows in enumerate(batches):
            parts = rows.reshape(route.summed, -1, rows.shape[-1])
            given = [jax.device_put((tokens, count), shardings) for tokens in parts]
            losses.append(float(training.step(*given).loss))
            if number == look_after:
                training.settled()
        return losses, jax.tree.map(np.array, training.settled()[0])
