"""The run of an image-to-image model, and its training loop."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import msgspec
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn

from ...devices import synchronise
from ...fused.fuse import fused_view
from ...models.image_model import add_ancestors, ancestors_of, set_degradation
from ...pretrained.saved import empty_model, fill
from ...wording import counted
from ..checkpoint import CHECKPOINT, CURVE, Record, ValidationPoint
from ..run import Run, describe_precision
from ..schemas import Phase, RestorationRecipe
from ..state import under
from .arguments import Folders, Own
from .learner import Learner
from .losses.weighted import Losses, name_of
from .model.acceleration import training_dtype
from .model.start import describe, fingerprint_of_start, own_copy, starting_model
from .model.trainee import Trainee
from .optimizers import Optimizers
from .results import COMPARISON, Results
from .sources.folder.source import CACHE, LABELS, delete_caches
from .sources.opening import check_arguments, open_data
from .sources.source import Source


class RestorationRun(Run[RestorationRecipe]):
    def train(self, folders: Folders, own: Own) -> nn.Module:
        """Return the model with the weights of ``out/model``."""
        if own.model is not None:
            self.recipe = msgspec.structs.replace(self.recipe, model=None, settings={}, init=None)
        check_arguments(self.recipe, folders, own, self.out)
        for _, phase in self.recipe.phases():
            if phase.data.batch % (processes := self.accelerator.num_processes):
                raise ValueError(f"a batch of {phase.data.batch} cannot be shared by {processes} processes")
        with self.owning(CACHE, LABELS):
            source = self._set_up(folders, own)
            was_concluded = self.is_concluded()
            if self.main and self.record.step and not was_concluded:
                self.results.publish()
            if not 0 < self.record.step == self.record.steps:
                self._loop(source())
            self.accelerator.wait_for_everyone()
            if self.main:
                delete_caches(self.out)
            if self.main and not was_concluded:
                self.results.conclude(self.trainee.wrap(self.results.kept_model()), self.validation, self.device)
                self.conclude()
            return self.results.kept_model().cpu()

    def continuing(self, stored: RestorationRecipe) -> RestorationRecipe:
        return self.recipe.settled(stored.degradation)

    def state(self) -> Mapping[str, Tensor]:
        return self.learner.state()

    def _loop(self, source: Source) -> None:
        """The training loop, for every kind of data."""
        record, recipe, learner = self.record, self.recipe, self.learner
        learner.prepare(*source.one(recipe.phases()[0][1].data, 0), self.reporter.say)
        if recipe.minutes is not None and not record.steps:
            record.steps = self._steps_within(recipe.minutes * 60, source)
        self._announce()
        self.reporter.start(record, self.out)
        if record.step == 0:
            self._validate()
        elif self.main:
            self._carry_scores_over()
        for inputs, targets in self.steps(source.load(recipe, record.step, record.steps)):
            rate, phase = recipe.schedule.factor(record.step, record.steps), recipe.phase(record.step, record.steps)
            loss = learner.step(inputs, targets, learner.losses.weights(phase), record.step, rate)
            self.advance(loss, rate * learner.optimizers.peak_rate, phase.data.batch)
            if record.step % recipe.validate_every == 0 or record.step == record.steps:
                self._validate()

    def _set_up(self, folders: Folders, own: Own) -> Callable[[], Source]:
        """Build the run's parts, and give them the checkpoint's state. Returns what opens the source of batches."""
        model, state = self._open(own.model)
        self.trainee = trainee = Trainee(model, self.device, needs_interface=bool(folders.data or folders.validation))
        data = open_data(self, trainee, folders, own)
        recipe = self.recipe = self.record.recipe = data.recipe
        self.validation, self.metrics, say = data.validation, own.metrics, self.reporter.say
        set_degradation(trainee.average, data.degradation)
        add_ancestors(trainee.average, self.record.ancestors)
        self.record.ancestors = ancestors_of(trainee.average)
        losses = Losses(recipe, own.loss, data.target_channels, self.accelerator, self.device)
        dtype = training_dtype(recipe, self.device, say)
        optimizers = Optimizers(trainee, losses.parameters, recipe.optimizer, dtype, own.optimizer)
        self.bind(data.fingerprint + losses.fingerprint(), optimizers.fingerprint)
        self.learner = Learner(trainee, losses, optimizers, recipe, self.accelerator, dtype)
        if state:
            self.learner.load(state)
        else:
            self.record.validation_inputs = data.validation.fingerprint
        keeps_last = recipe.keeps_last or (recipe.keep is None and bool(losses.own))
        self.results = Results(self.out, self.record, trainee.average, keeps_last, say)
        return data.source

    def _open(self, given: nn.Module | None) -> tuple[nn.Module, dict[str, Tensor]]:
        """The model, and the state of the run that is resumed, if any."""
        stored, path = self.stored(), self.out / CHECKPOINT
        self.protect(CURVE, COMPARISON)
        model = None if given is None else own_copy(given)
        start = fingerprint_of_start(model, self.recipe.init)
        state: dict[str, Tensor] = {}
        if stored is None:
            model = starting_model(self.recipe, self.reporter.say) if model is None else model
            self.record = Record(self.recipe, describe(model), images="", steps=self.recipe.steps or 0)
        else:
            self.record, state = stored
            weights = under(state, "model")
            if model is None and "class" not in self.record.config:
                model = fill(empty_model(path, self.record.config, weights=weights), path, weights)
            if (
                model is None
                or describe(model) != self.record.config
                or _shapes(model.state_dict()) != _shapes(weights)
            ):
                raise ValueError(f"{self.out}: holds a run of another model; choose another --out")
        self.check_origin("model", start)
        return model, state

    def _announce(self) -> None:
        learner, say = self.learner, self.reporter.say
        weights = learner.losses.weights(self.recipe.phases()[0][1])
        losses = " + ".join(f"{weight:g} {name_of(loss)}" for loss, weight in weights.items())
        how = f"in {describe_precision(learner.dtype, self.device)} on {self.device}"
        if self.accelerator.num_processes > 1:
            how += f", in {self.accelerator.num_processes} processes"
        if learner.is_compiled:
            how += ", compiled"
        say(f"{counted(self.record.steps, 'step')} {how}, with the loss {losses}")
        if held := self.trainee.held_in_eval:
            say(f"Leaving {counted(len(held), 'part')} of the model in eval mode, as it was given, such as {held[0]!r}")
        if learned := sum(parameter.numel() for parameter in learner.losses.parameters.values()):
            say(f"Also optimising {counted(learned, 'parameter')} of the losses")

    def _steps_within(self, seconds: float, source: Source) -> int:
        """Time a few steps of each phase, undo them, and count how many fit."""

        def step(batch: tuple[Tensor, Tensor], phase: Phase) -> None:
            self.learner.step(batch[0].clone(), batch[1].clone(), self.learner.losses.weights(phase), 0, 0.0)
            synchronise(self.device)

        start = {key: value.clone() for key, value in self.learner.state().items()}
        per_step = 0.0
        for fraction, phase in self.recipe.phases():
            batch = source.one(phase.data, 0)
            step(batch, phase)  # the first step at a size compiles
            per_step += fraction * median(_seconds(step, batch, phase) for _ in range(5))
        self.learner.load(start)
        per_step += _seconds(self._score, self.trainee.snapshot()) / self.recipe.validate_every
        return broadcast_object_list([max(1, int(seconds / per_step))])[0]

    def _score(self, model: nn.Module) -> tuple[float, dict[str, float]]:
        return self.validation.score(fused_view(self.trainee.wrap(model)), self.device, self.metrics)

    def _validate(self) -> None:
        if self.main:
            psnr, metrics = self._score(self.trainee.snapshot())
            self.record.scores.append(ValidationPoint.of(self.record.step, psnr))
            self.checkpoint()
            self.results.publish()
            self.reporter.score(self.record.scores[-1], "validation", "on the validation images", metrics)

    def _carry_scores_over(self) -> None:
        """Keep a resumed run's scores comparable, if this release degrades or scores the images differently."""
        record, fingerprint = self.record, self.validation.fingerprint
        if fingerprint and record.validation_inputs != fingerprint:
            change = self._score(self.results.kept_model())[0] - self.results.kept().psnr
            record.scores = [ValidationPoint.of(score.step, score.psnr + change) for score in record.scores]
            self.reporter.say(f"The validation has changed, so the earlier scores move by {change:+.3f} dB")
        record.validation_inputs = fingerprint


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: tensor.shape for key, tensor in tensors.items()}


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began
