"""The tails that turn features into an enlarged image."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.layout import Factory, in_bands
from ..layers.parts import conv3x3
from ..ops import without_autocast

TAIL_WIDTH = 64


def shuffle_factors(scale: int) -> list[int]:
    """Rounds of 2 while they fit, then one for the rest: 4 is [2, 2], 3 is [3] and 1 is []."""
    return [2, *shuffle_factors(scale // 2)] if scale % 2 == 0 else [scale] * (scale > 1)


class ShuffleRounds(nn.ModuleList):
    """Enlarge features by rounds of a 3x3 convolution, optionally a ReLU, and a pixel shuffle."""

    def __init__(self, dim: int, scale: int, factory: Factory, groups: int = 1, relu: bool = False) -> None:
        self.factors, self.relu = shuffle_factors(scale), relu
        super().__init__(conv3x3(dim, dim * factor**2, factory, groups) for factor in self.factors)

    def forward(self, x: Tensor) -> Tensor:
        for conv, factor in zip(self, self.factors, strict=True):
            x = F.pixel_shuffle(conv(x).relu_() if self.relu else conv(x), factor)
        return x


class ImageConv(nn.Conv2d):
    """A 3x3 convolution to or from pixel values, exempt from autocast: bfloat16 would band gradients."""

    def __init__(self, dim: int, out_dim: int, factory: Factory) -> None:
        super().__init__(dim, out_dim, 3, padding=1, **factory)

    def forward(self, x: Tensor) -> Tensor:
        with without_autocast(x):
            return super().forward(x.to(self.weight.dtype))


class DirectUpsampler(ImageConv):
    """The light tail: one convolution and one pixel shuffle."""

    def __init__(self, dim: int, out_chans: int, scale: int, factory: Factory) -> None:
        super().__init__(dim, out_chans * scale**2, factory)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(super().forward(x), self.scale)


class ClassicalUpsampler(nn.Module):
    """The heavy tail: narrow the features, enlarge them, and only then make an image of them."""

    def __init__(self, dim: int, out_chans: int, scale: int, factory: Factory, width: int = TAIL_WIDTH) -> None:
        super().__init__()
        self.narrow = conv3x3(dim, width, factory)
        self.rounds = ShuffleRounds(width, scale, factory)
        self.image = ImageConv(width, out_chans, factory)

    def forward(self, x: Tensor) -> Tensor:
        return in_bands(lambda band: self.image(self.rounds(band)), F.leaky_relu(self.narrow(x)), halo=2)
