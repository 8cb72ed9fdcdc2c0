"""PSNR and SSIM by the protocol of the super-resolution papers."""

import torch
from torch import Tensor

from ..imaging.bicubic import quantise
from ..imaging.files import with_channels

SSIM_WINDOW = 11


def psnr(output: Tensor, truth: Tensor, border: int = 0) -> float:
    """PSNR in dB between two (C, H, W) images in [0, 1], rounded to 8 bits, on Y, less a border.

    Examples:
        >>> round(psnr(torch.full((3, 8, 8), 0.2), torch.full((3, 8, 8), 0.4)), 2)
        15.3
    """
    x, y = _lumas(output, truth, border, smallest=1)
    return float(10 * torch.log10(255**2 / (x - y).square().mean()))


def ssim(output: Tensor, truth: Tensor, border: int = 0) -> float:
    """SSIM of the same pixels as `psnr`, with an 11x11 Gaussian of sigma 1.5 over valid positions."""
    x, y = _lumas(output, truth, border, smallest=SSIM_WINDOW)
    mean_x, mean_y = _blur(x), _blur(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = _blur(x * y) - product, _blur(x * x + y * y) - squares
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    return float(((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))).mean())


def _lumas(output: Tensor, truth: Tensor, border: int, smallest: int) -> list[Tensor]:
    if output.ndim != 3 or output.shape != truth.shape:
        raise ValueError(f"expected two (C, H, W) images alike, not {tuple(output.shape)} and {tuple(truth.shape)}")
    height, width = output.shape[1:]
    if min(height, width) < smallest + 2 * border:
        raise ValueError(f"{width}x{height} is too small to score; each side needs {smallest + 2 * border} pixels")
    crops = (x.detach().cpu().double()[:, border : height - border, border : width - border] for x in (output, truth))
    return [16 + 219 * with_channels(quantise(crop), 1)[0] for crop in crops]


def _blur(x: Tensor) -> Tensor:
    kernel = (-((torch.arange(SSIM_WINDOW, dtype=x.dtype) - SSIM_WINDOW // 2) ** 2) / (2 * 1.5**2)).softmax(0)
    for axis in (0, 1):
        taps = x.unfold(axis, SSIM_WINDOW, 1).unbind(-1)
        x = torch.zeros_like(taps[0])
        for tap, weight in zip(taps, kernel.tolist(), strict=True):
            x.add_(tap, alpha=weight)
    return x
