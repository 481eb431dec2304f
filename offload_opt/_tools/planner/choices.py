"""The ways to train that `plan` compares."""

import dataclasses

from offload_opt._state.options import Options


@dataclasses.dataclass(frozen=True)
class Choice:
    mode: str | None
    """None for no offload."""
    gradients: bool = False
    weights: bool = False
    """Whether each is on the host."""
    compact: bool = False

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

    def code(self, given: Options) -> str:
        options = self.options(given)
        keywords = {
            "select=False": self.mode is None,
            'mode="stream"': self.mode == "stream" and not options.state_bits,
            f'master_dtype="{options.master_dtype}"': options.master_dtype is not None,
            'gradients="host"': options.gradients == "host",
            "state_bits=8": options.state_bits,
        }
        used = [keyword for keyword, is_used in keywords.items() if is_used]
        if used == ["select=False"]:
            return "tx = optimizer"
        return f"tx = offload_opt.offload({', '.join(['optimizer', *used])})" + self.weights * (
            "\nparams = offload_opt.to_host(params)"
            "\n# In the step: grads = jax.grad(loss)(offload_opt.to_device(params), *batch)"
        )


CHOICES = {
    "resident": Choice(None),
    "stream": Choice("stream"),
    "host": Choice("host"),
    "gradients": Choice("host", gradients=True),
    "weights": Choice("host", gradients=True, weights=True),
    "8bit": Choice("stream", compact=True),
    "8bit-gradients": Choice("stream", gradients=True, compact=True),
    "8bit-weights": Choice("stream", gradients=True, weights=True, compact=True),
}
STRATEGIES = ("resident", "stream", "host")
"""Every plan has these. In each ladder below, a choice is slower than the last, and needs less."""
EXACT, COMPACT = ("gradients", "weights"), ("8bit", "8bit-gradients", "8bit-weights")
