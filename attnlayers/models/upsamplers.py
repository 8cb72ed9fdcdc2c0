"""The tails that turn features into an enlarged image."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.factory import Factory, conv3x3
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
            x = F.pixel_shuffle(conv(x).relu() if self.relu else conv(x), factor)
        return x


def in_full_precision(conv: nn.Module, x: Tensor) -> Tensor:
    """Apply a convolution to or from pixel values, exempt from autocast: bfloat16 would band smooth gradients."""
    with without_autocast(x):
        return conv(x.to(next(conv.parameters(), x).dtype))


class ClassicalUpsampler(nn.Module):
    """The heavy tail: narrow the features, enlarge them, and only then make an image of them."""

    def __init__(self, dim: int, out_chans: int, scale: int, factory: Factory, width: int = TAIL_WIDTH) -> None:
        super().__init__()
        self.narrow = conv3x3(dim, width, factory)
        self.rounds = ShuffleRounds(width, scale, factory)
        self.image = conv3x3(width, out_chans, factory)

    def forward(self, x: Tensor) -> Tensor:
        return self.reconstruct(F.leaky_relu(self.narrow(x)))

    def reconstruct(self, features: Tensor) -> Tensor:
        """The image, from the narrowed features."""
        return in_full_precision(self.image, self.rounds(features))
