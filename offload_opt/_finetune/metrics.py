"""A run's figures: `metrics.jsonl`, TensorBoard's events, and a plot of the loss."""

import contextlib
import json
import math
import pathlib
from collections.abc import Callable, Iterator, Mapping

from matplotlib.figure import Figure
from tensorboardX import SummaryWriter

Log = Callable[[int, Mapping[str, float]], None]
_LINES = "metrics.jsonl"


def _rows(out: pathlib.Path) -> Iterator[dict[str, float]]:
    with (
        contextlib.suppress(FileNotFoundError),
        (out / _LINES).open(encoding="utf-8-sig", errors="replace") as file,
    ):
        for line in file:
            with contextlib.suppress(ValueError):  # A kill can cut the last line short.
                yield json.loads(line)


@contextlib.contextmanager
def recording(out: pathlib.Path, start: int) -> Iterator[Log]:
    """Keeps the figures up to step `start`. Later ones belong to steps that will run again."""
    draft = out / "metrics.tmp"
    with draft.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in _rows(out) if row["step"] <= start)
    draft.replace(out / _LINES)
    # A relative path with a colon would be taken for a bucket.
    board = SummaryWriter(str(out.absolute() / "tensorboard"), purge_step=start + 1, flush_secs=10)
    with board, (out / _LINES).open("a") as file:

        def log(step: int, figures: Mapping[str, float]) -> None:
            finite = {name: x for name, x in figures.items() if math.isfinite(x)}
            print(
                json.dumps({"step": step} | dict.fromkeys(figures) | finite), file=file, flush=True
            )
            for name, value in finite.items():
                board.add_scalar(name, value, step)

        yield log


def plot(out: pathlib.Path) -> None:
    rows = [row for row in _rows(out) if row["loss"] is not None]
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss")
    axes.plot([row["step"] for row in rows], [row["loss"] for row in rows])
    figure.savefig(out / "loss.png", dpi=120)
