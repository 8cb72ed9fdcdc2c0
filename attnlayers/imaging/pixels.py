"""Pixel values: between integer arrays and float tensors, and between grey and RGB."""

import numpy as np
import torch
from torch import Tensor

_OVERSHOOT = 0.5  # resampling and networks leave [0, 1] by less than this


def to_float(array: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
    """From an (H, W, C) array, of integers or of floats in [0, 1], to (C, H, W) in [0, 1]."""
    return torch.from_numpy(array.astype(np.float64)).permute(2, 0, 1).to(dtype) / _peak(array.dtype)


def from_float(image: Tensor, dtype: np.dtype) -> np.ndarray:
    """The way back from `to_float`, clamped and rounded."""
    levels = image.clamp(0, 1)
    if dtype.kind == "u":
        levels.mul_(_peak(dtype)).add_(0.5)
    return levels.permute(1, 2, 0).numpy().astype(dtype, order="C")


def _peak(dtype: np.dtype) -> int:
    return np.iinfo(dtype).max if dtype.kind == "u" else 1


def with_channels(image: Tensor, channels: int) -> Tensor:
    """Turn (..., C, H, W) from grey to RGB or, by BT.601 luma, from RGB to grey."""
    if image.shape[-3] == channels:
        return image
    if (image.shape[-3], channels) == (1, 3):
        return image.repeat_interleave(3, -3)
    if (image.shape[-3], channels) == (3, 1):
        luma = image.new_tensor([65.481, 128.553, 24.966]) / 219
        return (image * luma[:, None, None]).sum(-3, keepdim=True)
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
