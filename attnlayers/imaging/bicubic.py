"""MATLAB's bicubic ``imresize``, which defines the inputs of the super-resolution benchmarks."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checks import check_int


def resize(image: Tensor, size: tuple[int, int]) -> Tensor:
    """MATLAB's bicubic ``imresize``, by which the super-resolution benchmarks make their inputs.

    The filter is the cubic with a = -0.5, widened when reducing, and edges are mirrored.

    Args:
        image: Floats of shape (..., H, W).
        size: The new (height, width).

    Returns:
        The resized image, neither rounded nor clamped.

    Raises:
        ValueError: If the image is not of floats, or a length is not positive.

    Examples:
        >>> resize(torch.ones(3, 8, 12), (2, 3)).shape
        torch.Size([3, 2, 3])
    """
    if not image.is_floating_point() or image.ndim < 2:
        raise ValueError(f"expected floats of shape (..., H, W), not {tuple(image.shape)} of {image.dtype}")
    for length in size:
        check_int("each length of size", length)
    return _resize_rows(_resize_rows(image, size[0]).mT, size[1]).mT.contiguous()


def crop_to_multiple(image: Tensor, scale: int) -> Tensor:
    height, width = image.shape[-2:]
    return image[..., : height - height % scale, : width - width % scale]


def reduce(image: Tensor, scale: int) -> Tensor:
    """The benchmarks' degradation: crop to a multiple of ``scale`` and shrink by it."""
    image = crop_to_multiple(image, scale)
    return resize(image, (image.shape[-2] // scale, image.shape[-1] // scale))


def enlarge(image: Tensor, scale: int) -> Tensor:
    return resize(image, (image.shape[-2] * scale, image.shape[-1] * scale))


def quantise(image: Tensor, peak: int = 255) -> Tensor:
    """Clamp to [0, 1] and round to the levels 0..peak, halves upwards as in MATLAB. Still in [0, 1]."""
    return (image.clamp(0, 1) * peak + 0.5).floor() / peak


def mirrored(positions: Tensor, length: Tensor | int) -> Tensor:
    """Map positions beyond an axis of this length back onto it, so that the pixel at each edge repeats."""
    folded = positions % (2 * length)
    return torch.minimum(folded, 2 * length - 1 - folded)


def _resize_rows(image: Tensor, target: int) -> Tensor:
    source = image.shape[-2]
    if source == target:
        return image
    widen = max(source / target, 1)
    centres = (torch.arange(target, dtype=torch.float64) + 0.5) * source / target - 0.5
    taps = (centres - 2 * widen).ceil()[:, None] + torch.arange(math.ceil(4 * widen))
    weights = _cubic((taps - centres[:, None]) / widen)
    weights = (weights / weights.sum(1, keepdim=True)).to(image)
    rows = mirrored(taps.long(), source).to(image.device)
    table = image.movedim(-2, 0)  # each output row is a weighted bag of input rows
    out = F.embedding_bag(rows, table.reshape(source, -1).contiguous(), per_sample_weights=weights, mode="sum")
    return out.reshape(target, *table.shape[1:]).movedim(0, -2)


def _cubic(x: Tensor) -> Tensor:
    x = x.abs()
    near = (1.5 * x - 2.5) * x * x + 1
    far = ((-0.5 * x + 2.5) * x - 4) * x + 2
    return torch.where(x <= 1, near, far * (x < 2))
