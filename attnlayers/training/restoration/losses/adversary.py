"""The adversarial loss: a spectrally normalised discriminator, and its own training."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from ...run import distributed
from ...schemas import RestorationRecipe
from ...state import load_optimizers, optimizer_state, prefixed, under

_SLOPE = 0.2


class Discriminator(nn.Module):
    """A U-Net that gives each pixel a logit for being an original's, after the design of Real-ESRGAN's."""

    def __init__(self, in_chans: int, width: int) -> None:
        super().__init__()

        def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            return spectral_norm(nn.Conv2d(inputs, outputs, 3, stride, padding=1))

        widths = [width * 2**level for level in range(3)]
        self.head = conv(in_chans, width)
        self.down = nn.ModuleList(conv(each, 2 * each, stride=2) for each in widths)
        self.up = nn.ModuleList(conv(2 * each, each) for each in reversed(widths))
        self.tail = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        x, skips = F.leaky_relu(self.head(2 * images - 1), _SLOPE), []
        for conv in self.down:
            skips.append(x)
            x = F.leaky_relu(conv(x), _SLOPE)
        for conv in self.up:
            skip = skips.pop()
            x = skip + F.interpolate(F.leaky_relu(conv(x), _SLOPE), skip.shape[2:], mode="bilinear")
        return self.tail(x).float()


class Adversary:
    """Both sides use the non-saturating logistic loss, and each takes one step on every batch."""

    def __init__(
        self, in_chans: int, recipe: RestorationRecipe, accelerator: Accelerator, device: torch.device
    ) -> None:
        settings = recipe.discriminator
        torch.manual_seed(recipe.seed)
        self.discriminator = Discriminator(in_chans, settings.width).to(device).eval()
        self.parameters = dict(self.discriminator.named_parameters())
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(), settings.lr, (0.9, 0.99), weight_decay=0, fused=True
        )
        self.distributed = distributed(self.discriminator, accelerator)

    @torch.no_grad()
    def begin_step(self) -> None:
        """Refine the spectral norms once, so that a step does not depend on how many passes it is made of."""
        self.discriminator.train()
        for conv in (part for part in self.discriminator.modules() if isinstance(part, nn.Conv2d)):
            _ = conv.weight  # reading it runs one power iteration
        self.discriminator.eval()

    def generator_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        self.discriminator.requires_grad_(False)
        loss = F.softplus(-self.discriminator(outputs)).mean()
        self.discriminator.requires_grad_(True)
        return loss

    def discriminator_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        made, real = self.distributed(torch.cat([outputs.detach(), targets])).chunk(2)
        return F.softplus(made).mean() + F.softplus(-real).mean()

    def state(self) -> dict[str, Tensor]:
        memory = optimizer_state(self.parameters, [self.optimizer])
        return prefixed("model", self.discriminator.state_dict()) | prefixed("optimizer", memory)

    def load(self, state: Mapping[str, Tensor]) -> None:
        self.discriminator.load_state_dict(under(state, "model"))
        load_optimizers(self.parameters, [self.optimizer], under(state, "optimizer"))
