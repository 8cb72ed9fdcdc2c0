"""PSNR and SSIM by the protocol of the super-resolution papers."""

import torch
from torch import Tensor

from ..checks import check_int
from ..imaging.bicubic import quantise
from ..imaging.pixels import to_unit_range, with_channels

SSIM_WINDOW = 11


def psnr(output: Tensor, truth: Tensor, border: int = 0) -> float:
    """The peak signal-to-noise ratio in dB. Both images are rounded to 8 bits and converted to luma (Y).

    Args:
        output: An image (C, H, W) or a batch (B, C, H, W), of floats in [0, 1], ``uint8`` or ``uint16``.
        truth: The original, of the same shape.
        border: The pixels to crop from each side. The papers crop as many as the scale.

    Returns:
        The score, or the mean score of a batch. It is infinite for equal images.

    Raises:
        ValueError: If the shapes differ, or if floats lie far outside [0, 1].

    Examples:
        >>> round(psnr(torch.full((3, 8, 8), 0.2), torch.full((3, 8, 8), 0.4)), 2)
        15.3
    """
    x, y = _lumas(output, truth, border, smallest=1)
    return float((10 * torch.log10(255**2 / (x - y).square().mean((1, 2)))).mean())


def ssim(output: Tensor, truth: Tensor, border: int = 0) -> float:
    """The structural similarity of the same pixels as `psnr`, which has the same arguments.

    The window is an 11x11 Gaussian of sigma 1.5, at every position where it fits.
    """
    x, y = _lumas(output, truth, border, smallest=SSIM_WINDOW)
    mean_x, mean_y = _blur(x), _blur(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = _blur(x * y) - product, _blur(x * x + y * y) - squares
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    return float(((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))).mean())


def _lumas(output: Tensor, truth: Tensor, border: int, smallest: int) -> list[Tensor]:
    """Each as (B, H, W), on the scale of 16 to 235."""
    check_int("border", border, 0)
    if output.ndim not in (3, 4) or output.shape != truth.shape or not output.numel():
        shapes = f"{tuple(output.shape)} and {tuple(truth.shape)}"
        raise ValueError(f"expected two (C, H, W) images or (B, C, H, W) batches alike, not {shapes}")
    height, width = output.shape[-2:]
    if min(height, width) < smallest + 2 * border:
        raise ValueError(f"{width}x{height} is too small to score; each side needs {smallest + 2 * border} pixels")
    crops = (to_unit_range(x)[..., border : height - border, border : width - border] for x in (output, truth))
    return [16 + 219 * with_channels(quantise(crop), 1).flatten(0, -3) for crop in crops]


def _blur(x: Tensor) -> Tensor:
    kernel = (-((torch.arange(SSIM_WINDOW, dtype=x.dtype) - SSIM_WINDOW // 2) ** 2) / (2 * 1.5**2)).softmax(0)
    for axis in (1, 2):
        taps = x.unfold(axis, SSIM_WINDOW, 1).unbind(-1)
        x = torch.zeros_like(taps[0])
        for tap, weight in zip(taps, kernel.tolist(), strict=True):
            x.add_(tap, alpha=weight)
    return x
