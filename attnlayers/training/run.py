"""What every kind of training run shares: its folder, its record, resuming, and when checkpoints are written."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Generic, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from filelock import FileLock, Timeout
from torch import Tensor, nn

from ..acceleration import HALF_PRECISIONS
from ..devices import float32_precision, has_tf32
from ..imaging.items import seed_item
from ..pretrained.saved import WEIGHTS
from ..storage import remove_partials
from .checkpoint import CHECKPOINT, AnyRecipe, Record, differences, load_checkpoint, save_checkpoint
from .progress import Interval, Reporter

CHECKPOINT_SECONDS = 120
INTERVAL_STEPS = 20  # how often the losses are read from a GPU, and the curves get a point
_ORIGINS = {
    "model": "another model or other starting weights",
    "data": "other items in its Dataset",
    "val": "other items in its validation Dataset",
}

Item = TypeVar("Item")


class Run(Generic[AnyRecipe]):
    """A run in the folder ``out``. A subclass sets ``record``, from `stored` if there is something to resume."""

    record: Record[AnyRecipe]

    def __init__(
        self,
        recipe: AnyRecipe,
        out: Path,
        accelerator: Accelerator,
        device: torch.device,
        reporter: Reporter,
        force_resume: bool = False,
    ) -> None:
        self.recipe: AnyRecipe = recipe
        self.out, self.accelerator, self.device, self.reporter = out, accelerator, device, reporter
        self.force_resume, self.interval = force_resume, Interval()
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
        changes = differences(record.recipe, self.recipe)
        if record.step and changes:
            raise ValueError(f"{self.out}: holds a run of another recipe ({'; '.join(changes)}); choose another --out")
        if not record.step and not changes:
            self.reporter.say("Resuming at step 0")
        return (record, state) if record.step else None  # a run that never took a step has nothing to lose

    def protect(self, *patterns: str) -> None:
        """Raise a ValueError if the folder holds no run, but has files that this run would replace."""
        if not (self.out / CHECKPOINT).exists():
            for path in (path for pattern in patterns for path in self.out.glob(pattern)):
                raise ValueError(f"{path}: would be replaced by the run's own results; choose another --out")

    def continuing(self, stored: AnyRecipe) -> AnyRecipe:
        """Return this run's recipe, with the keys that it leaves open taken from the stored one."""
        return self.recipe

    def check_origin(self, origin: str, fingerprint: str | None) -> None:
        """Record a fingerprint of something that the run begins with, or compare it with the recorded one.

        A script that has no seed builds other weights or items each time, and so its user can overrule this.
        """
        if fingerprint is None:
            return
        if not self.record.step:
            self.record.origins[origin] = fingerprint
        elif self.record.origins.get(origin, fingerprint) != fingerprint and not self.force_resume:
            raise ValueError(
                f"{self.out}: holds another run, which began with {_ORIGINS[origin]}; choose another --out, "
                "or go on with that run by force_resume=True or --force-resume"
            )

    def bind(self, fingerprint: str, optimizer: str = "") -> None:
        """Record the run's images and its own optimiser, or raise a ValueError if it has learned with others."""
        record = self.record
        if record.step and record.images != fingerprint:
            raise ValueError(
                f"{self.out}: holds a run on other images or labels, or of another loss; choose another --out"
            )
        if record.step and record.optimizer != optimizer:
            earlier = record.optimizer or "the recipe's"
            raise ValueError(f"{self.out}: holds a run of another optimiser, {earlier}; choose another --out")
        record.images, record.optimizer = fingerprint, optimizer
        if record.step:
            ending = f": the run is finished, and {self.out / 'model'} stays as it is" if self.is_concluded() else ""
            self.reporter.say(f"Resuming at step {record.step} of {record.steps}{ending}")

    def is_concluded(self) -> bool:
        return self.record.is_concluded and (self.out / "model" / WEIGHTS).exists()

    def conclude(self) -> None:
        self.record.is_concluded = True
        self.checkpoint()

    @contextmanager
    def owning(self, *subfolders: str) -> Iterator[None]:
        """Lock the run's folder, and clear it and these patterns of what a killed run left. Read it only inside."""
        with _locked(self.out) if self.main else nullcontext():
            if self.main:
                for folder in [self.out, *(x for pattern in ("model", *subfolders) for x in self.out.glob(pattern))]:
                    remove_partials(folder)
            self.accelerator.wait_for_everyone()
            yield
            self.accelerator.wait_for_everyone()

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


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """If the folder is new and nothing gets written, it is deleted again."""
    is_new, lock = not folder.exists(), FileLock(folder / ".lock", timeout=0)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(f"{folder}: another training run is using this folder") from None
    try:
        yield
    finally:
        with suppress(OSError):
            if is_new and all(path.name == ".lock" for path in folder.iterdir()):
                (folder / ".lock").unlink()
                folder.rmdir()
        lock.release()


def distributed(module: nn.Module, accelerator: Accelerator, has_unused_parameters: bool = False) -> nn.Module:
    """Wrap a module so that the processes share its gradients. Searching for unused parameters slows every step."""
    accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=has_unused_parameters)
    return accelerator.prepare_model(module, device_placement=False)


def seed_step(*key: int) -> None:
    """Seed by the run's seed and the step, so that no generator's state needs saving."""
    seed_item(*key)
    if torch.accelerator.is_available():
        torch.manual_seed(torch.initial_seed())


def training_precision(device: torch.device) -> AbstractContextManager:
    """A training step uses TF32 for its float32 products, on a GPU that has it."""
    return float32_precision(tf32=True) if has_tf32(device) else nullcontext()


def describe_precision(dtype: torch.dtype, device: torch.device) -> str:
    for name, half in HALF_PRECISIONS.items():
        if dtype == half:
            return f"{name} and TF32" if has_tf32(device) else name
    return "float32 with TF32 products" if has_tf32(device) else "float32"
