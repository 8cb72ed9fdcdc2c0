"""The heavy tails, a band of rows at a time.

They enlarge 64 channels before they make an image of them, so a whole map's temporaries would take more memory than
all the rest of the network.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ..models.carn import CARN
from ..models.upsamplers import ClassicalUpsampler, ShuffleRounds
from ..torch_private import is_transforming
from .convolution import FusedConv2d
from .stock import Fused, is_ordinary, is_unobserved, is_watched

BAND_PIXELS = 2**13
_HALO = 2  # rows; each 3x3 convolution after the first works on a finer grid, so together they reach no further


class FusedClassicalUpsampler(Fused, ClassicalUpsampler):
    def reconstruct(self, features: Tensor) -> Tensor:
        return _in_bands(partial(ClassicalUpsampler.reconstruct, self), features, self.rounds, self.image)


class FusedCARN(Fused, CARN):
    def reconstruct(self, features: Tensor, scale: int) -> Tensor:
        whole = partial(CARN.reconstruct, self, scale=scale)
        return _in_bands(whole, features, self.upsamplers[f"x{scale}"], self.tail)


def _is_local(*parts: nn.Module) -> bool:
    """Whether bands are safe: the parts are the stock ones, which reach `_HALO` rows, and have no hooks."""
    for module in (module for part in parts for module in part.modules()):
        is_3x3 = type(module) in (nn.Conv2d, FusedConv2d) and module.kernel_size == (3, 3) and is_ordinary(module)
        if is_watched(module) or not (is_3x3 or type(module) is ShuffleRounds):
            return False
    return True


def _in_bands(reconstruct: Callable[[Tensor], Tensor], features: Tensor, *parts: nn.Module) -> Tensor:
    """``reconstruct(features)``, which calls these parts and enlarges by a whole factor."""
    eager = is_unobserved(features) and not (torch.compiler.is_compiling() or is_transforming())
    if not eager or torch.is_grad_enabled() or not _is_local(*parts):
        return reconstruct(features)
    batch, _, height, width = features.shape
    step = max(8 * _HALO, BAND_PIXELS // max(batch * width, 1))
    bands = []
    for top in range(0, height, step):
        start = max(top - _HALO, 0)
        rows = features[:, :, start : top + step + _HALO]
        band = reconstruct(rows)
        scale = band.shape[2] // rows.shape[2]
        bands.append(band[:, :, (top - start) * scale : (top - start + step) * scale])
    return torch.cat(bands, 2)
