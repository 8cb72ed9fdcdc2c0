"""A generator and its discriminator within one stage: one training step, and the state between steps."""

import copy
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers.norms import SpectralConv
from ...models.lagan import LAGAN, PatchDiscriminator
from ..muon import Muon
from ..run import seed_step
from ..schemas import GanOptimizer, GanRecipe
from ..state import MovingAverage, load_optimizers, optimizer_state, prefixed, take_step, under
from .losses import cropped, draw_crops, extended, nearest_patch_loss, statistics_loss

POOL = 8  # how many draws the frozen stages compute at once
MUON_MOMENTUM = 0.8  # low, because each network's target keeps moving


class GanLearner:
    """Trains the generator's last stages. ``pyramid`` has the real image at each of its stages' sizes, or more."""

    def __init__(
        self, generator: LAGAN, discriminator: PatchDiscriminator, pyramid: Sequence[Tensor], recipe: GanRecipe
    ) -> None:
        self.generator, self.discriminator, self.recipe = generator, discriminator, recipe
        self.average = copy.deepcopy(generator).eval().requires_grad_(False)
        self.moving_average = MovingAverage(self.average, generator)
        self.parameters = dict(
            nn.ModuleDict({"generator": generator, "discriminator": discriminator}).named_parameters()
        )
        self.real = pyramid[len(generator.stages) - 1].contiguous(memory_format=torch.channels_last)
        self.frozen = max(0, len(generator.stages) - recipe.optimizer.trained_stages)  # a number of stages
        self.for_discriminator = Descent([discriminator], recipe.optimizer)
        self.for_generator = Descent(self._trained_parts(), recipe.optimizer)
        self.optimizers = [*self.for_discriminator.optimizers, *self.for_generator.optimizers]
        self.fixed = self._fixed_inputs(pyramid[0])
        self.fixed_start = generator.features(self.fixed[: self.frozen]) if self.frozen else None
        self.pool: tuple[int, Tensor] | None = None  # its number within the stage, and the draws
        self.error = self._error(self.reconstruction())

    def _trained_parts(self) -> list[nn.Module]:
        """Freeze the generator's first stages, and return the others from the last to the first."""
        parts = [nn.ModuleList([stage]) for stage in self.generator.stages]
        parts[0].append(self.generator.head)
        parts[-1].append(self.generator.tail)
        for index, part in enumerate(parts):
            part.requires_grad_(index >= self.frozen).train(index >= self.frozen)
        return list(reversed(parts[self.frozen :]))

    def _fixed_inputs(self, smallest: Tensor) -> list[Tensor]:
        """The inputs that must give back the real image. One stream gives every stage the same noise as before."""
        first, *later = self.generator.noise(None, torch.Generator().manual_seed(self.recipe.seed))
        margin = (first.shape[2] - smallest.shape[2]) // 2
        later = later if self.recipe.loss.reconstruction_noise else [torch.zeros_like(z) for z in later]
        return [F.pad(2 * smallest - 1, [margin] * 4, "replicate"), *later]

    def _start(self, step: int) -> Tensor | None:
        """A random output of the frozen stages. They are computed ahead, from a seed of their own."""
        if not self.frozen:
            return None
        number = step // (POOL * self.recipe.optimizer.frozen_reuse)
        if self.pool is None or self.pool[0] != number:
            seed_step(self.recipe.seed, len(self.generator.stages), number, POOL)
            draws = [self.generator.noise(stages=slice(self.frozen)) for _ in range(POOL)]
            self.pool = number, self.generator.features([torch.cat(maps) for maps in zip(*draws, strict=True)])
        return self.pool[1][step % POOL, None]

    def _generate(self, noise: Sequence[Tensor], start: Tensor | None) -> Tensor:
        """An image from the trained stages' ``noise``, and the frozen stages' output ``start``."""
        return self.generator.to_image(self.generator.features(noise, self.frozen, start))

    def _error(self, reconstruction: Tensor) -> Tensor:
        return F.mse_loss(2 * reconstruction, 2 * self.real)  # the loss weights assume images in [-1, 1]

    def step(self, step: int, rate: float) -> Tensor:
        """Take the step of this index within the stage, at ``rate`` times the recipe's learning rates.

        Returns:
            The mean square error of the latest reconstruction.
        """
        recipe, weights, start = self.recipe, self.recipe.loss, self._start(step)
        seed_step(recipe.seed, len(self.generator.stages), step)
        sample = self._generate(self.generator.noise(stages=slice(self.frozen, None)), start)
        fake, real = extended(sample, recipe.crops), extended(self.real, recipe.crops)
        crops = draw_crops(real.shape[2], real.shape[3], recipe.crops)
        self.discriminator.train()
        for number in range(recipe.optimizer.discriminator_steps):
            with torch.no_grad():
                seen = extended(self.generator(self.generator.noise()), recipe.crops) if number else fake.detach()
            loss = self._discriminator_loss(cropped(seen, crops), cropped(real, crops), step)
            self.for_discriminator.step(loss, rate)

        self.discriminator.eval()  # so that its spectral norms are the same for both images
        loss = -self.discriminator(cropped(fake, crops)).mean()
        if weights.statistics:
            loss = loss + weights.statistics * statistics_loss(self.discriminator, fake, real, weights.bands)
        if weights.patches:
            loss = loss + weights.patches * nearest_patch_loss(fake, real)
        if step % weights.reconstruction_every == 0:
            error = self._error(self._generate(self.fixed[self.frozen :], self.fixed_start))
            loss, self.error = loss + weights.reconstruction * weights.reconstruction_every * error, error.detach()
        self.for_generator.step(loss, rate)
        self.moving_average.update(recipe.ema, step)
        return self.error

    def _discriminator_loss(self, fake: Tensor, real: Tensor, step: int) -> Tensor:
        weights = self.recipe.loss
        real_scores, fake_scores = self.discriminator(torch.cat([real, fake])).chunk(2)
        if weights.kind == "hinge":
            return (1 - real_scores).relu().mean() + (1 + fake_scores).relu().mean()
        loss = fake_scores.mean() - real_scores.mean()
        if step % weights.penalty_every:
            return loss
        between = real.lerp(fake, torch.rand(len(real), 1, 1, 1, device=real.device)).requires_grad_()
        (slope,) = torch.autograd.grad(self.discriminator(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) / 2 - 1).square().mean()  # for each pixel, and again in [-1, 1]
        return loss + weights.penalty * weights.penalty_every * penalty

    def reconstruction(self) -> Tensor:
        return self.average(self.fixed)

    def state(self) -> dict[str, Tensor]:
        return (
            prefixed("model", self.generator.state_dict())
            | prefixed("average", self.average.state_dict())
            | prefixed("discriminator", self.discriminator.state_dict())
            | prefixed("optimizer", optimizer_state(self.parameters, self.optimizers))
        )

    def load(self, state: Mapping[str, Tensor]) -> None:
        self.generator.load_state_dict(under(state, "model"))
        self.average.load_state_dict(under(state, "average"))
        self.discriminator.load_state_dict(under(state, "discriminator"))
        load_optimizers(self.parameters, self.optimizers, under(state, "optimizer"))


class Descent:
    """The optimisers of one network. Each of its ``parts`` learns ``stage_factor`` times as fast as the one before."""

    def __init__(self, parts: Sequence[nn.Module], settings: GanOptimizer) -> None:
        self.parameters = [parameter for part in parts for parameter in part.parameters()]
        convolutions = (each for part in parts for each in part.modules() if isinstance(each, SpectralConv))
        hidden = {each.weight for each in convolutions if each.in_channels == each.out_channels}

        def groups(chosen: set, lr: float) -> list[dict]:
            return [
                {"params": [x for x in part.parameters() if x in chosen], "lr": lr * settings.stage_factor**age}
                for age, part in enumerate(parts)
            ]

        self.optimizers: list[torch.optim.Optimizer] = []
        rest = set(self.parameters)
        if settings.kind == "muon":  # at twice Adam's rate, as in the other recipes
            self.optimizers.append(Muon(groups(hidden, 2 * settings.lr), settings.lr, 0, torch.float32, MUON_MOMENTUM))
            rest -= hidden
        self.optimizers.append(torch.optim.Adam(groups(rest, settings.lr), settings.lr, settings.betas, fused=True))

    def step(self, loss: Tensor, rate: float) -> None:
        loss.backward(inputs=self.parameters)
        for optimizer in self.optimizers:
            take_step(optimizer, rate)
            optimizer.zero_grad()
