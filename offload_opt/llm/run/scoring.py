"""For each objective: what a step's loss is given, and how held-out rows are scored."""

import collections
import functools
import math
from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

import offload_opt
from offload_opt.llm import dpo, processes
from offload_opt.llm.console import is_leader
from offload_opt.llm.data.dataset import Batch, Dataset, Rows
from offload_opt.llm.fitting.steps import Fitted
from offload_opt.llm.models.aliases import PyTree
from offload_opt.llm.objectives import next_token_loss
from offload_opt.llm.run.reference import Reference

_MICRO_BATCHES_A_CALL = 16
"""Weights on the host cross the link once a call, and this much work hides that."""
Figures = dict[str, float]


class ByToken:
    """Supervised training, in which each learned token has the same weight."""

    def __init__(self, fitted: Fitted, mesh: Mesh) -> None:
        self._rows, self._mesh, model = fitted.rows, mesh, fitted.model.run_with(fp8=False)
        # `trainer.evaluate` would not do: the last losses are of the weights as they are exported.
        self._loss = offload_opt.jit(
            lambda weights, batch: next_token_loss(model, offload_opt.to_device(weights), *batch)
        )

    def arguments(self, batch: Batch) -> tuple[np.ndarray, ...]:
        """As `Training.batch` describes them, without any seeds."""
        return self._with_count(batch, _learned_tokens([batch]) / self._rows.count)

    def held_out(self, weights: PyTree, rows: Rows, most: int) -> Figures:
        batches = functools.partial(rows.in_batches, self._rows.batch, most)
        count = _learned_tokens(batches())
        placed = (_placed(self._with_count(batch, count), self._mesh) for batch in batches())
        return {"loss": sum(float(self._loss(weights, batch)) for batch in placed)}

    def _with_count(self, batch: Batch, count: float) -> tuple[np.ndarray, ...]:
        return batch.tokens, np.array(count, np.float32), *[batch.segments] * self._rows.packed


class ByPair:
    """DPO, in which each pair of answers has the same weight."""

    def __init__(self, fitted: Fitted, mesh: Mesh, reference: Reference, beta: float) -> None:
        self._mesh, self._reference, self._beta = mesh, reference, beta
        rows, model = fitted.rows, fitted.model
        # No more than a step takes at once, since that is known to fit.
        together = min(rows.micro_batches // fitted.placement.summed, _MICRO_BATCHES_A_CALL)
        self._rows_a_call = together * rows.batch
        self._score = offload_opt.jit(
            lambda weights, batch: dpo.scores(model, offload_opt.to_device(weights), *batch)
        )

    def unscored(self, data: Dataset, seed: int, places: range) -> list[Callable[[], Batch]]:
        """What makes each batch that the reference lacks, of held-out rows and of these places."""
        size, epoch = self._rows_a_call, len(data.training)
        # One whole pass has every row.
        places = places[: (math.ceil(places.start / epoch) + 1) * epoch - places.start]
        makers = [
            functools.partial(rows.shuffled, seed, wanted[at : at + size], size)
            for rows, wanted in (
                (data.held_out, range(len(data.held_out))),
                (data.training, places),
            )
            for at in range(0, len(wanted), size)
        ]
        return [make for make in makers if not self._reference.has(make())]

    def score_the_reference(self, weights: PyTree, unscored: list[Callable[[], Batch]]) -> None:
        for make in tqdm(unscored, "Scoring the reference", unit="batch", disable=not is_leader()):
            batch = make()
            self._reference.add(batch, self._scores(weights, batch))

    def arguments(self, batch: Batch) -> tuple[np.ndarray, ...]:
        """As `Training.batch` describes them, without any seeds."""
        pairs_a_row = np.array(_pairs([batch]) / len(batch.tokens), np.float32)
        return batch.tokens, pairs_a_row, batch.segments, self._reference.of(batch)

    def held_out(self, weights: PyTree, rows: Rows, most: int) -> Figures:
        batches = functools.partial(rows.in_batches, self._rows_a_call, most)
        count, totals = _pairs(batches()), collections.defaultdict[str, float](float)
        for batch in batches():
            scores = self._scores(weights, batch), self._reference.of(batch)
            with jax.set_mesh(None):  # Each process has them all, and works alone.
                loss, figures = dpo.compared(*scores, batch.segments, self._beta, count)
            for name, value in ({"loss": loss} | figures).items():
                totals[name] += float(value)
        return dict(totals)

    def _scores(self, weights: PyTree, batch: Batch) -> np.ndarray:
        return processes.whole(self._score(weights, _placed(batch, self._mesh)))


def _learned_tokens(batches: Iterable[Batch]) -> int:
    return max(sum(int(np.count_nonzero(batch.tokens >= 0)) for batch in batches), 1)


def _pairs(batches: Iterable[Batch]) -> int:
    return max(sum(int(batch.segments.max(axis=1).sum()) for batch in batches) // 2, 1)


def _placed(arrays: Iterable[np.ndarray], mesh: Mesh) -> list[jax.Array]:
    """Each process has the whole batch, and gives its own devices their rows."""
    placed = []
    for x in arrays:
        sharding = NamedSharding(mesh, PartitionSpec("data") if x.shape else PartitionSpec())
        placed.append(jax.make_array_from_callback(x.shape, sharding, x.__getitem__))
    return placed
