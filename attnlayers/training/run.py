"""What every kind of training run shares: its folder, its record, resuming, and when checkpoints are written."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Generic, TypeVar

import torch
from accelerate import Accelerator
from filelock import FileLock, Timeout
from torch import Tensor

from ..devices import float32_precision, has_tensor_cores
from ..storage import remove_partials
from .checkpoint import CHECKPOINT, AnyRecipe, Record, differences, load_checkpoint, save_checkpoint
from .progress import Interval, Reporter

CHECKPOINT_SECONDS = 120
INTERVAL_STEPS = 20  # how often the losses are read from a GPU, and the curves get a point

Item = TypeVar("Item")


class Run(Generic[AnyRecipe]):
    """A run in the folder ``out``. A subclass sets ``record``, from `stored` if there is something to resume."""

    record: Record[AnyRecipe]

    def __init__(
        self, recipe: AnyRecipe, out: Path, accelerator: Accelerator, device: torch.device, reporter: Reporter
    ) -> None:
        self.recipe: AnyRecipe = recipe
        self.out, self.accelerator, self.device, self.reporter = out, accelerator, device, reporter
        self.interval = Interval()
        self.unread_losses: list[Tensor] = []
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
        """Raise a ValueError if the folder holds no run, but has files that this run would replace."""
        if not (self.out / CHECKPOINT).exists():
            for path in (path for pattern in patterns for path in self.out.glob(pattern)):
                raise ValueError(f"{path}: would be replaced by the run's own results; choose another --out")

    def continuing(self, stored: AnyRecipe) -> AnyRecipe:
        """Return this run's recipe, with the keys that it leaves open taken from the stored one."""
        return self.recipe

    def bind(self, fingerprint: str) -> None:
        """Record the fingerprint of the run's images, or raise a ValueError if it has learned from others."""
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
        """Yield each step's item, and write checkpoints between steps. The caller trains, and then calls `advance`."""
        self.began = time.monotonic()
        for item in items:
            self.interval.waited += time.monotonic() - self.began
            yield item
            if time.monotonic() - self.saved_at > CHECKPOINT_SECONDS:
                self.checkpoint()
            self.began = time.monotonic()

    def advance(self, loss: Tensor, rate: float, patches: int = 0) -> None:
        """Count a step. Reading a loss makes the host wait for a GPU, so there it happens once in an interval."""
        record, interval = self.record, self.interval
        record.step += 1
        self.unread_losses.append(loss)
        ends_interval = record.step % INTERVAL_STEPS == 0 or record.step in (1, record.steps)
        if ends_interval or loss.is_cpu:
            self._read_losses()
        seconds = time.monotonic() - self.began
        record.seconds += seconds
        interval.seconds += seconds
        interval.patches += patches
        self.reporter.advance(record.step, None if self.unread_losses else interval)
        if ends_interval:
            self.reporter.log(record.step, interval, rate)
            self.interval = Interval()

    def _read_losses(self) -> None:
        losses, self.unread_losses = torch.stack(self.unread_losses).tolist(), []
        for step, loss in enumerate(losses, self.record.step - len(losses) + 1):
            if not math.isfinite(loss):
                raise ValueError(f"training diverged at step {step}; start again with a lower optimizer.lr")
        self.interval.losses += losses

    def checkpoint(self) -> None:
        if self.main:
            save_checkpoint(self.out / CHECKPOINT, self.record, self.state())
        self.saved_at = time.monotonic()


def seed_step(*key: int) -> None:
    """Seed PyTorch by the run's seed and the step, so that no generator's state needs saving."""
    torch.manual_seed(hash(key) % 2**32)


def training_precision(device: torch.device) -> AbstractContextManager:
    """A training step uses TF32 for its float32 products, on a GPU that has it."""
    return float32_precision(tf32=True) if has_tensor_cores(device) else nullcontext()


def describe_precision(dtype: torch.dtype, device: torch.device) -> str:
    if dtype == torch.bfloat16:
        return "bf16 and TF32" if has_tensor_cores(device) else "bf16"
    return "float32 with TF32 products" if has_tensor_cores(device) else "float32"
