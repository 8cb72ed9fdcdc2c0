"""The super-resolution training run."""

import math
import shutil
import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import mean, median

import msgspec
import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor

from ...analysis.figures import draw_comparison, draw_curve, save
from ...analysis.metrics import psnr
from ...fused.twin import fuse
from ...imaging.bicubic import enlarge
from ...models.network import Network, as_network
from ...pretrained.loading import from_pretrained
from ...pretrained.saved import config_of, empty_model, fill, save_pretrained
from ..checkpoint import CHECKPOINT, PERFECT_PSNR, Record, Score
from ..run import Run
from ..schemas import RealMix, SuperresRecipe
from ..state import under
from .batches import Batches
from .data import Patches
from .images import Folders, Images
from .labels import Labels
from .learner import SuperresLearner
from .start import starting_model
from .store import Store

CACHE = ".decoded-images"
LABELS = ".teacher-labels"
CURVE = "curve.png"
COMPARISON = "before-after.png"


class SuperresRun(Run[SuperresRecipe]):
    def train(self, folders: Folders) -> None:
        """``out/model`` holds the best weights so far."""
        self._check(folders)
        model, state = self._open()
        scales = list(self.recipe.data.scales or [model.scale])
        if not set(scales) <= set(model.settings.get("scales", [model.scale])):
            raise ValueError(f"data.scales={scales} has a scale that the model lacks")
        teacher = self._teacher(scales)
        images = Images(folders, scales, Store(self.out / CACHE))
        self._settle_degradation(model, images)
        self.learner = SuperresLearner(model, self.recipe, self.accelerator)
        if state:
            self.learner.load(state)
        with self.owning(self.out / CACHE, self.out / LABELS):
            self._use(images, teacher)
            self._complete()

    def continuing(self, stored: SuperresRecipe) -> SuperresRecipe:
        return self.recipe.settled(stored.mix)

    def state(self) -> Mapping[str, Tensor]:
        return self.learner.state()

    def _check(self, folders: Folders) -> None:
        processes = self.accelerator.num_processes
        for _, phase in self.recipe.phases():
            if phase.data.batch % processes:
                raise ValueError(f"a batch of {phase.data.batch} cannot be shared by {processes} processes")
        if folders.unpaired and self.recipe.teacher is None:
            raise ValueError("--unpaired needs a teacher to label those images; add --set teacher=MODEL")
        if folders.validation_inputs and not folders.validation:
            raise ValueError("--val-inputs needs the folder of their originals as --val")
        if (folders.inputs or folders.validation_inputs) and self.recipe.data.degradation == "real":
            raise ValueError('data.degradation = "real" makes the inputs itself; leave out either it or --inputs')
        if any(self.out.resolve().is_relative_to(folder.resolve()) for folder in folders if folder):
            raise ValueError(
                f"{self.out}: the run's folder must be outside the images' folder, or its pictures would be read"
            )
        self.protect(CURVE, COMPARISON)

    def _open(self) -> tuple[Network, dict[str, Tensor]]:
        """The model, and the state of the run that is resumed, if any."""
        if stored := self.stored():
            (self.record, state), path = stored, self.out / CHECKPOINT
            return fill(empty_model(path, self.record.config), path, under(state, "model")), state
        model = starting_model(self.recipe, self.reporter.say)
        self.record = Record(self.recipe, config_of(model), images="", steps=self.recipe.steps or 0)
        return model, {}

    def _settle_degradation(self, model: Network, images: Images) -> None:
        """A recipe that names no degradation takes the set's own inputs, or else that of the starting model."""
        has_inputs = any(images.training.values())
        earlier = msgspec.convert(model.degradation["settings"], RealMix) if model.degradation else None
        self.recipe = self.record.recipe = self.recipe.settled(earlier, inherit=not has_inputs)
        mix = self.recipe.mix
        model.degradation = {"name": "real", "settings": msgspec.to_builtins(mix)} if mix else None
        lacks_inputs = not all(1 in each for each in (images.training | images.held_out).values())
        if 1 in images.scales and mix is None and lacks_inputs and not images.problems:
            raise ValueError(
                "at scale 1 the bicubic degradation leaves an image as it is, so there is nothing to learn; "
                "add --set data.degradation=real, or name the degraded images with --inputs"
            )
        made_by = "the real degradation" if mix else "MATLAB's bicubic"
        for line in dict.fromkeys(line for each in images.sets for line in each.describe(made_by)):
            self.reporter.say(line)
        if mix and has_inputs:
            self.reporter.say("The recipe's real degradation makes every input, so those of the set are not used")

    def _teacher(self, scales: list[int]) -> Network | None:
        if (name := self.recipe.teacher) is None:
            return None
        if len(scales) > 1:
            raise ValueError(f"a teacher has one scale, so it cannot label for data.scales={scales}")
        return as_network(from_pretrained(name, scale=scales[0]), name)

    def _use(self, images: Images, teacher: Network | None) -> None:
        apart = (
            "which also validate"
            if images.held_out is images.training
            else f"and {len(images.held_out)} to validate on"
        )
        self.reporter.say(f"Checking {len(images.training)} images to train on, {apart}")
        with self.accelerator.main_process_first():
            skipped = images.check(self.recipe.largest_patch, self.recipe.data.skip_small)
            if images.problems:
                *others, last = dict.fromkeys(images.problems)
                for problem in others:
                    self.reporter.say(problem)
                raise ValueError(last + f" (and the {len(others)} above)" * bool(others))
        if skipped:
            self.reporter.say(f"Skipping {skipped} images that are too small")
        channels = self.learner.model.in_chans
        labels = None if teacher is None else Labels(teacher, channels, self.recipe, images, self.out / LABELS)
        self.bind(images.fingerprint() + (labels.fingerprint if labels else ""))
        if labels and not 0 < self.record.step == self.record.steps:  # a finished run has deleted its labels
            self._label(labels)
        self.patches = Patches(images, channels, self.recipe.seed, self.recipe.mix, labels)
        self.pairs = self.patches.validation_pairs(self.recipe.data, self.learner.model.scale)

    def _label(self, labels: Labels) -> None:
        """Have the teacher label what it has not labelled yet. The processes share the work."""
        if labels.too_small:
            self.reporter.say(f"Skipping {labels.too_small} inputs for the teacher that are smaller than a patch")
        missing = broadcast_object_list([labels.missing()])[0]
        self.reporter.say(f"The teacher labels {len(labels.sources)} inputs, of which {len(missing)} are left to do")
        labels.teacher.to(self.accelerator.device)
        share = missing[self.accelerator.process_index :: self.accelerator.num_processes]
        for source in self.reporter.track(share, "labelling"):
            labels.make(source)
        labels.teacher.cpu()
        self.accelerator.wait_for_everyone()

    def _complete(self) -> None:
        record, recipe = self.record, self.recipe
        if recipe.minutes is not None and not record.steps:
            record.steps = self._steps_within(recipe.minutes * 60)
        self.reporter.say(f"{record.steps} steps in {recipe.precision} on {self.accelerator.device}")
        self.reporter.start(record, self.out)
        if record.step == 0:
            record.scores.clear()
            self._validate()
        self._publish()
        share = (self.accelerator.process_index, self.accelerator.num_processes)
        batches = Batches(self.patches, recipe, record.steps, *share)
        for inputs, targets in self.steps(batches.load(record.step, self.accelerator)):
            rate = recipe.schedule.factor(record.step, record.steps)
            loss = self.learner.step(inputs, targets, recipe.phase(record.step, record.steps).loss, record.step, rate)
            self.advance(loss, rate * recipe.optimizer.lr)
            if record.step % recipe.validate_every == 0 or record.step == record.steps:
                self._validate()
                self._publish()
        self.accelerator.wait_for_everyone()
        if self.main:
            self._conclude()

    def _steps_within(self, seconds: float) -> int:
        """Time a few steps of each phase, undo them, and count how many fit."""
        start = {key: value.clone() for key, value in self.learner.state().items()}
        per_step = 0.0
        for fraction, phase in self.recipe.phases():
            batch = self.patches.batch(phase.data, 0, range(phase.data.batch // self.accelerator.num_processes))
            step = partial(self.learner.step, *batch, phase.loss, 0, 0.0)
            step()  # compiles
            per_step += fraction * median(_seconds(step) for _ in range(5))
        self.learner.load(start)
        per_step += _seconds(self._score, fuse(self.learner.average)) / self.recipe.validate_every
        return broadcast_object_list([max(1, int(seconds / per_step))])[0]

    @torch.no_grad()
    def _score(self, upscaler: Callable[[Tensor], Tensor]) -> float:
        device, scale = self.accelerator.device, self.learner.model.scale

        def score(image: Tensor, truth: Tensor) -> float:
            output = upscaler(image[None].to(device))[0].clamp(0, 1)
            return math.nan if output.isnan().any() else min(psnr(output, truth, scale), PERFECT_PSNR)

        return mean(score(*pair) for pair in self.pairs)

    def _validate(self) -> None:
        if self.main:
            self.record.scores.append(Score.of(self.record.step, self._score(fuse(self.learner.average))))
            self.checkpoint()
            self.reporter.score(self.record.scores[-1], "validation", "on the validation images")

    def _publish(self) -> None:
        """Save the average if it is the best so far. It follows the checkpoint, so a resume can redo it."""
        if self.main and self.record.best().step == self.record.step:
            save_pretrained(self.learner.average, self.out / "model")

    @torch.no_grad()
    def _conclude(self) -> None:
        best, (image, truth) = from_pretrained(self.out / "model"), self.pairs[0]
        bicubic = partial(enlarge, scale=best.scale)
        baseline = self._score(bicubic)
        scores = self.record.scores
        save(draw_curve([each.step for each in scores], [each.psnr for each in scores], baseline), self.out / CURVE)
        panels = {"bicubic": bicubic(image), "trained": best(image[None])[0], "original": truth}
        save(draw_comparison(panels), self.out / COMPARISON)
        for cache in (CACHE, LABELS):
            shutil.rmtree(self.out / cache, ignore_errors=True)
        self._give_verdict(baseline)

    def _give_verdict(self, bicubic: float) -> None:
        best, start, model, say = self.record.best(), self.record.scores[0], self.out / "model", self.reporter.say
        say(f"Validation PSNR: bicubic {bicubic:.3f} dB, start {start.psnr:.3f} dB, best {best.psnr:.3f} dB")
        if best.step == 0:
            say(f"Nothing improved on the start, so {model} holds the starting weights")
        else:
            say(
                f"{model} holds the weights of step {best.step}"
                + (", still worse than bicubic" if best.psnr < bicubic else "")
            )


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began
