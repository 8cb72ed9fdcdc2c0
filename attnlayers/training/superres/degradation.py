"""How an input is made from an original: as in the benchmarks, or as real photos come."""

import math

import numpy as np
import pyvips
import torch
import torch.nn.functional as F
from torch import Tensor

from ...imaging.bicubic import quantise, reduce
from ...imaging.files import from_float, pixels, to_float


def degrade(kind: str, original: Tensor, scale: int, random: np.random.Generator) -> Tensor:
    """A (C, H, W) original, reduced by ``scale`` and rounded to 8 bits.

    ``"real"`` is blur, resampling, noise and JPEG in that order, each mild and each sometimes left out, so that
    a model also learns to leave a clean image alone.
    """
    if kind == "bicubic":
        return quantise(reduce(original, scale))
    image = _blur(original, scale, random) if random.random() < 0.5 else original
    mode = random.choice(["matlab", "matlab", "area", "bilinear"])
    if mode == "matlab":
        image = reduce(image, scale)
    else:
        size = (image.shape[1] // scale, image.shape[2] // scale)
        image = F.interpolate(image[None], size, mode=str(mode), antialias=bool(mode == "bilinear"))[0]
    if random.random() < 0.4:
        shape = (len(image) if random.random() < 0.5 else 1, *image.shape[1:])  # coloured or grey
        image = image + torch.from_numpy(random.normal(0, random.uniform(1, 10) / 255, shape)).to(image)
    return _jpeg(image, int(random.integers(40, 96))) if random.random() < 0.85 else quantise(image)


def _blur(image: Tensor, scale: int, random: np.random.Generator) -> Tensor:
    """An elliptical Gaussian at a random angle, with deviations of 0.1 to 0.5 input pixels."""
    (along, across), angle = random.uniform(0.1, 0.5, 2) * scale, random.uniform(0, math.pi)
    radius = math.ceil(1.5 * scale)
    x = torch.arange(-radius, radius + 1, dtype=image.dtype)
    u, v = x * math.cos(angle) + x[:, None] * math.sin(angle), x[:, None] * math.cos(angle) - x * math.sin(angle)
    kernel = (-((u / along) ** 2 + (v / across) ** 2) / 2).exp()
    kernels = (kernel / kernel.sum()).expand(len(image), 1, -1, -1)
    return F.conv2d(F.pad(image, [radius] * 4, mode="replicate"), kernels, groups=len(image))


def _jpeg(image: Tensor, quality: int) -> Tensor:
    array = from_float(image, np.dtype(np.uint8))
    encoded = pyvips.Image.new_from_array(array, interpretation="auto").jpegsave_buffer(Q=quality)
    return to_float(pixels(pyvips.Image.jpegload_buffer(encoded)))
