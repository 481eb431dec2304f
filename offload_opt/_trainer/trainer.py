"""`Trainer`: give it a loss, and it makes the step fit."""

import dataclasses
import functools
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

import jax
import optax

from offload_opt._flat import PyTree
from offload_opt._jit.jitted import Jitted, jit
from offload_opt._state.placing import place
from offload_opt._state.transfers import to_device
from offload_opt._trainer import batches, handover, models, picking, results, running
from offload_opt._trainer.batches import Division
from offload_opt._trainer.placement import Placement
from offload_opt._trainer.report import Plan
from offload_opt._trainer.step import Step
from offload_opt._trainer.task import Given, Outcome, Task, describe, require_count

_KEPT_FUNCTIONS = 8


def _to_stderr(line: str) -> None:
    if jax.process_index() == 0:
        print(line, file=sys.stderr, flush=True)


class Trainer:
    """Trains with plain optax's numbers, under the fastest placement that fits this machine.

    On an accelerator it compiles the step for a few placements to find that one, and says which it
    took. It owns the weights from then on: read them from `params`. JAX arrays of over 256 MiB in
    all are taken over and not copied, so the ones that you passed in are then deleted.

    Args:
      loss: `loss(params, *batch)`, or with `frozen`, `loss(params, frozen, *batch)`. It saves the
        most if it runs its layers in a `jax.lax.scan` over stacked weights.
      params: a pytree, an Equinox model or an NNX model. Its floating-point arrays are trained, or
        in NNX its `Param`s. Arrays on a mesh keep their sharding. With `ShapeDtypeStruct`s nothing
        is allocated until `load` or `restore`.
      optimizer: plain optax's. Weights of 16 bits get float32 masters. One that is wrapped in
        `offload` keeps its own options, such as `state_bits=8`, and gets no masters unasked. One
        that needs the loss, as `reduce_on_plateau` and `lbfgs` do, is given it.
      batch: an example of a whole step's arguments. It may be abstract.
      has_aux: whether the loss returns `(loss, aux)`.
      frozen: weights that are read and not trained, of the same kinds as `params`.
      accumulate: divides the rows of a batch into this many micro-batches. Each gets any scalar in
        the batch whole, and its own split of a random key.
      strategy: a strategy's name; a list of them, to take the first that fits; a `Placement`; or a
        `plan`, to take what that recommends.
      takes_whole_batch: whether the loss, which must be a mean over its rows, may get all of the
        micro-batches at once. That is for one which divides them by itself, with `chunked`.
      logs_norm: whether each step sets `gradient_norm`.
      progress: called with each line that it has to say. None keeps it quiet.

    Attributes:
      placement: the one that it runs.
      plan: what the search found, or the plan that was given. None if there was no search.
      gradient_norm: with `logs_norm`, that of the last step, before any clipping.

    Raises:
      MemoryError: if no placement fits. It says what is short, and what could close the gap.

    Example:
      >>> loss = lambda params, x: jnp.square(x @ params).mean()
      >>> params, x = jnp.ones((256, 256)), jnp.ones((8, 256))
      >>> trainer = offload_opt.Trainer(loss, params, optax.adamw(1e-3), x, accumulate=2)
      >>> bool(trainer.step(x) > trainer.evaluate(x))
      True
    """

    placement: Placement
    plan: Plan | None
    gradient_norm: jax.Array | None = None

    def __init__(
        self,
        loss: Callable[..., Any],
        params: Any,
        optimizer: optax.GradientTransformation,
        *batch: PyTree,
        has_aux: bool = False,
        frozen: Any = None,
        accumulate: int = 1,
        strategy: picking.Strategy = None,
        takes_whole_batch: bool = False,
        logs_norm: bool = False,
        progress: Callable[[str], None] | None = _to_stderr,
    ) -> None:
        require_count("accumulate", accumulate)
        self._task = describe(
            "Trainer",
            loss,
            params,
            optimizer,
            batches.micro_batch(batch, accumulate),
            frozen,
            accumulate=accumulate,
            has_aux=has_aux,
            takes_whole_batch=takes_whole_batch,
            logs_norm=logs_norm,
        )
        arrays = _arrays_of(params), _arrays_of(frozen)
        self._mesh = handover.mesh_for((arrays, batch))
        self._row_axes = functools.lru_cache(_KEPT_FUNCTIONS)(self._find_row_axes)
        with jax.set_mesh(self._mesh):
            results.require_trainable(self._task, self._mesh)
            if accumulate > 1:  # Found now, so that a step never raises after its update.
                self._row_axes(None)
        released = handover.released_bytes(arrays, self._mesh)
        picked, self.plan = picking.pick(self._task, strategy, self._mesh, released, progress)
        self._step = Step(self._task, picked, self._mesh)
        self.placement = self._step.placement

        self._mirror, self._frozen = models.Mirror(self._task.model, params), None
        self._say = progress or (lambda _: None)
        self._loaded: tuple[PyTree, list[Any]] | None = None
        """The weights and the rest, until the optimizer's state is made."""
        self._running: running.Running | None = None
        self._stored: tuple[str, list[Any]] | None = None
        """The folder and the arrays of a checkpoint of this very step, if one is known."""
        self._compiled = functools.lru_cache(_KEPT_FUNCTIONS)(self._compile)
        self._say(f"offload_opt: {self!r}")
        self.load(*(x if _has_values(_arrays_of(x)) else None for x in (params, frozen)))

    def __repr__(self) -> str:
        return f"Trainer with {self.placement}"

    def step(self, *batch: PyTree) -> Any:
        """One update. Returns what the loss returns, put together from the micro-batches.

        An auxiliary output that has a value for each row gets all the rows. The rest are averaged.
        """
        if self._mirror.as_it_is_now():
            raise ValueError(
                "The model has changed since the Trainer was made, as by model.eval(). Undo that, "
                "as with model.train(), or make a new Trainer."
            )
        with jax.set_mesh(self._mesh):
            calls = self._step.division.divide(batch, self._task.batch, self._mesh)
            outcomes = self._started().step(self._frozen_arrays(), calls)
            self._stored = None
            returned = self._returned(outcomes, None, stacked=self._step.goes_layer_by_layer)
        self.gradient_norm = outcomes[-1].gradient_norm
        if self._mirror.is_mutable:
            # While an update waits the model gets no values, since they would be out of date.
            abstract = self._step.params, self._step.rest
            self._mirror.show(*abstract if self.placement.update_first else self._weights())
        return returned

    def evaluate(self, *batch: PyTree, fn: Callable[..., Any] | None = None) -> Any:
        """What `step` would return, with no update, wherever the weights live.

        Any number of rows goes through in micro-batches. With `fn`, it returns `fn(params, *batch)`
        or `fn(params, frozen, *batch)` instead, compiled, on the whole batch and of any shape.
        An NNX model is run in the mode that it is in, so call its `eval()` to turn dropout off.
        """
        model = self._mirror.as_it_is_now()
        run = self._compiled(fn, model)
        with jax.set_mesh(self._mesh):
            (weights, rest), frozen = self._weights(), self._frozen_arrays()
            if fn is not None:
                return run(weights, Given(rest, frozen, batch))
            division = Division(batches.count_in(batch, self._task.batch), 1, stacked=False)
            calls = division.divide(batch, self._task.batch, self._mesh)
            outcomes = [run(weights, Given(rest, frozen, x)) for x in calls]
            return self._returned(outcomes, model, stacked=False)

    @property
    def params(self) -> Any:
        """The model after every step so far, or its abstract arrays if it has none yet.

        Leaves may be in host memory, and the next step donates them: `to_device` or `np.array`
        makes a copy to keep. Under `update_first` this applies the waiting update, so do not read
        it at every step. An NNX model is the one that was passed in, brought up to date.
        """
        if not (self._running or self._loaded):
            return self._task.model.join(self._step.params, self._step.rest)
        self._mirror.as_it_is_now()  # So that no edit is overwritten.
        return self._mirror.show(*self._weights())

    @property
    def frozen(self) -> Any:
        """The frozen weights where they now live, or their abstract arrays."""
        model = self._task.frozen_model
        return model and model.join(*(self._frozen or self._step.frozen))

    @property
    def state(self) -> PyTree:
        """The optimizer's state, as for `params`."""
        if not (self._running or self._loaded):
            return self._step.state
        with jax.set_mesh(self._mesh):
            return self._started().loop.state

    @property
    def steps(self) -> int:
        """How many updates the weights have had, with those before a `restore`."""
        return self._running.steps if self._running else 0

    def load(
        self, params: Any = None, frozen: Any = None, *, state: PyTree = None, steps: int = 0
    ) -> None:
        """Takes over other weights of the same shapes. New `params` start a new run.

        Arrays that are already placed as the attributes `params` and `frozen` show do not move.
        `state` is the optimizer's for those `params`, from anywhere, and `steps` is how many
        updates it has had. By default it starts afresh.
        """
        step, own, others = self._step, _arrays_of(params), _arrays_of(frozen)
        if params is None and state is not None:
            raise ValueError("A state needs the params that it belongs to.")
        if (steps := operator.index(steps)) < 0 or (steps and state is None):
            raise ValueError("steps must be 0 or more, and needs the state after those steps.")
        if params is not None:
            handover.require_like(own, (step.params, step.rest), "params")
        if frozen is not None:
            handover.require_like(others, step.frozen, "frozen")
        consumes = handover.is_large((own, others))
        if frozen is not None:
            self._frozen = handover.take(others, step.frozen, consumes=consumes, is_donated=False)
            assert self._task.frozen_model is not None
            models.Mirror(self._task.frozen_model, frozen).show(*self._frozen)
        if params is not None:
            targets = step.params, step.rest
            self._mirror = models.Mirror(self._task.model, params)
            self._begin(*handover.take(own, targets, consumes=consumes, is_donated=True))
        if state is not None:
            placed = place(step.tx, state, self._weights()[0])
            self._start(handover.copied_if_small(placed), steps=steps)

    def save(self, folder: str | os.PathLike[str], *, keep: int = 2) -> None:
        """Writes a checkpoint named after `steps`, and deletes all but the latest `keep`.

        It needs the `checkpoint` extra. Frozen weights are left out. Every process must call it.
        If it has just saved these arrays there, or restored them from there, it does nothing.
        """
        from offload_opt import checkpoint

        self._mirror.as_it_is_now()  # So that no edit is left out.
        with jax.set_mesh(self._mesh), checkpoint.Manager(folder, keep=keep) as saves:
            tree = self._to_store()
            if saves.latest_step != self.steps or not self._is_stored(folder, tree):
                saves.save(self.steps, tree)
            self._stored = os.path.abspath(folder), jax.tree.leaves(tree)

    def restore(self, folder: str | os.PathLike[str], step: int | None = None) -> int:
        """Goes on from the latest checkpoint in `folder`, or from `step`. Returns `steps`.

        If the folder has none, it says so and nothing changes, so a script can call this on its
        first run too. The checkpoint may come from any placement with the same `state_bits`, and
        from any number of devices.
        """
        from offload_opt import checkpoint
        from offload_opt._checkpoints import folders

        if folders.is_a_checkpoint(folders.locate(folder)):
            raise ValueError(
                f"{folder} is one checkpoint. Give the folder above, and its number as step."
            )
        if step is None and not folders.steps_if_any(folders.locate(folder)):
            self._say(f"offload_opt: {folder} has no checkpoint, so nothing was restored.")
            return self.steps
        with jax.set_mesh(self._mesh), checkpoint.Manager(folder) as saves:
            step = (saves.latest_step or 0) if step is None else step
            target = _as_stored(self._step.params, self._step.state, self._step.rest)
            is_replacing = self._loaded and handover.is_large(self._loaded)
            if is_replacing and step in saves.steps and saves.holds(target):
                # They are untrained, and there may be no room for the stored ones beside them.
                jax.tree.map(lambda x: x.delete(), self._loaded)
                self._loaded = None
            found = saves.restore(target, step)
            self._begin(found["params"], found.get("variables", []))
            self._start(found["opt_state"], steps=step)
            self._stored = os.path.abspath(folder), jax.tree.leaves(self._to_store())
        return self.steps

    def _to_store(self) -> dict[str, PyTree]:
        loop = self._started().loop
        return _as_stored(loop.params, loop.state, self._weights()[1])

    def _is_stored(self, folder: str | os.PathLike[str], tree: PyTree) -> bool:
        """The step's number cannot tell, since the state may be edited between steps."""
        if self._stored is None or self._stored[0] != os.path.abspath(folder):
            return False
        return all(map(operator.is_, self._stored[1], jax.tree.leaves(tree)))

    def _begin(self, weights: PyTree, rest: list[Any]) -> None:
        self._loaded, self._running, self._stored = (weights, rest), None, None
        self._mirror.show(weights, rest)

    def _start(self, state: PyTree, *, steps: int) -> running.Running:
        weights, rest = self._weights()
        self._running, self._loaded = running.Running(self._step, weights, state, rest, steps), None
        return self._running

    def _started(self) -> running.Running:
        """The state is made only now, so that a `restore` does not have to make room for two."""
        return self._running or self._start(self._step.tx.init(self._weights()[0]), steps=0)

    def _weights(self) -> tuple[PyTree, list[Any]]:
        if self._running:
            with jax.set_mesh(self._mesh):
                return self._running.loop.params, self._running.rest
        if self._loaded is None:
            raise RuntimeError("This Trainer has no weights yet. Call load(params) or restore.")
        return self._loaded

    def _frozen_arrays(self) -> PyTree:
        if self._task.frozen_model and self._frozen is None:
            raise RuntimeError("This Trainer has no frozen weights yet. Call load(frozen=...).")
        return self._frozen

    def _task_of(self, model: models.Skeleton | None) -> Task:
        """`model` is given where it is in another mode than the one that is trained."""
        return dataclasses.replace(self._task, model=model or self._task.model)

    def _compile(self, fn: Callable[..., Any] | None, model: models.Skeleton | None) -> Jitted:
        task = self._task_of(model)

        def evaluate(params: PyTree, given: Given) -> Any:
            params, given = to_device(params), given._replace(frozen=to_device(given.frozen))
            if fn is None:
                return task.outcome(params, given)._replace(rest=[])
            return task.call(fn, params, given)[0]

        return jit(evaluate)

    def _find_row_axes(self, model: models.Skeleton | None) -> results.RowAxes:
        return results.row_axes(self._task_of(model), self._mesh)

    def _returned(
        self, outcomes: list[Outcome], model: models.Skeleton | None, *, stacked: bool
    ) -> Any:
        axes = self._row_axes(model) if stacked or len(outcomes) > 1 else ()
        loss, aux = results.combined(outcomes, axes, stacked=stacked)
        return (loss, aux) if self._task.has_aux else loss


def _arrays_of(model: Any) -> tuple[PyTree, list[Any]] | None:
    return None if model is None else models.split(model)[1:]


def _has_values(tree: PyTree) -> bool:
    return not any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(tree))


def _as_stored(params: PyTree, state: PyTree, rest: list[Any]) -> dict[str, PyTree]:
    return {"params": params, "opt_state": state} | ({"variables": rest} if rest else {})
