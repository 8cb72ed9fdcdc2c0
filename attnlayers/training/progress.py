"""What a training run shows."""

from pathlib import Path
from typing import Self

from ..terminal import console, plain, progress_bar
from .checkpoint import Record


class Reporter:
    def __init__(self, quiet: bool) -> None:
        self.console = console(quiet=quiet)
        self.bar = progress_bar(self.console)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    def say(self, text: str) -> None:
        self.console.print(plain(text))

    def start(self, step: int, steps: int) -> None:
        self.step = step
        self.task = self.bar.add_task("starting", completed=step, total=steps)
        self.bar.start()

    def advance(self, loss: float) -> None:
        self.step += 1
        self.bar.update(self.task, completed=self.step, description=f"step {self.step}, loss {loss:.4f}")

    def verdict(self, record: Record, bicubic: float, model: Path) -> None:
        best, start = record.best(), record.scores[0]
        self.say(f"Validation PSNR: bicubic {bicubic:.3f} dB, start {start.psnr:.3f} dB, best {best.psnr:.3f} dB")
        if best.step == 0:
            self.say(f"Nothing improved on the start, so {model} holds the starting weights")
        else:
            self.say(f"{model} holds the weights of step {best.step}")
