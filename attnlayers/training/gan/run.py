"""The single-image GAN's training run."""

import copy
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ...analysis.metrics import psnr
from ...imaging.bicubic import resize
from ...imaging.sheets import SHEET, contact_sheet
from ...imaging.writing import write_tensor
from ...models.lagan import LAGAN
from ...models.registry import create_model
from ...pretrained.saved import config_of, empty_model, fill, save_pretrained
from ...storage import sha256
from ...wording import counted
from ..checkpoint import CHECKPOINT, Record, ValidationPoint
from ..run import Run, describe_precision, training_precision
from ..schemas import GanRecipe
from ..state import under
from .learner import GanLearner
from .pyramid import read_pyramid

REAL = "real.png"
_ON_A_SHEET = 15  # samples, beside the real image


class GanRun(Run[GanRecipe]):
    def train(self, image: Path) -> None:
        """Each finished stage becomes a saved model in ``out/stage-N``, and the latest also in ``out/model``."""
        if self.accelerator.num_processes > 1:
            raise ValueError("the single-image GAN trains in one process; start it without a launcher")
        self.pyramid = [each.to(self.device) for each in read_pyramid(image, self.recipe.pyramid)]
        with self.owning("stage-*"):
            self.protect(REAL, "stage-*")
            self._open(sha256(image))
            if not self.is_concluded():
                self._announce()
                self.reporter.start(self.record, self.out)
                self.checkpoint()
                self._complete()
                self.conclude()
        self.reporter.say(f"To draw samples: attnlayers sample {shlex.quote(str(self.out / 'model'))}")

    def state(self) -> Mapping[str, Tensor]:
        return self.learner.state()

    def _open(self, fingerprint: str) -> None:
        stored, first = self.stored(), self.pyramid[0]
        torch.manual_seed(self.recipe.seed)
        if stored is None:
            made = create_model("lagan", in_chans=first.shape[1], sizes=[first.shape[2:]], **self.recipe.settings)
            self.record = Record(self.recipe, config_of(made), "", sum(self.recipe.stage_lengths()))
            state: dict[str, Tensor] = {}
        else:
            (self.record, state), path = stored, self.out / CHECKPOINT
            made = fill(empty_model(path, self.record.config), path, under(state, "model"))
        self.bind(fingerprint)
        generator = cast(LAGAN, made)
        discriminator = generator.discriminator().to(first.device)
        self.learner = GanLearner(generator.to(first.device), discriminator, self.pyramid, self.recipe)
        if state:
            self.learner.load(state)

    def _announce(self) -> None:
        sizes = ", ".join(f"{each.shape[3]}x{each.shape[2]}" for each in self.pyramid)
        steps, precision = counted(self.record.steps, "step"), describe_precision(torch.float32, self.device)
        self.reporter.say(f"{steps} in {precision} on {self.device}, in stages of {sizes}")
        if self.device.type == "cuda":
            self.reporter.say("The GAN uses neither bf16 nor compilation, because of its gradient penalty")

    def _complete(self) -> None:
        lengths, settings = self.recipe.stage_lengths(), self.recipe.optimizer
        for stage in range(len(self.learner.generator.stages), len(self.pyramid) + 1):
            if stage > len(self.learner.generator.stages):
                self._grow(self.pyramid[stage - 1])
            length = lengths[stage - 1]
            for step in self.steps(range(self.record.step - sum(lengths[: stage - 1]), length)):
                rate = 0.1 if step >= settings.drop_at * length else 1
                with training_precision(self.device):
                    loss = self.learner.step(step, rate)
                self.advance(loss, rate * settings.lr)
            self._finish(stage)

    def _grow(self, real: Tensor) -> None:
        """The new stage's noise is in proportion to the detail that the reconstruction still lacks."""
        size = (real.shape[2], real.shape[3])
        error = 2 * F.mse_loss(resize(self.learner.reconstruction(), size), real).sqrt().item()
        generator = copy.deepcopy(self.learner.average)
        generator.grow(size, self.recipe.loss.noise * error)
        self.record.config = config_of(generator)
        self.learner = GanLearner(generator, self.learner.discriminator, self.pyramid, self.recipe)

    def _finish(self, stage: int) -> None:
        """Write the stage's results. The checkpoint is written first, so a resumed run can write them again."""
        learner, folder = self.learner, self.out / f"stage-{stage}"
        if len(self.record.scores) < stage:
            made, real = (x[0, : 3 if x.shape[1] > 2 else 1] for x in (learner.reconstruction(), learner.real))
            self.record.scores.append(ValidationPoint.of(self.record.step, psnr(made.clamp(0, 1), real)))
            self.checkpoint()
        for each in (folder, self.out / "model"):
            save_pretrained(learner.average, each)
        write_tensor(learner.real[0], folder / REAL)
        write_tensor(learner.real[0], self.out / REAL)
        samples = learner.average.sample(_ON_A_SHEET, seed=self.recipe.seed)
        write_tensor(contact_sheet([*learner.real, *samples]), folder / f"{SHEET}.png")
        self.reporter.score(self.record.scores[-1], "reconstruction", f"in reconstruction; see {folder / SHEET}.png")
