"""Pixel values: between integer arrays and float tensors, and between grey and RGB."""

import numpy as np
import torch
from torch import Tensor

from ..devices import CPU, send

_OVERSHOOT = 0.5  # resampling and networks leave [0, 1] by less than this


def to_float(array: np.ndarray, dtype: torch.dtype = torch.float32, device: torch.device = CPU) -> Tensor:
    """Convert an (..., H, W, C) array, of integers or of floats in [0, 1], to (..., C, H, W) in [0, 1]."""
    carrier = np.uint8 if array.dtype == np.uint8 else np.float64 if dtype == torch.float64 else np.float32
    return send(array.astype(carrier, order="C"), device).movedim(-1, -3).to(dtype) / _peak(array.dtype)


def from_float(image: Tensor, dtype: np.dtype) -> np.ndarray:
    """Convert a (C, H, W) tensor back to an (H, W, C) array, clamped and rounded. A GPU does that work itself."""
    levels = image.clamp(0, 1)
    if dtype.kind == "u":
        levels = levels.mul_(_peak(dtype)).add_(0.5).to(torch.uint8 if dtype == np.uint8 else torch.int32)
    return levels.permute(1, 2, 0).contiguous().numpy(force=True).astype(dtype, copy=False)


def _peak(dtype: np.dtype) -> int:
    return np.iinfo(dtype).max if dtype.kind == "u" else 1


def with_channels(image: Tensor, channels: int) -> Tensor:
    """Turn (..., C, H, W) from grey to RGB or, by BT.601 luma, from RGB to grey."""
    if image.shape[-3] == channels:
        return image
    if (image.shape[-3], channels) == (1, 3):
        return image.repeat_interleave(3, -3)
    if (image.shape[-3], channels) == (3, 1):
        red, green, blue = image.split(1, -3)
        return 0.299 * red + 0.587 * green + 0.114 * blue
    raise ValueError(f"cannot turn an image of {image.shape[-3]} channels into one of {channels}")


def check_unit_range(image: Tensor | np.ndarray) -> None:
    """Refuse floats that are far outside [0, 1], such as levels up to 255 or an image normalised to [-1, 1]."""
    if 0 in image.shape:
        return
    lowest, highest = image.min().item(), image.max().item()
    if not -_OVERSHOOT <= lowest <= highest <= 1 + _OVERSHOOT:
        raise ValueError(f"float images must be in [0, 1]; this one spans {lowest:g} to {highest:g}")


def to_unit_range(image: Tensor) -> Tensor:
    """A copy in float64 on the CPU, for measuring. Integers are scaled to [0, 1], and floats must be near it."""
    values = image.detach().cpu().double()
    if image.dtype in (torch.uint8, torch.uint16):
        return values / torch.iinfo(image.dtype).max
    if not image.is_floating_point():
        raise ValueError(f"expected floats in [0, 1], uint8 or uint16, not {image.dtype}")
    check_unit_range(values)
    return values
