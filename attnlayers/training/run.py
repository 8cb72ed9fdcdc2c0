"""What every kind of training run shares: its folder, its record, resuming, and the rhythm of checkpoints."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

import torch
from accelerate import Accelerator
from filelock import FileLock, Timeout
from torch import Tensor

from ..storage import remove_partials
from .checkpoint import CHECKPOINT, AnyRecipe, Record, differences, load_checkpoint, save_checkpoint
from .progress import Reporter

CHECKPOINT_SECONDS = 120

Item = TypeVar("Item")


class Run(Generic[AnyRecipe]):
    """A run in the folder ``out``. A subclass sets ``record``, from `stored` if there is something to resume."""

    record: Record[AnyRecipe]

    def __init__(self, recipe: AnyRecipe, out: Path, accelerator: Accelerator, reporter: Reporter) -> None:
        self.recipe: AnyRecipe = recipe
        self.out, self.accelerator, self.reporter = out, accelerator, reporter
        self.main = accelerator.is_main_process
        self.saved_at = time.monotonic()

    def state(self) -> Mapping[str, Tensor]:
        """Every tensor that the next step depends on."""
        raise NotImplementedError

    def stored(self) -> tuple[Record[AnyRecipe], dict[str, Tensor]] | None:
        """The record and the state to resume from, if any. Another recipe's run is refused."""
        if not (self.out / CHECKPOINT).exists():
            if (self.out / "model").exists():
                raise ValueError(f"{self.out}: holds a model but no checkpoint to resume from; choose another --out")
            return None
        record, state = load_checkpoint(self.out / CHECKPOINT)
        if record.step and type(record.recipe) is type(self.recipe):
            self.recipe = self.continuing(record.recipe)
        if not (changes := differences(record.recipe, self.recipe)):
            self.reporter.say(f"Resuming at step {record.step} of {record.steps}")
            return record, state
        if record.step == 0:  # a run that never took a step has nothing to lose
            return None
        raise ValueError(f"{self.out}: holds a run of another recipe ({'; '.join(changes)}); choose another --out")

    def protect(self, *patterns: str) -> None:
        """Refuse a folder that is no run's, if it has files of the names that this run would write."""
        if not (self.out / CHECKPOINT).exists():
            for path in (path for pattern in patterns for path in self.out.glob(pattern)):
                raise ValueError(f"{path}: would be replaced by the run's own results; choose another --out")

    def continuing(self, stored: AnyRecipe) -> AnyRecipe:
        """This run's recipe, with what it leaves open as the stored run has settled it."""
        return self.recipe

    def bind(self, fingerprint: str) -> None:
        """Tie the run to its images, unless it has already learned from others."""
        if self.record.step and self.record.images != fingerprint:
            raise ValueError(
                f"{self.out}: holds a run on other images or labels, or of another loss; choose another --out"
            )
        self.record.images = fingerprint

    @contextmanager
    def owning(self, *folders: Path) -> Iterator[None]:
        """Lock the run's folder, and clear it and these others of what a killed run left."""
        if not self.main:
            yield
            return
        self.out.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.out / ".lock", timeout=0):
                for folder in (self.out, self.out / "model", *folders):
                    remove_partials(folder)
                yield
        except Timeout:
            raise ValueError(f"{self.out}: another training run is using this folder") from None

    def steps(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the item of each step, for which the caller learns and calls `advance`. Checkpoints fall between."""
        self.began = time.monotonic()
        for item in items:
            yield item
            if time.monotonic() - self.saved_at > CHECKPOINT_SECONDS:
                self.checkpoint()
            self.began = time.monotonic()

    def advance(self, loss: float, rate: float) -> None:
        self.record.step += 1
        self.record.seconds += time.monotonic() - self.began
        self.reporter.advance(self.record.step, loss, rate)

    def checkpoint(self) -> None:
        if self.main:
            save_checkpoint(self.out / CHECKPOINT, self.record, self.state())
        self.saved_at = time.monotonic()


def seed_step(*key: int) -> None:
    """Seed PyTorch by the run's seed and the step, so that no generator's state needs saving."""
    torch.manual_seed(hash(key) % 2**32)
