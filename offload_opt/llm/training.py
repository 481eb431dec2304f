"""A decoder's step, as `Trainer` and `plan` take it. A run and its plan both come from here."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

import offload_opt
from offload_opt import Plan, Trainer
from offload_opt.llm import dpo
from offload_opt.llm.models import lora, sharding
from offload_opt.llm.models.decoder import Decoder
from offload_opt.llm.objectives import Balancing, next_token_loss

_PLAIN_ADAPTERS = lora.Options()


@dataclasses.dataclass(frozen=True)
class Rows:
    """The tokens of a step."""

    batch: int
    """Rows in a micro-batch, over all devices."""
    length: int
    micro_batches: int = 1
    packed: bool = False
    """Whether a row may hold several records."""

    @property
    def count(self) -> int:
        return self.micro_batches * self.batch

    @property
    def tokens(self) -> int:
        return self.count * self.length

    def abstract(self, rows: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """A batch of this many rows: the tokens, the scored tokens a row, and any segments.

        The second is a mean over the whole step, so that each scored token has the same weight,
        whichever micro-batch it is in.
        """
        tokens = jax.ShapeDtypeStruct((rows, self.length + 1), jnp.int32)
        return tokens, jax.ShapeDtypeStruct((), jnp.float32), *[tokens] * self.packed


@dataclasses.dataclass(frozen=True)
class Training:
    """Its weights are abstract, so it allocates nothing."""

    model: Decoder
    """With a micro-batch as its piece."""
    rows: Rows
    mesh: Mesh | AbstractMesh
    params: Any
    """The model's weights, or the adapters and any leaves that are trained beside them."""
    frozen: Any = None
    """The model's other weights, if `params` are adapters."""
    balancing: Balancing | None = None
    options: lora.Options = _PLAIN_ADAPTERS
    beta: float | None = None
    """With this the loss is DPO's, and also returns figures to log."""

    @classmethod
    def of(
        cls,
        model: Decoder,
        rows: Rows,
        dtype: DTypeLike,
        mesh: Mesh | AbstractMesh,
        *,
        rank: int | None = None,
        options: lora.Options = _PLAIN_ADAPTERS,
        stacked: bool = True,
        balancing: Balancing | None = None,
        beta: float | None = None,
    ) -> Self:
        """With a `rank`, it trains adapters. Unless `stacked`, the layers are a list.

        A `balancing` that names no number of rows takes each micro-batch by itself.
        """
        model = model.with_micro_batch(math.ceil(rows.batch / mesh.size), rows.length)
        if balancing and balancing.rows is None:
            balancing = Balancing(balancing.weight, rows.batch)
        weights = model.parameters(dtype, stacked, mesh)
        if rank is None:
            return cls(model, rows, mesh, weights, balancing=balancing, beta=beta)
        shapes = jax.eval_shape(lambda: lora.init(model, rank, jax.random.key(0), options.adapted))
        adapters = jax.tree.map(
            lambda x: x.update(sharding=sharding.of_weight(mesh, x.shape)), shapes
        )
        adapters |= {name: weights.pop(name) for name in options.whole}
        return cls(model, rows, mesh, adapters, weights, balancing, options, beta)

    def batch(self, rows: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """`Rows.abstract`, and last, if the adapters have dropout, a seed for each row.

        DPO's has pairs a row in place of scored tokens, segments, and the reference's `dpo.scores`.
        """
        arrays = self.rows.abstract(rows)
        if self.beta:
            tokens, pairs_a_row = arrays[:2]
            reference = jax.ShapeDtypeStruct(dpo.scores_shape(tokens.shape), jnp.float32)
            arrays = tokens, pairs_a_row, tokens, reference
        seeds = [jax.ShapeDtypeStruct((rows,), jnp.uint32)] if self.options.dropout else []
        return *arrays, *seeds

    @functools.cached_property
    def loss(self) -> Callable[..., Any]:
        """A function of `params`, then any `frozen`, then a batch as `batch` gives it."""
        # `plan` sends the loss to another process, where no mesh can go.
        model, balancing = self.model, self.balancing
        scale, dropout = self.options.scale, self.options.dropout

        def supervised(
            params: Any,
            tokens: jax.Array,
            scored_a_row: jax.Array,
            segments: jax.Array | None = None,
        ) -> jax.Array:
            count = scored_a_row * len(tokens)
            return next_token_loss(model, params, tokens, count, segments, balancing=balancing)

        loss = functools.partial(dpo.loss, model, self.beta) if self.beta else supervised

        def adapted_loss(adapters: Any, frozen: Any, *batch: jax.Array) -> Any:
            params = lora.joined(frozen, adapters, scale)
            if dropout:
                return loss(lora.with_dropout(params, dropout, seeds=batch[-1]), *batch[:-1])
            return loss(params, *batch)

        return loss if self.frozen is None else adapted_loss

    @property
    def flops_a_token(self) -> float:
        return self.model.flops_a_token(self.rows.length, frozen=self.frozen is not None)

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that `Trainer` and `plan` share."""
        tokens_a_device = self.rows.tokens // self.mesh.size
        return {
            "frozen": self.frozen,
            "accumulate": self.rows.micro_batches,
            "takes_whole_batch": self.model.execution.needs_pieces(tokens_a_device),
            "has_aux": bool(self.beta),
            "logs_norm": True,
        }

    def trainer(self, optimizer: optax.GradientTransformation, **options: Any) -> Trainer:
        """One that is waiting for its weights."""
        batch = self.batch(self.rows.count)
        return Trainer(self.loss, self.params, optimizer, *batch, **self.keywords | options)

    def plan(self, optimizer: optax.GradientTransformation, **options: Any) -> Plan:
        """`offload_opt.plan`, for as many devices as the mesh has."""
        batch = self.batch(self.rows.batch)
        ours = {
            "mesh": dict(self.mesh.shape),
            "tokens": self.rows.batch * self.rows.length,
            "flops_a_token": self.flops_a_token,
        }
        return offload_opt.plan(
            self.loss, self.params, optimizer, *batch, **self.keywords | ours | options
        )
