"""The strategies: what lives on the host, and where the state is updated."""

import dataclasses

from offload_opt._optimizer.engine import Engine
from offload_opt._optimizer.transform import OffloadedTransformation, engine_of
from offload_opt._state.options import Options


@dataclasses.dataclass(frozen=True)
class Choice:
    mode: str | None
    """None for no offload."""
    gradients: bool = False
    weights: bool = False
    """Whether each is on the host."""
    compact: bool = False
    activations: bool = False
    """Whether they must be on the host. If not, the route decides."""

    def applied_to(self, tx: OffloadedTransformation) -> OffloadedTransformation:
        """The same optimizer, with the options of this strategy."""
        engine = Engine(engine_of(tx).inner, self.options(engine_of(tx).options))
        return OffloadedTransformation(engine.init, engine.update)

    def options(self, given: Options) -> Options:
        if self.mode is None:
            return dataclasses.replace(given, select=False, wire_dtype=None, gradients="device")
        return dataclasses.replace(
            given,
            mode=self.mode,
            wire_dtype=given.wire_dtype if self.mode == "host" else None,
            gradients="host" if self.gradients else given.gradients,
            state_bits=8 if self.compact else given.state_bits,
        )

    def code(self, given: Options, *, has_frozen: bool = False) -> str:
        options = self.options(given)
        keywords = {
            "select=False": self.mode is None,
            f'mode="{self.mode}"': self.mode in ("stream", "auto") and not options.state_bits,
            f'master_dtype="{options.master_dtype}"': options.master_dtype is not None,
            'gradients="host"': options.gradients == "host",
            "state_bits=8": options.state_bits,
        }
        used = [keyword for keyword, is_used in keywords.items() if is_used]
        if used == ["select=False"]:
            return "tx = optimizer"
        code = f"tx = offload_opt.offload({', '.join(['optimizer', *used])})"
        if not self.weights:
            return code
        if has_frozen:
            name, reading = "frozen", "params, offload_opt.to_device(frozen)"
        else:
            name, reading = "params", "offload_opt.to_device(params)"
        return (
            f"{code}\n{name} = offload_opt.to_host({name})"
            f"\n# In the step: grads = jax.grad(loss)({reading}, *batch)"
        )


CHOICES = {
    "resident": Choice(None),
    "activations": Choice(None, activations=True),
    "stream": Choice("stream"),
    "host": Choice("host"),
    "gradients": Choice("host", gradients=True),
    "weights": Choice("host", gradients=True, weights=True),
    "stream-gradients": Choice("stream", gradients=True),
    "stream-weights": Choice("stream", gradients=True, weights=True),
    "auto": Choice("auto"),
    "auto-gradients": Choice("auto", gradients=True),
    "auto-weights": Choice("auto", gradients=True, weights=True),
    "8bit": Choice("stream", compact=True),
    "8bit-gradients": Choice("stream", gradients=True, compact=True),
    "8bit-weights": Choice("stream", gradients=True, weights=True, compact=True),
}
STRATEGIES = ("resident", "stream", "host")
"""Every plan has these. In each ladder below, a choice is slower than the last, and needs less."""
EXACT, COMPACT = ("gradients", "weights"), ("8bit", "8bit-gradients", "8bit-weights")
FOR_ANY_BACKEND = (*STRATEGIES, "auto")
"""The others need rewrites that only the CUDA compiler has checked."""


def name_of(choice: Choice) -> str:
    return next(name for name, known in CHOICES.items() if known == choice)


def ladder(mode: str) -> list[str]:
    """The state in this mode, then also the gradients, and then also the weights."""
    steps = Choice(mode), Choice(mode, gradients=True), Choice(mode, gradients=True, weights=True)
    return list(map(name_of, steps))
