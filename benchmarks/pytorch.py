"""The PyTorch contenders, for the update alone. Each is left out where it cannot run."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any


def contenders(shapes: Sequence[tuple[int, ...]]) -> dict[str, Callable[[], Any]]:
    try:
        torch: Any = importlib.import_module("torch")
    except ImportError:
        return {}

    def stepping(make: Callable[[list[Any]], Any], device: str = "cpu") -> Callable[[], Any]:
        params = [torch.ones(shape, device=device, requires_grad=True) for shape in shapes]
        optimizer = make(params)

        def step() -> None:
            if device != "cpu":  # torchao starts its copies from a backward pass.
                optimizer.zero_grad()
                sum(p.sum() for p in params).backward()  # pyright: ignore[reportAttributeAccessIssue]
            optimizer.step()
            if device != "cpu":
                torch.cuda.synchronize()

        for param in params:
            param.grad = torch.full_like(param, 0.01)
        step()
        return step

    def deepspeed(params: list[Any]) -> Any:
        return importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam(params)

    def torchao(params: list[Any]) -> Any:
        return importlib.import_module("torchao.optim").CPUOffloadOptimizer(
            params, torch.optim.AdamW, fused=True
        )

    builders = {
        "torch fused (CPU only)": lambda: stepping(
            lambda params: torch.optim.AdamW(params, fused=True)
        ),
        "DeepSpeed (CPU only)": lambda: stepping(deepspeed),
        "torchao": lambda: stepping(torchao, "cuda"),
    }
    found = {}
    for name, build in builders.items():
        try:
            found[name] = build()
        except Exception as error:
            print(f"Leaving out {name}: {str(error).partition(chr(10))[0]}", file=sys.stderr)
    return found
