"""Catches optax wrappers that go wrong around an offloaded optimizer.

They act after our `update` has returned, so only the call stack of `init` shows them in time.
"""

import inspect
import traceback
import warnings

import optax

CHANGED_UPDATES = (
    "With master_dtype, an update is the exact change that takes a parameter to its rounded "
    "master weight, so scaling or otherwise changing it afterwards can freeze training. Put "
    "every transformation inside: offload(optax.chain(optimizer, later), master_dtype=...)."
)


def refuse_multi_steps() -> None:
    """`MultiSteps` selects between old and new state on the device, which host state cannot do."""
    if any(
        f.f_code is optax.MultiSteps.init.__code__
        for f, _ in traceback.walk_stack(inspect.currentframe())
    ):
        raise ValueError(
            "MultiSteps(offload(tx), k) would bring the state to the device on every "
            "micro-step. Wrap outermost: offload(optax.MultiSteps(tx, k))."
        )


def warn_of_later_links() -> None:
    """Warns if the caller is in a `chain` or a `named_chain`, and is not its last link."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals is not optax.chain.__globals__:
            continue
        # A comprehension has a frame of its own, or on Python 3.12 shares its function's.
        names = {**(frame.f_back.f_locals if frame.f_back else {}), **frame.f_locals}
        kind = frame.f_code.co_qualname.partition(".")[0]
        if kind == "chain" and "fn" in frame.f_locals:
            is_last = names["fn"] is names["init_fns"][-1]
        elif kind == "named_chain" and "name" in frame.f_locals:
            is_last = names["name"] == names["transforms"][-1][0]
        else:
            continue
        if not is_last:
            warnings.warn(CHANGED_UPDATES, stacklevel=3)
            return
