"""PSNR and SSIM by the protocol of the super-resolution papers."""

import torch
from torch import Tensor

from ..checks import check_int
from ..imaging.pixels import EIGHT_BITS, Depth, to_unit_range, with_channels

SSIM_WINDOW = 11


def psnr(output: Tensor, truth: Tensor, border: int = 0, *, rgb: bool = False) -> float:
    """Compute the peak signal-to-noise ratio in dB.

    Both images are rounded to 8 bits, and RGB is converted to luma (Y). Other channels are scored as they are.

    Args:
        output: An image (C, H, W) or a batch (B, C, H, W), of floats in [0, 1], ``uint8`` or ``uint16``.
        truth: The original, of the same shape.
        border: The pixels to crop from each side. The papers crop as many as the scale.
        rgb: Score the channels as they are, and not luma.

    Returns:
        The score, or the mean score of a batch. It is infinite for equal images.

    Raises:
        ValueError: If the shapes differ, or if floats lie far outside [0, 1].

    Examples:
        >>> round(psnr(torch.full((3, 8, 8), 0.2), torch.full((3, 8, 8), 0.4)), 2)
        15.3
    """
    return psnr_of(*levels(to_unit_range(output), to_unit_range(truth), EIGHT_BITS, border, rgb, smallest=1))


def ssim(output: Tensor, truth: Tensor, border: int = 0, *, rgb: bool = False) -> float:
    """Compute the structural similarity (SSIM).

    Both images are rounded to 8 bits, and RGB is converted to luma (Y). Other channels are scored as they are.
    The window is an 11x11 Gaussian of sigma 1.5, at every position where it fits.

    Args:
        output: An image (C, H, W) or a batch (B, C, H, W), of floats in [0, 1], ``uint8`` or ``uint16``.
        truth: The original, of the same shape.
        border: The number of pixels to crop from each side. The papers crop as many as the scale.
        rgb: Whether to score the channels as they are, and not luma.

    Returns:
        The score, which is 1 for equal images, or the mean score of a batch.

    Raises:
        ValueError: If the shapes differ, if the cropped images are smaller than 11x11, or if floats lie far outside [0,
            1].
    """
    return ssim_of(*levels(to_unit_range(output), to_unit_range(truth), EIGHT_BITS, border, rgb, SSIM_WINDOW))


def psnr_of(x: Tensor, y: Tensor) -> float:
    """The PSNR of the two results of `levels`."""
    return float((10 * torch.log10(255**2 / (x - y).square().mean((1, 2, 3)))).mean())


def ssim_of(x: Tensor, y: Tensor) -> float:
    """The SSIM of the two results of `levels`."""
    mean_x, mean_y = _blur(x), _blur(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = _blur(x * y) - product, _blur(x * x + y * y) - squares
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    return float(((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))).mean())


def levels(output: Tensor, truth: Tensor, depth: Depth, border: int, rgb: bool, smallest: int) -> list[Tensor]:
    """Return both as (B, C, H, W), cropped, rounded to ``depth``, and scaled to 0 to 255, or to 16 to 235 for luma."""
    check_int("border", border, 0)
    if output.ndim not in (3, 4) or output.shape != truth.shape or not output.numel():
        shapes = f"{tuple(output.shape)} and {tuple(truth.shape)}"
        raise ValueError(f"expected two (C, H, W) images or (B, C, H, W) batches alike, not {shapes}")
    height, width = output.shape[-2:]
    if min(height, width) < smallest + 2 * border:
        raise ValueError(f"{width}x{height} is too small to score; each side needs {smallest + 2 * border} pixels")
    crops = (x[..., border : height - border, border : width - border].cpu().double() for x in (output, truth))
    batches = (depth.rounded(crop).reshape(-1, *crop.shape[-3:]) for crop in crops)
    return [255 * x if rgb or x.shape[1] != 3 else 16 + 219 * with_channels(x, 1) for x in batches]


def _blur(x: Tensor) -> Tensor:
    weights = (-((torch.arange(SSIM_WINDOW, dtype=x.dtype) - SSIM_WINDOW // 2) ** 2) / (2 * 1.5**2)).softmax(0)
    for axis in (2, 3):
        taps = x.unfold(axis, SSIM_WINDOW, 1).unbind(-1)
        x = torch.zeros_like(taps[0])
        for tap, weight in zip(taps, weights.tolist(), strict=True):
            x.add_(tap, alpha=weight)
    return x
