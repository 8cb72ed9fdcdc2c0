"""The one training image, at the size of each stage."""

import math
from pathlib import Path

import numpy as np
import pyvips
import torch
from torch import Tensor

from ...imaging.bicubic import resize
from ...imaging.pixels import to_float
from ...imaging.reading import Header, explained, field, pixels, read_header, read_pixels
from ...imaging.upscaling.tiles import fill_invisible
from ..schemas import Pyramid

MAX_ASPECT = 50
MAX_PIXELS = 200_000_000


def read_pyramid(path: Path, settings: Pyramid) -> list[Tensor]:
    """(1, C, H, W) images in [0, 1], smallest first. Grey stays grey, and alpha is one more channel to learn."""
    if path.is_dir():
        raise ValueError(f"{path}: is a folder; the single-image GAN learns from one image file")
    header = read_header(path)
    shorter, longer = sorted((header.width, header.height))
    shape = f"{path}: {header.width}x{header.height}"
    if shorter < settings.min_side:
        raise ValueError(f"{shape} is too small; each side needs at least {settings.min_side} pixels")
    if longer > MAX_ASPECT * shorter or shorter * longer > MAX_PIXELS:
        raise ValueError(f"{shape} is over the limit of {MAX_PIXELS:,} pixels, or of {MAX_ASPECT} to 1")
    image = _without_idle_alpha(to_float(_in_srgb(path, header))[None])
    return [resize(image, size).clamp(0, 1) for size in stage_sizes(image.shape[2], image.shape[3], settings)]


def _in_srgb(path: Path, header: Header) -> np.ndarray:
    """Read the pixels in sRGB, because the generated images will carry no colour profile."""
    array, profile = read_pixels(path), field(header.fields, "icc-profile-data")
    if header.channels < 3 or not profile:
        return array
    image = pyvips.Image.new_from_array(np.ascontiguousarray(array), interpretation="auto").copy()
    image.set_type(pyvips.GValue.blob_type, "icc-profile-data", profile)
    with explained(path, "convert the colours of"):
        return pixels(image.icc_transform("srgb", embedded=True, depth=8 * array.itemsize))


def _without_idle_alpha(image: Tensor) -> Tensor:
    """Drop an alpha channel that is opaque everywhere. Otherwise, replace the colour of invisible pixels."""
    if image.shape[1] not in (2, 4):
        return image
    colour, alpha = image[:, :-1], image[:, -1:]
    return colour if alpha.min() == 1 else torch.cat([fill_invisible(colour, (alpha > 0).float()), alpha], 1)


def stage_sizes(height: int, width: int, settings: Pyramid) -> list[tuple[int, int]]:
    """The (height, width) of each stage. ConSinGAN's spacing puts more of the stages at low resolutions.

    >>> stage_sizes(250, 250, Pyramid(stages=4, max_side=100))
    [(25, 25), (35, 35), (63, 63), (100, 100)]
    >>> stage_sizes(250, 250, Pyramid(stages=4, max_side=100, spacing="geometric"))
    [(25, 25), (40, 40), (63, 63), (100, 100)]
    """
    shorter, aspect = min(height, width), max(height, width) / min(height, width)
    # A long strip would be left with no finer stage than its first, so for it max_side bounds the area instead.
    strip = min(settings.max_side / math.sqrt(aspect), 2 * settings.min_side)
    last = min(shorter, max(settings.max_side / aspect, strip, settings.min_side))
    n = settings.stages - 1
    powers = [(n - 1) * math.log(n - i) / math.log(n) + 1 if n > 1 else 1 for i in range(n)]
    if settings.spacing == "geometric":
        powers = [n - i for i in range(n)]
    sides = [last * (settings.min_side / last) ** (power / n) for power in powers] + [last]
    return [(round(height * side / shorter), round(width * side / shorter)) for side in sides]
