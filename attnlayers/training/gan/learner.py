"""A generator and its discriminator within one stage: one training step, and the state between steps."""

import copy
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.lagan import LAGAN
from ..run import seed_step
from ..schemas import GanRecipe
from ..state import MovingAverage, load_optimizers, optimizer_state, prefixed, under


class GanLearner:
    """Trains the generator's last stages. ``pyramid`` has the real image at each of its stages' sizes, or more."""

    def __init__(
        self, generator: LAGAN, discriminator: nn.Module, pyramid: Sequence[Tensor], recipe: GanRecipe
    ) -> None:
        self.generator, self.discriminator, self.recipe = generator.train(), discriminator, recipe
        self.average = copy.deepcopy(generator).eval().requires_grad_(False)
        self.moving_average = MovingAverage(self.average, generator)
        self.parameters = dict(
            nn.ModuleDict({"generator": generator, "discriminator": discriminator}).named_parameters()
        )
        self.real = pyramid[len(generator.stages) - 1]
        # The inputs that must give back the real image. One stream gives every stage the same noise as before.
        self.fixed = [2 * pyramid[0] - 1, *generator.noise(None, torch.Generator().manual_seed(recipe.seed))[1:]]
        settings = recipe.optimizer
        self.optimizers = [
            torch.optim.Adam(parameters, settings.lr, settings.betas, fused=True)
            for parameters in ([{"params": discriminator.parameters(), "factor": 1.0}], self._trained_groups())
        ]

    def _trained_groups(self) -> list[dict]:
        """Return the last stages' parameters. Each stage learns more slowly than the one after it."""
        generator, settings = self.generator.requires_grad_(False), self.recipe.optimizer
        parts = [[stage] for stage in generator.stages]
        parts[0].append(generator.head)
        parts[-1].append(generator.tail)
        return [
            {"params": list(nn.ModuleList(part).requires_grad_().parameters()), "factor": settings.stage_factor**age}
            for age, part in enumerate(parts[::-1][: settings.trained_stages])
        ]

    def step(self, step: int, lr: float) -> Tensor:
        """Take the step of this index within the stage, and return the reconstruction's mean square error."""
        seed_step(self.recipe.seed, len(self.generator.stages), step)
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            group["lr"] = lr * group["factor"]
        for_discriminator, for_generator = self.optimizers
        both = [torch.cat(pair) for pair in zip(self.generator.noise(), self.fixed, strict=True)]
        fake, reconstruction = self.generator(both).split(1)
        for number in range(self.recipe.optimizer.discriminator_steps):
            with torch.no_grad():
                seen = self.generator(self.generator.noise()) if number else fake.detach()
            _descend(for_discriminator, self._discriminator_loss(seen))
        error = F.mse_loss(2 * reconstruction, 2 * self.real)  # the loss weights assume images in [-1, 1]
        loss = self.recipe.loss.reconstruction * error - self.discriminator(fake).mean()
        _descend(for_generator, loss)
        self.moving_average.update(self.recipe.ema, step)
        return error.detach()

    def _discriminator_loss(self, fake: Tensor) -> Tensor:
        real_scores, fake_scores = self.discriminator(torch.cat([self.real, fake]))
        if self.recipe.loss.kind == "hinge":
            return (1 - real_scores).relu().mean() + (1 + fake_scores).relu().mean()
        between = self.real.lerp(fake, torch.rand((), device=fake.device)).requires_grad_()
        (slope,) = torch.autograd.grad(self.discriminator(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) / 2 - 1).square().mean()  # for each pixel, and again in [-1, 1]
        return fake_scores.mean() - real_scores.mean() + self.recipe.loss.penalty * penalty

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


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward(inputs=[parameter for group in optimizer.param_groups for parameter in group["params"]])
    optimizer.step()
    optimizer.zero_grad()
