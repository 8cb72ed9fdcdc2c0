"""What a training run shows while it runs: lines, a progress bar and TensorBoard's curves."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from torch.utils.tensorboard import SummaryWriter

from ..terminal import console, plain, progress_bar
from .checkpoint import Record, Score

_STEPS_A_POINT = 20

Item = TypeVar("Item")


class Reporter(ExitStack):
    """Only the main process's reporter prints or writes."""

    def __init__(self, main: bool, quiet: bool = False) -> None:
        super().__init__()
        self.main, self.console = main, console(quiet=quiet or not main)
        self.bar = progress_bar(self.console)
        self.board: SummaryWriter | None = None
        self.losses: list[float] = []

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
            self.board = self.enter_context(SummaryWriter(str(out / "tensorboard"), purge_step=record.step + 1))

    def advance(self, step: int, loss: float, rate: float) -> None:
        self.bar.update(self.task, completed=step, description=f"step {step}, loss {loss:.4f}")
        if self.board is not None:
            self.losses.append(loss)
            if step % _STEPS_A_POINT == 0 or step == 1:
                self.board.add_scalar("train/loss", sum(self.losses) / len(self.losses), step)
                self.board.add_scalar("train/lr", rate, step)
                self.losses.clear()

    def score(self, score: Score, name: str, meaning: str) -> None:
        self.say(f"step {score.step}: {score.psnr:.3f} dB {meaning}")
        if self.board is not None:
            self.board.add_scalar(f"{name}/psnr", score.psnr, score.step)
