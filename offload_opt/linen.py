"""Flax Linen: a `TrainState` that steps with `tx.apply`, and its host shardings."""

from typing import Self

import flax.linen as nn
import jax
from flax.linen import spmd
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state
from flax.typing import LogicalRules

from offload_opt._flat import PyTree
from offload_opt._jit.arguments import broadcast_shardings
from offload_opt._optimizer.transform import apply_any
from offload_opt._state.transfers import abstract_state

__all__ = ["TrainState", "get_sharding"]


def _has_fp8(tree: PyTree) -> bool:
    return hasattr(tree, "keys") and OVERWRITE_WITH_GRADIENT in tree


def _trained(tree: PyTree) -> PyTree:
    """Without the fp8 collection, whose "gradients" are its new values."""
    return tree["params"] if _has_fp8(tree) else tree


class TrainState(train_state.TrainState):
    """The stock `TrainState`, but each update is applied as soon as it comes back from the host.

    Example:
      >>> tx, params = offload_opt.offload(optax.adam(1e-3)), {"w": jnp.ones((256, 256))}
      >>> state = offload_opt.linen.TrainState.create(apply_fn=None, params=params, tx=tx)
      >>> state.apply_gradients(grads=params).step
      1
    """

    def apply_gradients(self, *, grads: PyTree, **kwargs: object) -> Self:
        params, opt_state = apply_any(
            self.tx, _trained(grads), self.opt_state, _trained(self.params)
        )
        if _has_fp8(grads):
            params = {"params": params, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **kwargs)


def get_sharding(
    state: train_state.TrainState,
    mesh: jax.sharding.Mesh,
    rules: LogicalRules | None = None,
) -> PyTree:
    """`nn.get_sharding` for a train state, with offloaded leaves in `pinned_host`.

    Args:
      state: a train state, usually from `jax.eval_shape`.
      mesh: the mesh that its `Partitioned` boxes refer to.
      rules: logical axis rules, if the boxes hold logical names.

    Example:
      >>> tx, params = offload_opt.offload(optax.adam(1e-3)), {"w": jnp.ones((256, 256))}
      >>> state = offload_opt.linen.TrainState.create(apply_fn=None, params=params, tx=tx)
      >>> mesh = jax.sharding.Mesh(jax.devices(), ("data",))
      >>> offload_opt.linen.get_sharding(state, mesh).opt_state[0].mu["w"].memory_kind
      'pinned_host'
    """
    rest = state.replace(opt_state=None)
    prefix = (
        nn.get_sharding(rest, mesh)
        if rules is None
        else spmd.logical_to_mesh_sharding(nn.get_partition_spec(rest), mesh, rules)
    )
    structure = jax.tree.structure(rest)
    whole = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    found = [sharding or whole for sharding in broadcast_shardings(prefix, rest, "the shardings")]
    shardings = structure.unflatten(found)
    params = jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s),
        state.params,
        shardings.params,
    )
    opt_state = abstract_state(state.tx, _trained(params))
    return shardings.replace(opt_state=jax.tree.map(lambda x: x.sharding, opt_state))
