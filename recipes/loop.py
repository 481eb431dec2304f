"""Runs a recipe's step in the loop of `offload-opt finetune`, with its metrics and checkpoints."""

import argparse
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from offload_opt.llm.console import is_leader, say
from offload_opt.llm.run import claims, loop
from offload_opt.llm.run.saves import Saves, report_memory
from offload_opt.llm.settings import Common
from recipes import options

__all__ = ["report_memory", "say", "train", "would_resume"]
Step = Callable[[Any, Any], tuple[Any, jax.Array]]


@dataclasses.dataclass
class _Run(loop.Run):
    train: Step
    current: Any
    batch: Callable[[int], Any]
    seq_len: int

    def load(self, number: int) -> Any:
        return self.batch(number)

    def step(self, number: int, batch: Any) -> dict[str, float]:
        self.current, loss = jax.block_until_ready(self.train(self.current, batch))
        return {"loss": float(loss), "tokens": batch.size // batch.shape[-1] * self.seq_len}

    def state(self) -> Any:
        return self.current


def train(args: argparse.Namespace, step: Step, state: Any, batch: Callable[[int], Any]) -> Any:
    """Runs `state, loss = step(state, batch(number))` up to `args.steps`, and returns the state.

    If `args.out` has a checkpoint, it goes on from that.
    """
    with claims.locked(args.out) if is_leader() else contextlib.nullcontext():
        saved = Saves(args.out)
        saved.clear_the_way()
        if saved.latest:
            state = saved.restore(_release(state))
        run = _Run(step, state, batch, args.seq_len)
        loop.drive(run, options.picked(Common, args), saved, saves_last=bool(args.checkpoint_every))
    return run.state()


def would_resume(args: argparse.Namespace, state: Any) -> bool:
    """Whether `args.out` has a checkpoint of this abstract state."""
    return Saves(args.out).holds(state)


def _release(state: Any) -> Any:
    """Frees the arrays that a restore is about to replace, and returns their types."""
    target = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state
    )
    for array in jax.tree.leaves(state):
        array.delete()
    return target
