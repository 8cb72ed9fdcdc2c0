"""The super-resolution training run."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from statistics import mean, median

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout
from torch import Tensor

from ..analysis.metrics import psnr
from ..imaging.bicubic import enlarge
from ..models.network import Network
from ..models.variants import create_model
from ..pretrained.loading import from_pretrained
from ..pretrained.saved import config_of, empty_network, fill, save_pretrained
from ..storage import remove_partials
from .checkpoint import CHECKPOINT, Record, Score, differences, load_checkpoint, save_checkpoint
from .data import Originals, Patches, split_images, validation_pair
from .learner import Learner, under
from .progress import Reporter
from .recipe import Phase, Recipe

CHECKPOINT_SECONDS = 120
_PERFECT_PSNR = 100.0  # stands in for the infinite score of a flat validation image


def train(recipe: Recipe, data: Path, out: Path, validation: Path | None = None) -> Record:
    """Train in the folder ``out``, or resume there. ``out/model`` holds the best weights so far."""
    accelerator = Accelerator(mixed_precision="no")  # the recipe decides precision, not the launcher
    for _, phase in recipe.phases():
        if phase.data.batch % accelerator.num_processes:
            raise ValueError(f"a batch of {phase.data.batch} cannot be shared by {accelerator.num_processes} processes")
    files = split_images(data, validation)
    with Reporter(quiet=not accelerator.is_main_process) as reporter:
        run = Run(recipe, out, accelerator, reporter)
        out.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out / ".lock", timeout=0)
        try:
            with lock if accelerator.is_main_process else nullcontext():
                if accelerator.is_main_process:
                    remove_partials(out / "model")
                    remove_partials(out)
                run.read_images(*files)
                return run.complete()
        except Timeout:
            raise ValueError(f"{out}: another training run is using this folder") from None


class Run:
    def __init__(self, recipe: Recipe, out: Path, accelerator: Accelerator, reporter: Reporter) -> None:
        self.recipe, self.out, self.accelerator, self.reporter = recipe, out, accelerator, reporter
        if (out / CHECKPOINT).exists():
            self._resume()
        elif (out / "model").exists():
            raise ValueError(f"{out}: holds a model but no checkpoint to resume from; choose another --out")
        else:
            self._start()

    def _start(self) -> None:
        torch.manual_seed(self.recipe.seed)
        model = create_model(self.recipe.model, **self.recipe.settings)
        if self.recipe.init is not None:
            left = reuse_weights(model, from_pretrained(self.recipe.init))
            self.reporter.say(f"Starting from {self.recipe.init}; new tensors: {', '.join(left) or 'none'}")
        self.learner = Learner(model, self.recipe, self.accelerator)
        self.record = Record(self.recipe, config_of(model), images="", steps=self.recipe.steps or 0)

    def _resume(self) -> None:
        path = self.out / CHECKPOINT
        self.record, state = load_checkpoint(path)
        if changes := differences(self.record.recipe, self.recipe):
            raise ValueError(f"{self.out}: holds a run of another recipe ({'; '.join(changes)}); choose another --out")
        model = fill(empty_network(path, self.record.config), path, under(state, "model"))
        self.learner = Learner(model, self.recipe, self.accelerator)
        self.learner.load(state)
        self.reporter.say(f"Resuming at step {self.record.step} of {self.record.steps}")

    def read_images(self, training: list[Path], held_out: list[Path]) -> None:
        model = self.learner.model
        self.reporter.say(
            f"Reading {len(training)} images to train on, "
            + ("which also validate" if held_out is training else f"and {len(held_out)} to validate on")
        )
        side = model.scale * max(phase.data.patch for _, phase in self.recipe.phases())
        originals, held = Originals(training, side, self.out), Originals(held_out, 3 * model.scale, self.out)
        if problems := list(dict.fromkeys(originals.problems + held.problems)):
            for problem in problems[1:]:
                self.reporter.say(problem)
            raise ValueError(problems[0] + (f" (and the {len(problems) - 1} above)" if problems[1:] else ""))
        fingerprint = f"{originals.fingerprint}/{held.fingerprint}"
        if self.record.images not in ("", fingerprint):
            raise ValueError(f"{self.out}: holds a run on other images; choose another --out")
        self.record.images = fingerprint
        self.patches = Patches(originals.images, model.scale, model.in_chans, self.recipe.seed)
        self.pairs = [validation_pair(image, model.scale, model.in_chans) for image in held.images]

    def complete(self) -> Record:
        record, recipe = self.record, self.recipe
        if recipe.minutes is not None and not record.steps:
            record.steps = self._steps_within(recipe.minutes * 60)
        self.reporter.say(f"{record.steps} steps in {recipe.precision} on {self.accelerator.device}")
        if not record.scores:
            self._validate()
        self._publish()
        self.reporter.start(record.step, record.steps)
        saved = time.monotonic()
        while record.step < record.steps:
            began = time.monotonic()
            rate = recipe.schedule.factor(record.step, record.steps)
            loss = self._step(recipe.phase(record.step, record.steps), record.step, rate)
            record.step += 1
            record.seconds += time.monotonic() - began
            self.reporter.advance(loss)
            if record.step % recipe.validate_every == 0 or record.step == record.steps:
                self._validate()
                self._publish()
            elif time.monotonic() - saved > CHECKPOINT_SECONDS:
                self._checkpoint()
                saved = time.monotonic()
        if self.accelerator.is_main_process:
            bicubic = self._score(lambda image: enlarge(image, self.learner.model.scale))
            self.reporter.verdict(record, bicubic, self.out / "model")
        self.accelerator.wait_for_everyone()
        return record

    def _step(self, phase: Phase, step: int, rate: float) -> float:
        rank, processes = self.accelerator.process_index, self.accelerator.num_processes
        torch.manual_seed(hash((self.recipe.seed, step, rank)) % 2**32)  # so no generator state needs saving
        inputs, targets = self.patches.batch(phase.data, step, range(rank, phase.data.batch, processes))
        return self.learner.step(inputs, targets, phase.loss, step, rate)

    def _steps_within(self, seconds: float) -> int:
        """Time a few steps of each phase, undo them, and count how many fit."""
        start = {key: value.clone() for key, value in self.learner.state().items()}
        per_step = 0.0
        for fraction, phase in self.recipe.phases():
            self._step(phase, 0, 0.0)  # compiles
            per_step += fraction * median(_seconds(self._step, phase, step, 0.0) for step in range(5))
        self.learner.load(start)
        per_step += _seconds(self._score, self.learner.average) / self.recipe.validate_every
        return broadcast_object_list([max(1, int(seconds / per_step))])[0]

    @torch.no_grad()
    def _score(self, upscaler: Callable[[Tensor], Tensor]) -> float:
        device, scale = self.accelerator.device, self.learner.model.scale
        scores = (psnr(upscaler(image[None].to(device))[0], truth, scale) for image, truth in self.pairs)
        return mean(min(score, _PERFECT_PSNR) for score in scores)

    def _validate(self) -> None:
        if self.accelerator.is_main_process:
            score = Score(self.record.step, self._score(self.learner.average))
            if math.isnan(score.psnr):
                raise ValueError(f"training diverged by step {score.step}; start again with a lower optimizer.lr")
            self.record.scores.append(score)
            self._checkpoint()
            self.reporter.say(f"step {score.step}: {score.psnr:.3f} dB on the validation images")

    def _publish(self) -> None:
        """Save the average if it is the best so far. It follows the checkpoint, so a resume can redo it."""
        if self.accelerator.is_main_process and self.record.best().step == self.record.step:
            save_pretrained(self.learner.average, self.out / "model")

    def _checkpoint(self) -> None:
        if self.accelerator.is_main_process:
            save_checkpoint(self.out / CHECKPOINT, self.record, self.learner.state())


def reuse_weights(model: Network, source: Network) -> list[str]:
    """Copy the tensors of ``source`` that fit ``model`` by name and shape, and list the rest of its own."""
    if type(source) is not type(model):
        raise ValueError(f"init is a {type(source).__name__}, which cannot start a {type(model).__name__}")
    own = model.state_dict()
    fitting = {key: x for key, x in source.state_dict().items() if key in own and own[key].shape == x.shape}
    model.load_state_dict(fitting, strict=False)
    return [key for key in own if key not in fitting]


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began
