"""A run's figures: `metrics.jsonl`, TensorBoard's events, a plot of the loss, and wandb."""

import contextlib
import json
import math
import pathlib
import time
from collections.abc import Iterable, Iterator, Mapping

from matplotlib.figure import Figure
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog  # pyright: ignore

from offload_opt.llm.console import one_line, say
from offload_opt.llm.run.reporting import Wandb
from offload_opt.llm.settings import Common

_LINES = "metrics.jsonl"


def _rows(out: pathlib.Path) -> Iterator[dict[str, float]]:
    with (
        contextlib.suppress(FileNotFoundError),
        (out / _LINES).open(encoding="utf-8-sig", errors="replace") as file,
    ):
        for line in file:
            with contextlib.suppress(ValueError):  # A kill can cut the last line short.
                yield json.loads(line)


def losses(out: pathlib.Path) -> list[float]:
    return [math.nan if row["loss"] is None else row["loss"] for row in _rows(out)]


class Metrics:
    """A figure that cannot be written is never worth the run, so that only warns, once."""

    def __init__(self, settings: Common, start: int) -> None:
        """Keeps the figures up to step `start`. Later ones belong to steps that will run again."""
        self._out = out = settings.out
        self._board, self._wandb, self._has_warned = None, None, False
        with self._trying():
            self._rewrite(row for row in _rows(out) if row["step"] <= start)
            (out / "tensorboard").mkdir(exist_ok=True)
            # `SummaryWriter` writes on a thread, and hangs once an error has ended that.
            self._board = EventsWriter(str(out.absolute() / "tensorboard/events"))
            self._write_event(start + 1, session_log=SessionLog(status=SessionLog.START))
        with self._trying():
            self._wandb = Wandb(settings, start) if settings.report_to else None

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        finite = {name: x for name, x in figures.items() if math.isfinite(x)}
        with self._trying():
            with (self._out / _LINES).open("a") as file:
                print(json.dumps({"step": step} | dict.fromkeys(figures) | finite), file=file)
            self._send(step, finite)

    def amend(self, step: int, figures: Mapping[str, float]) -> None:
        """Adds to the line of a step that is logged already."""
        finite = {name: x for name, x in figures.items() if math.isfinite(x)}
        with self._trying():
            self._rewrite(row | finite if row["step"] == step else row for row in _rows(self._out))
            self._send(step, finite)

    def _send(self, step: int, figures: Mapping[str, float]) -> None:
        if self._wandb:
            self._wandb.log(step, figures)
        for name, value in figures.items():
            self._write_event(step, summary=summary.scalar(name, value))

    def close(self) -> None:
        if self._wandb:
            self._wandb.close()
        with self._trying():
            if self._board:
                self._board.close()
            rows = [row for row in _rows(self._out) if row["loss"] is not None]
            figure = Figure(figsize=(6, 3.5), layout="constrained")
            axes = figure.add_subplot(xlabel="step", ylabel="training loss")
            axes.plot([row["step"] for row in rows], [row["loss"] for row in rows])
            figure.savefig(self._out / "loss.png", dpi=120)

    def _rewrite(self, rows: Iterable[Mapping[str, float]]) -> None:
        draft = self._out / "metrics.tmp"
        with draft.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        draft.replace(self._out / _LINES)

    def _write_event(self, step: int, **content: object) -> None:
        if self._board:
            self._board.write_event(Event(wall_time=time.time(), step=step, **content))
            self._board.flush()

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                say(f"\nWarning: cannot write the metrics in {self._out}: {one_line(error)}")
            self._has_warned = True
