"""What a training run shows while it runs: lines, a progress bar and TensorBoard's curves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from torch.utils.tensorboard import SummaryWriter

from ..terminal import console, plain, progress_bar
from .checkpoint import Record, ValidationPoint

Item = TypeVar("Item")
OnLog = Callable[[int, dict[str, float]], object]


@dataclass
class Interval:
    """Some consecutive steps. Validation and checkpoints are not part of their time."""

    losses: list[float] = field(default_factory=list)
    patches: int = 0  # of all processes; the single-image GAN has none
    seconds: float = 0.0
    waited: float = 0.0  # the seconds that passed until each step had its batch

    def rate(self, count: float) -> float:
        return count / max(self.seconds, 1e-9)  # some clocks tick only every 16 ms

    def speed(self) -> str:
        if not self.patches:
            return f"{self.rate(len(self.losses)):,.1f} steps/s"
        return f"{self.rate(self.patches):,.1f} patches/s, {self.rate(self.waited):.0%} waiting for data"


class Reporter(ExitStack):
    """Only the main process's reporter prints or writes."""

    def __init__(self, main: bool, quiet: bool = False, on_log: OnLog | None = None) -> None:
        super().__init__()
        self.main, self.console = main, console(quiet=quiet or not main)
        self.bar = progress_bar(self.console)
        self.board: SummaryWriter | None = None
        self.on_log, self.speed = on_log, ""

    def say(self, text: str) -> None:
        self.console.print(plain(text))

    def track(self, items: Sequence[Item], description: str) -> Iterator[Item]:
        """Yield the items of some work before the first step, under a progress bar of its own."""
        with progress_bar(self.console) as bar:
            yield from bar.track(items, description=description)

    def start(self, record: Record, out: Path) -> None:
        self.task = self.bar.add_task("starting", completed=record.step, total=record.steps)
        if self.main:
            self.enter_context(self.bar)
            board = SummaryWriter(str(out / "tensorboard"), purge_step=record.step + 1, flush_secs=5)
            self.board = self.enter_context(board)

    def advance(self, step: int, interval: Interval | None) -> None:
        """Move the bar. Without an ``interval``, its text stays as it is."""
        self.bar.update(self.task, completed=step)
        if interval is not None:
            self.speed = interval.speed()
            self.bar.update(self.task, description=f"step {step}, loss {fmean(interval.losses):.4f}, {self.speed}")

    def log(self, step: int, interval: Interval, learning_rate: float) -> None:
        scalars = {"loss": fmean(interval.losses), "lr": learning_rate}
        scalars["steps_per_second"] = interval.rate(len(interval.losses))
        if interval.patches:
            scalars["patches_per_second"] = interval.rate(interval.patches)
            scalars["waiting_for_data"] = interval.rate(interval.waited)
        self._write(step, "train", scalars)

    def score(self, score: ValidationPoint, name: str, meaning: str, metrics: Mapping[str, float] = {}) -> None:
        others = "".join(f", {metric} {value:.4g}" for metric, value in metrics.items())
        speed = f" ({self.speed})" if self.speed else ""
        self.say(f"step {score.step}: {score.psnr:.3f} dB{others} {meaning}{speed}")
        self._write(score.step, name, {"psnr": score.psnr, **metrics})

    def _write(self, step: int, group: str, scalars: Mapping[str, float]) -> None:
        if self.board is None:
            return
        values = {f"{group}/{name}": value for name, value in scalars.items()}
        for name, value in values.items():
            self.board.add_scalar(name, value, step)
        if self.on_log is not None:
            self.on_log(step, values)
