"""A training step, and its micro-batches. Their gradients are summed in host memory."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import offload_opt


class Step:
    """Runs `tx` once, on the summed gradients of `loss(params, tokens, count)`."""

    def __init__(
        self, loss: Callable[..., Any], tx: Any, micro_batches: int, *, offloads: bool
    ) -> None:
        self.tx, self.micro_batches, self.total = tx, micro_batches, None
        self.summing = offload_opt.sum_gradients(select=offloads)

        @jax.named_scope("gradients")
        def gradient(params: Any, batch: Any) -> tuple[jax.Array, Any]:
            return jax.value_and_grad(loss)(offload_opt.to_device(params), *batch)

        def earlier(total: Any, params: Any, batch: Any, first: jax.Array) -> Any:
            value, grads = gradient(params, batch)
            return self.summing.update(grads, total, first=first)[1], value

        def last(params: Any, opt_state: Any, total: Any, batch: Any) -> Any:
            value, grads = gradient(params, batch)
            with jax.named_scope("optimizer"):
                if total is not None:
                    grads, _ = self.summing.update(grads, total, last=True)
                return *tx.apply(grads, opt_state, params), value

        self.earlier = offload_opt.jit(earlier, donate_argnums=0)
        self.last = offload_opt.jit(last, donate_argnums=(0, 1))

    def init(self, params: Any) -> dict[str, Any]:
        """The sum starts afresh in each step, so it is no part of a checkpoint."""
        self.total = self.summing.init(params) if self.micro_batches > 1 else None
        return {"params": params, "opt_state": self.tx.init(params)}

    def abstract_arguments(self, params: Any, shape: tuple[int, int]) -> tuple[Any, ...]:
        """Of `last`, which needs the most memory."""
        total = offload_opt.abstract_state(self.summing, params) if self.micro_batches > 1 else None
        batch = placed(np.zeros(shape, np.int32), 1)
        return params, offload_opt.abstract_state(self.tx, params), total, batch

    def __call__(self, state: dict[str, Any], rows: np.ndarray) -> tuple[dict[str, Any], jax.Array]:
        # Every scored token of the step has one weight, whichever micro-batch it is in.
        count, losses = (rows[:, 1:] >= 0).sum(), []
        *others, final = (placed(x, count) for x in np.split(rows, self.micro_batches))
        for at, batch in enumerate(others):
            self.total, loss = self.earlier(self.total, state["params"], batch, np.bool(at == 0))
            losses.append(loss)
        params, opt_state, loss = self.last(state["params"], state["opt_state"], self.total, final)
        return {"params": params, "opt_state": opt_state}, sum(losses, loss)


def placed(tokens: np.ndarray, count: Any) -> tuple[jax.Array, jax.Array]:
    """The arguments of the loss, on the current mesh."""
    shardings = (NamedSharding(jax.sharding.get_mesh(), PartitionSpec(*x)) for x in (["data"], []))
    return jax.device_put((tokens, np.float32(max(count, 1))), tuple(shardings))
