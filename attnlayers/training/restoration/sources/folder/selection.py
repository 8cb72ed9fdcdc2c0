"""What each crop of a (B, C, H, W) batch is worth to training, so that the best of several draws can be kept."""

import torch.nn.functional as F
from torch import Tensor


def detail(crops: Tensor) -> Tensor:
    """The total variation of the middle channel, at half the resolution."""
    return _total_variation(crops[:, crops.shape[1] // 2, ::2, ::2])


def edges(crops: Tensor, scale: int) -> Tensor:
    """The energy that survives the reduction, divided by the original's total variation.

    It is high for sharp outlines, which a network can learn to restore, and low for fine texture, which is lost.
    """
    planes = 255 * crops[:, crops.shape[1] // 2]
    small = F.avg_pool2d(planes, scale)
    laplacian = small.diff(2, dim=1)[:, :, 1:-1] + small.diff(2, dim=2)[:, 1:-1]
    return laplacian.square().sum((1, 2)) / (_total_variation(planes) / planes[0].numel() + 1)


def _total_variation(planes: Tensor) -> Tensor:
    return planes.diff(dim=1).abs().sum((1, 2)) + planes.diff(dim=2).abs().sum((1, 2))
