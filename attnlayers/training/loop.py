"""The super-resolution training run."""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout
from torch import Tensor

from ..analysis.metrics import psnr
from ..imaging.bicubic import enlarge
from ..pretrained.loading import from_pretrained
from ..pretrained.saved import config_of, empty_network, fill, save_pretrained
from ..storage import remove_partials
from .batches import Batches
from .checkpoint import CHECKPOINT, Record, Score, differences, load_checkpoint, save_checkpoint
from .data import Patches
from .images import Images
from .learner import Learner, under
from .pictures import draw_comparison, draw_curve
from .progress import Reporter
from .recipe import Recipe
from .start import starting_model
from .store import Store

CHECKPOINT_SECONDS = 120
CACHE = ".decoded-images"
_PERFECT_PSNR = 100.0  # stands in for the infinite score of a flat validation image


def train(recipe: Recipe, data: Path, out: Path, validation: Path | None = None) -> Record:
    """Train in the folder ``out``, or resume there. ``out/model`` holds the best weights so far."""
    accelerator = Accelerator(
        mixed_precision="no",  # the recipe decides precision and accumulation, not the launcher
        gradient_accumulation_steps=1,
        cpu=not torch.accelerator.is_available(),
        kwargs_handlers=[
            InitProcessGroupKwargs(timeout=timedelta(hours=6)),  # the others wait while one checks the images
            DistributedDataParallelKwargs(find_unused_parameters=True),  # CARN's upsamplers for other scales
        ],
    )
    for _, phase in recipe.phases():
        if phase.data.batch % accelerator.num_processes:
            raise ValueError(f"a batch of {phase.data.batch} cannot be shared by {accelerator.num_processes} processes")
    if out.resolve().is_relative_to(data.resolve()):
        raise ValueError(f"{out}: the run's folder must be outside the images' folder, or its pictures would be read")
    with Reporter(accelerator.is_main_process) as reporter:
        run = Run(recipe, out, accelerator, reporter)
        images = Images(data, validation, run.scales, Store(out / CACHE))
        with _owning(out, accelerator):
            run.use(images)
            return run.complete()


@contextmanager
def _owning(out: Path, accelerator: Accelerator) -> Iterator[None]:
    if not accelerator.is_main_process:
        yield
        return
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", timeout=0):
            for folder in (out, out / "model", out / CACHE):
                remove_partials(folder)
            yield
    except Timeout:
        raise ValueError(f"{out}: another training run is using this folder") from None


class Run:
    def __init__(self, recipe: Recipe, out: Path, accelerator: Accelerator, reporter: Reporter) -> None:
        self.recipe, self.out, self.accelerator, self.reporter = recipe, out, accelerator, reporter
        self.main = accelerator.is_main_process
        path = out / CHECKPOINT
        if not path.exists() and (out / "model").exists():
            raise ValueError(f"{out}: holds a model but no checkpoint to resume from; choose another --out")
        record, state = load_checkpoint(path) if path.exists() else (None, {})
        changes = [] if record is None else differences(record.recipe, recipe)
        if record is None or (changes and record.step == 0):  # a run that never took a step has nothing to lose
            model = starting_model(recipe, reporter.say)
            self.record = Record(recipe, config_of(model), images="", steps=recipe.steps or 0)
            self.learner = Learner(model, recipe, accelerator)
        elif changes:
            raise ValueError(f"{out}: holds a run of another recipe ({'; '.join(changes)}); choose another --out")
        else:
            model, self.record = fill(empty_network(path, record.config), path, under(state, "model")), record
            self.learner = Learner(model, recipe, accelerator)
            self.learner.load(state)
            reporter.say(f"Resuming at step {record.step} of {record.steps}")
        self.scales = list(recipe.data.scales or [model.scale])
        if not set(self.scales) <= set(model.settings.get("scales", [model.scale])):
            raise ValueError(f"data.scales={self.scales} has a scale that the model lacks")

    def use(self, images: Images) -> None:
        apart = (
            "which also validate"
            if images.held_out is images.training
            else f"and {len(images.held_out)} to validate on"
        )
        self.reporter.say(f"Checking {len(images.training)} images to train on, {apart}")
        with self.accelerator.main_process_first():
            skipped = images.check(
                max(phase.data.patch for _, phase in self.recipe.phases()), self.recipe.data.skip_small
            )
            if images.problems:
                *others, last = dict.fromkeys(images.problems)
                for problem in others:
                    self.reporter.say(problem)
                raise ValueError(last + f" (and the {len(others)} above)" * bool(others))
        if skipped:
            self.reporter.say(f"Skipping {skipped} images that are too small")
        fingerprint = images.fingerprint()
        if self.record.step and self.record.images != fingerprint:
            raise ValueError(f"{self.out}: holds a run on other images; choose another --out")
        self.record.images = fingerprint
        self.patches = Patches(images, self.learner.model.in_chans, self.recipe.seed)
        self.pairs = self.patches.validation_pairs(self.recipe.data, self.learner.model.scale)

    def complete(self) -> Record:
        record, recipe = self.record, self.recipe
        if recipe.minutes is not None and not record.steps:
            record.steps = self._steps_within(recipe.minutes * 60)
        self.reporter.say(f"{record.steps} steps in {recipe.precision} on {self.accelerator.device}")
        self.reporter.start(record, self.out)
        if record.step == 0:
            record.scores.clear()
            self._validate()
        self._publish()
        saved = began = time.monotonic()
        for inputs, targets in self._batches(record.steps).load(record.step, self.accelerator):
            rate = recipe.schedule.factor(record.step, record.steps)
            loss = self.learner.step(inputs, targets, recipe.phase(record.step, record.steps).loss, record.step, rate)
            record.step += 1
            record.seconds += time.monotonic() - began
            self.reporter.advance(record.step, loss, rate * recipe.optimizer.lr)
            if record.step % recipe.validate_every == 0 or record.step == record.steps:
                self._validate()
                self._publish()
            elif time.monotonic() - saved > CHECKPOINT_SECONDS:
                self._checkpoint()
                saved = time.monotonic()
            began = time.monotonic()
        self.accelerator.wait_for_everyone()
        if self.main:
            self._conclude()
        self.accelerator.end_training()
        return record

    def _batches(self, steps: int) -> Batches:
        return Batches(self.patches, self.recipe, steps, self.accelerator.process_index, self.accelerator.num_processes)

    def _steps_within(self, seconds: float) -> int:
        """Time a few steps of each phase, undo them, and count how many fit."""
        start = {key: value.clone() for key, value in self.learner.state().items()}
        per_step, batches = 0.0, self._batches(1000)
        for (fraction, phase), index in zip(self.recipe.phases(), (0, 999), strict=False):
            step = partial(self.learner.step, *batches[index], phase.loss, 0, 0.0)
            step()  # compiles
            per_step += fraction * median(_seconds(step) for _ in range(5))
        self.learner.load(start)
        per_step += _seconds(self._score, self.learner.average) / self.recipe.validate_every
        return broadcast_object_list([max(1, int(seconds / per_step))])[0]

    @torch.no_grad()
    def _score(self, upscaler: Callable[[Tensor], Tensor]) -> float:
        device, scale = self.accelerator.device, self.learner.model.scale
        scores = (psnr(upscaler(image[None].to(device))[0], truth, scale) for image, truth in self.pairs)
        return mean(min(score, _PERFECT_PSNR) for score in scores)

    def _validate(self) -> None:
        if self.main:
            score = Score(self.record.step, self._score(self.learner.average))
            if math.isnan(score.psnr):
                raise ValueError(f"training diverged by step {score.step}; start again with a lower optimizer.lr")
            self.record.scores.append(score)
            self._checkpoint()
            self.reporter.score(score)

    def _publish(self) -> None:
        """Save the average if it is the best so far. It follows the checkpoint, so a resume can redo it."""
        if self.main and self.record.best().step == self.record.step:
            save_pretrained(self.learner.average, self.out / "model")

    def _checkpoint(self) -> None:
        if self.main:
            save_checkpoint(self.out / CHECKPOINT, self.record, self.learner.state())

    @torch.no_grad()
    def _conclude(self) -> None:
        best, (image, truth) = from_pretrained(self.out / "model"), self.pairs[0]
        bicubic = partial(enlarge, scale=best.scale)
        baseline = self._score(bicubic)
        draw_curve(self.record, baseline, self.out / "curve.png")
        panels = {"bicubic": bicubic(image), "trained": best(image[None])[0], "original": truth}
        draw_comparison(panels, self.out / "before-after.png")
        shutil.rmtree(self.out / CACHE, ignore_errors=True)
        self.reporter.verdict(self.record, baseline, self.out / "model")


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began
