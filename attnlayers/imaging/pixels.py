"""Pixel values: between a file's samples and float tensors, and between grey and RGB.

A ``range`` is the sample value that stands for 1, where the user has given one. Values may then lie beyond [0, 1].
"""

import math
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..devices import CPU, send

_OVERSHOOT = 0.5  # resampling and networks leave [0, 1] by less than this


class Depth(NamedTuple):
    """The values that a file's samples can take. ``unit`` is the one that stands for 1."""

    unit: float = 1
    lowest: float = -math.inf
    highest: float = math.inf

    @classmethod
    def of(cls, dtype: np.dtype, range: float | None = None) -> "Depth":
        if dtype.kind == "f":
            return cls(range or 1)
        limits = np.iinfo(dtype)
        return cls(range or float(limits.max), float(limits.min), float(limits.max))

    @property
    def is_float(self) -> bool:
        return self.highest == math.inf

    def levels(self, image: Tensor) -> Tensor:
        """The samples that such a file would hold. Integers are clamped, and rounded with halves upwards."""
        levels = image * self.unit
        return levels if self.is_float else levels.clamp_(self.lowest, self.highest).add_(0.5).floor_()

    def rounded(self, image: Tensor) -> Tensor:
        """The image as it would come back from such a file."""
        return image if self.is_float else self.levels(image) / self.unit


EIGHT_BITS, FLOATS = Depth(255, 0, 255), Depth()


def to_float(
    array: np.ndarray, dtype: torch.dtype = torch.float32, device: torch.device = CPU, range: float | None = None
) -> Tensor:
    """Convert an (..., H, W, C) array of samples to a (..., C, H, W) tensor, in which 1 is white."""
    carrier = np.uint8 if array.dtype == np.uint8 else np.float64 if dtype == torch.float64 else np.float32
    samples = send(array.astype(carrier, order="C"), device).movedim(-1, -3).to(dtype)
    return samples / Depth.of(array.dtype, range).unit


def from_float(image: Tensor, dtype: np.dtype, range: float | None = None) -> np.ndarray:
    """Convert a (C, H, W) tensor back to an (H, W, C) array. Without a range, it is clamped to [0, 1] on its device."""
    if range is not None:
        levels = Depth.of(dtype, range).levels(image.cpu().double())
    elif dtype.kind == "u":
        levels = image.clamp(0, 1).mul_(np.iinfo(dtype).max).add_(0.5)
        levels = levels.to(torch.uint8 if dtype == np.uint8 else torch.int32)
    else:
        levels = image.clamp(0, 1)
    return levels.permute(1, 2, 0).contiguous().numpy(force=True).astype(dtype, copy=False)


def check_range(range: float | None) -> None:
    if range is not None and (isinstance(range, bool) or not isinstance(range, Real) or not 0 < range < math.inf):
        raise ValueError(f"the range must be a number above 0, not {range!r}")


def check_values(samples: np.ndarray, range: float | None, name: object) -> None:
    """Refuse samples that are not finite, or that do not show which value stands for 1."""
    if samples.dtype.name in ("uint8", "uint16") or not samples.size:
        return
    lowest, highest = samples.min().item(), samples.max().item()
    if not math.isfinite(lowest) or not math.isfinite(highest):
        raise ValueError(f"{name}: holds NaN or infinite values")
    if range is None and (samples.dtype.kind != "f" or lowest < -_OVERSHOOT or highest > 1 + _OVERSHOOT):
        raise ValueError(
            f"{name}: has {samples.dtype} samples from {lowest:g} to {highest:g}; "
            "give the value that stands for 1 as --range, or in training as data.range"
        )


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
