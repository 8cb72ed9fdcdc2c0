"""The super-resolution training run."""

import copy
import shutil
import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any

import msgspec
import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn

from ...analysis.figures import draw_comparison, draw_curve, save
from ...devices import CPU, synchronise
from ...fused.fuse import fused_view
from ...fused.stock import stock_class
from ...imaging.bicubic import enlarge
from ...imaging.datasets import NO_INPUTS
from ...imaging.pixels import with_channels
from ...models.adapter import as_image_model
from ...models.image_model import ImageModel, degradation_of, set_degradation
from ...pretrained.saved import (
    CONFIG,
    WEIGHTS,
    config_of,
    difference,
    empty_model,
    fill,
    is_registered,
    save_pretrained,
)
from ...pretrained.tensors import read_safetensors, write_safetensors
from ...storage import atomic
from ...torch_private import uncompiled
from ...wording import counted
from ..checkpoint import CHECKPOINT, Record, ValidationPoint
from ..run import Run, describe_precision
from ..schemas import Phase, RestorationRecipe
from ..state import under
from .learner import Learner
from .losses.functions import LossFunction
from .model.acceleration import training_dtype
from .model.start import starting_model
from .sources.folder.batches import Batches
from .sources.folder.images import Folders, Images
from .sources.folder.labels import Labels
from .sources.folder.sampling import Sampler
from .sources.folder.source import check_images, load_teacher, make_labels, settle_degradation
from .sources.folder.store import Store
from .validation import Validation

CACHE = ".decoded-images"
LABELS = ".teacher-labels"
CURVE = "curve.png"
COMPARISON = "before-after.png"


class RestorationRun(Run[RestorationRecipe]):
    def train(self, folders: Folders, given: nn.Module | None = None, loss: LossFunction | None = None) -> nn.Module:
        """Train the ``given`` model, or else the recipe's. Returns it with the weights of ``out/model``."""
        if given is not None:
            self.recipe = msgspec.structs.replace(self.recipe, model=None, settings={}, init=None)
        if loss is not None:
            finish = msgspec.structs.replace(self.recipe.finish, loss=None)
            self.recipe = msgspec.structs.replace(self.recipe, loss="l1", finish=finish)  # l1 is a placeholder
        self._check(folders)
        model, state = self._open(given)
        network = as_image_model(model)
        if is_registered(model) and (change := difference(model)):
            self.reporter.say(f"In this model, {change}. So the run saves its weights alone, for load_state_dict")
        scales = list(self.recipe.data.scales or [network.scale])
        if not set(scales) <= set(network.scales):
            raise ValueError(f"data.scales={scales} has a scale that the model lacks")
        teacher = load_teacher(self.recipe.teacher, scales) if self.recipe.teacher else None
        images = Images(folders, scales, Store(self.out / CACHE))
        self.recipe = self.record.recipe = settle_degradation(
            self.recipe, degradation_of(model), images, self.reporter.say
        )
        set_degradation(model, self.recipe.degradation)
        dtype = training_dtype(self.recipe, self.device, self.reporter.say)
        self.learner = Learner(model, self.recipe, self.accelerator, self.device, dtype, loss)
        if state:
            self.learner.load(state)
        with self.owning(self.out / CACHE, self.out / LABELS):
            sampler = self._prepare(images, teacher)
            if self.main:
                if self.record.step:
                    self._publish()
                self._carry_scores_over()
            if not self._is_finished():
                self._complete(sampler)
            del sampler  # Windows cannot delete the files that it has mapped
            self.accelerator.wait_for_everyone()
            kept = self._kept_model()
            if self.main:
                self._conclude(as_image_model(kept))
        for parameter, trained in zip(kept.parameters(), model.parameters(), strict=True):
            parameter.requires_grad_(trained.requires_grad)
        return kept.cpu()

    def continuing(self, stored: RestorationRecipe) -> RestorationRecipe:
        return self.recipe.settled(stored.degradation)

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
        if {folders.inputs, folders.validation_inputs} - {None, NO_INPUTS} and self.recipe.mix:
            raise ValueError("the recipe's data.degradation makes the inputs itself; leave out either it or --inputs")
        if any(self.out.resolve().is_relative_to(folder.resolve()) for folder in folders if folder):
            raise ValueError(
                f"{self.out}: the run's folder must be outside the images' folder, or its pictures would be read"
            )

    def _open(self, given: nn.Module | None) -> tuple[nn.Module, dict[str, Tensor]]:
        """The model, and the state of the run that is resumed, if any."""
        stored, path = self.stored(), self.out / CHECKPOINT
        self.protect(CURVE, COMPARISON)
        model = None if given is None else copy.deepcopy(uncompiled(given)).float()
        if stored is None or (model is not None and stored[0].step == 0):
            model = starting_model(self.recipe, self.reporter.say) if model is None else model
            self.record = Record(self.recipe, _describe(model), images="", steps=self.recipe.steps or 0)
            return model, {}
        self.record, state = stored
        if model is None:
            model = empty_model(path, self.record.config)
        elif _describe(model) != self.record.config:
            raise ValueError(f"{self.out}: holds a run of another model; choose another --out")
        return fill(model, path, under(state, "model")), state

    def _prepare(self, images: Images, teacher: ImageModel | None) -> Sampler:
        check_images(images, self.recipe, self.accelerator, self.reporter)
        network, own_loss = self.learner.network, self.learner.own_loss
        labels = None if teacher is None else Labels(teacher, network.in_chans, self.recipe, images, self.out / LABELS)
        loss_name = "" if own_loss is None else getattr(own_loss, "__name__", type(own_loss).__name__)
        self.bind(images.fingerprint() + (labels.fingerprint if labels else "") + loss_name)
        if labels and not self._is_finished():  # a finished run has deleted its labels
            make_labels(labels, self.accelerator, self.device, self.reporter)
        self.validation = Validation(images, network.in_chans, network.scale, self.recipe.mix)
        self.validated = as_image_model(self.learner.average)
        return Sampler(images, self.recipe.seed, self.recipe.mix, labels)

    def _is_finished(self) -> bool:
        return 0 < self.record.step == self.record.steps

    def _complete(self, sampler: Sampler) -> None:
        record, recipe, learner = self.record, self.recipe, self.learner
        share = (self.accelerator.process_index, self.accelerator.num_processes)
        batches = Batches(sampler, learner.network.in_chans, self.device, *share)
        learner.prepare(self.reporter.say)
        if recipe.minutes is not None and not record.steps:
            record.steps = self._steps_within(recipe.minutes * 60, batches)
        self._announce()
        self.reporter.start(record, self.out)
        if record.step == 0:
            record.scores.clear()
            self._validate()
        for inputs, targets in self.steps(batches.load(recipe, record.step, record.steps)):
            rate, phase = recipe.schedule.factor(record.step, record.steps), recipe.phase(record.step, record.steps)
            loss = learner.step(inputs, targets, phase.loss, record.step, rate)
            self.advance(loss, rate * recipe.optimizer.lr, phase.data.batch)
            if record.step % recipe.validate_every == 0 or record.step == record.steps:
                self._validate()

    def _announce(self) -> None:
        table = " + ".join(f"{weight:g} {name}" for name, weight in self.recipe.phases()[0][1].loss.items())
        losses = f"the loss {table}" if self.learner.own_loss is None else "your own loss"
        how = f"in {describe_precision(self.learner.dtype, self.device)} on {self.device}"
        if self.accelerator.num_processes > 1:
            how += f", in {self.accelerator.num_processes} processes"
        if self.learner.is_compiled:
            how += ", compiled"
        self.reporter.say(f"{counted(self.record.steps, 'step')} {how}, with {losses}")

    def _steps_within(self, seconds: float, batches: Batches) -> int:
        """Time a few steps of each phase, undo them, and count how many fit."""

        def step(batch: tuple[Tensor, Tensor], phase: Phase) -> None:
            self.learner.step(*batch, phase.loss, 0, 0.0)
            synchronise(self.device)

        start = {key: value.clone() for key, value in self.learner.state().items()}
        per_step = 0.0
        for fraction, phase in self.recipe.phases():
            batch = batches.one(phase.data, 0)
            step(batch, phase)  # the first step at a size compiles
            per_step += fraction * median(_seconds(step, batch, phase) for _ in range(5))
        self.learner.load(start)
        per_step += _seconds(self._score, self.validated) / self.recipe.validate_every
        return broadcast_object_list([max(1, int(seconds / per_step))])[0]

    def _score(self, network: ImageModel) -> float:
        return self.validation.score(fused_view(network), self.device)

    def _validate(self) -> None:
        if self.main:
            self.record.scores.append(ValidationPoint.of(self.record.step, self._score(self.validated)))
            self.checkpoint()
            self.reporter.score(self.record.scores[-1], "validation", "on the validation images")
            self._publish()

    def _carry_scores_over(self) -> None:
        """Keep a resumed run's scores comparable, if this release degrades or scores the images differently."""
        record, fingerprint = self.record, self.validation.fingerprint()
        may_differ = self.recipe.mix or self.validation.has_grey_scores
        if record.step and may_differ and record.validation_inputs != fingerprint and not self._is_finished():
            change = self._score(as_image_model(self._kept_model())) - self._kept().psnr
            record.scores = [ValidationPoint.of(score.step, score.psnr + change) for score in record.scores]
            self.reporter.say(f"The validation has changed, so the earlier scores move by {change:+.3f} dB")
        record.validation_inputs = fingerprint

    def _kept_model(self) -> nn.Module:
        path = self.out / "model" / WEIGHTS
        return fill(copy.deepcopy(self.learner.average), path, read_safetensors(path)[0])

    def _kept(self) -> ValidationPoint:
        return self.record.scores[-1] if self.recipe.keeps_last else self.record.best()

    def _publish(self) -> None:
        """Save the averaged weights if they are the ones to keep. A resumed run can repeat this from the checkpoint."""
        if self._kept().step != self.record.step:
            return
        if is_registered(self.learner.average) and difference(self.learner.average) is None:
            save_pretrained(self.learner.average, self.out / "model")
        else:
            (self.out / "model" / CONFIG).unlink(missing_ok=True)
            with atomic(self.out / "model" / WEIGHTS) as partial_file:
                write_safetensors(partial_file, self.learner.average.state_dict(), {"format": "pt"})

    @torch.no_grad()
    def _conclude(self, best: ImageModel) -> None:
        image, truth = self.validation.pairs[0]
        bicubic = partial(enlarge, scale=best.scale)
        baseline = self.validation.score(bicubic, CPU)
        scores = self.record.scores
        save(draw_curve([each.step for each in scores], [each.psnr for each in scores], baseline), self.out / CURVE)
        panels = {
            "bicubic": bicubic(image),
            "trained": best(image[None].to(self.device))[0].cpu(),
            "original": with_channels(truth, len(image)),
        }
        save(draw_comparison(panels), self.out / COMPARISON)
        for cache in (CACHE, LABELS):
            shutil.rmtree(self.out / cache, ignore_errors=True)
        self._give_verdict(baseline)

    def _give_verdict(self, bicubic: float) -> None:
        kept, start, model, say = self._kept(), self.record.scores[0], self.out / "model", self.reporter.say
        which = "last" if self.recipe.keeps_last else "best"
        say(f"Validation PSNR: bicubic {bicubic:.3f} dB, start {start.psnr:.3f} dB, {which} {kept.psnr:.3f} dB")
        if kept.step == 0:
            say(f"Nothing improved on the start, so {model} holds the starting weights")
        else:
            verdict = ", still worse than bicubic" if kept.psnr < bicubic and not self.recipe.keeps_last else ""
            say(f"{model} holds the weights of step {kept.step}{verdict}")


def _describe(model: nn.Module) -> dict[str, Any]:
    """Return the model's config, or just the name of its class if that is not registered."""
    return config_of(model) if is_registered(model) else {"class": stock_class(model).__qualname__}


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began
